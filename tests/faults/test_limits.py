import json
import time

import pytest

from support.cluster import Job
from trainmon.model.errors import PushError
from trainmon.model.push_protocol import End
from trainmon.monitor import retention


def body(**fields):
    return json.dumps(
        {"run": "r", "client": "c", "started": time.time(), "sent": time.time()} | fields
    ).encode()


def test_each_limit_on_a_push_is_named(serve):
    exporter = serve()
    for push, status, words in [
        (b" " * (8 * 2**20 + 1), 413, "8388608"),
        (body(about={"config": dict.fromkeys(map(str, range(1001)), 1)}), 400, "over 1000 settings"),
        (body(about={"tags": [*map(str, range(33))]}), 400, "32 tags"),
        (body(log_dirs=["/a"] * 9), 400, "over 8 directories"),
        (body(memory={"allocated": 1, "peak": 10**30, "reserved": 1, "capacity": 1}), 400, "out of range"),
        (body(phase="p" * 65), 400, "64 characters"),
        (body(end={"outcome": "failed", "error": "e" * 20_001}), 400, "20000 characters"),
    ]:
        answer = exporter.request("/api/push", push)
        assert (answer[0], words in answer[1]) == (status, True), answer
    assert "training_" not in exporter.scrape()


def test_the_limits_on_runs_and_ranks():
    with pytest.raises(PushError, match="3 ranks push to this run already"):
        Job(ranks=4, max_ranks=3)
    first = Job(max_runs=1)
    first.wait(1)
    with pytest.raises(PushError, match="1 runs are live already"):
        Job(name="second", monitor=first.monitor)
    first.push(end=End("finished"))
    first.wait(1)
    assert Job(name="second", monitor=first.monitor).state == "running"


def test_ended_runs_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(retention, "MAX_ENDED", 5)
    steady = Job()
    for number in range(50):
        Job(name=f"short{number}", monitor=steady.monitor).push(end=End("finished"))
    steady.train(20)
    assert len(steady.monitor.runs) == 51  # each must have been scraped first
    steady.train(20)
    assert len(steady.monitor.runs) == 6
