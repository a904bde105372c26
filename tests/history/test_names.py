"""A name is a run's identity, whichever way its next attempt comes."""

import time

from support.events import EventFile
from support.exporter import wait_for
from support.pushes import Pusher, api
from support.runs import states
from trainmon.storage.lone_runs import folder_name

WEEK = 7 * 86_400


def test_a_name_that_was_pushed_comes_back_in_files(serve, tmp_path):
    exporter = serve("--logdir", tmp_path / "logs", "--keep-ended", 0.2)
    entries = [{"step": step, "time": time.time() - WEEK, "values": {"loss": 9}} for step in (1, 2)]
    Pusher(exporter).push(entries, end={"outcome": "failed", "error": "ValueError: no"})
    wait_for(lambda: not api(exporter, "runs")["runs"])
    EventFile(tmp_path / "logs/r", time.time()).log(7, time.time(), {"loss": 1})
    for _ in range(2):
        exporter.wait_value(7, "training_step")
        exporter.wait_value(1, "training_findings_total", kind="failure")
        run = api(exporter, "run", name="r")
        assert (run["state"], run["attempt"], run["ranks"]) == ("running", 2, 0)
        assert api(exporter, "run/points", name="r", tag="loss")["values"] == [9, 9, 1]
        assert exporter.request("/api/run/csv?name=r")[1].count("\nloss,") == 3
        exporter.stop()
        exporter.start()


def test_a_launcher_follows_its_jobs_own_names_across_kills(serve):
    exporter = serve()
    Pusher(exporter, "train.py", "last week").train([1, 2], end={"outcome": "finished"})
    launcher = Pusher(exporter, "train.py", "launcher", launcher=True)
    launcher.push(about={})
    Pusher(exporter, "a", "a", parent="launcher").train([1], about={}, end={"outcome": "finished"})
    Pusher(exporter, "b", "b", parent="launcher").train([1], about={})
    exporter.kill()
    exporter.start()
    launcher.push(end={"outcome": "failed"})
    assert states(exporter) == {"train.py": "finished", "a": "finished", "b": "failed"}
    assert api(exporter, "run/points", name="train.py", tag="loss")["count"] == 2
    assert exporter.value("training_end_timestamp_seconds", run="train.py") < launcher.fields["started"]


def test_a_launchers_first_name_is_not_left_to_alert(serve):
    exporter = serve()
    Pusher(exporter, "train.py", "launcher", launcher=True).push(about={})
    Pusher(exporter, "own", parent="launcher").train([1])
    exporter.kill()
    exporter.start()
    assert wait_for(lambda: states(exporter)) == {"own": "running"}


def test_the_histories_of_jobs_that_start_within_a_second_keep_their_order():
    names = []
    for _ in range(20):
        names.append(folder_name())
        time.sleep(0.001)
    assert sorted(names) == names
