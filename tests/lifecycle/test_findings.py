"""No finding sticks, and none hides the next."""

import json

import pytest

from support.cluster import Job
from support.curves import findings_of
from support.events import EventFile
from support.exporter import trainmon
from support.pushes import api
from support.runs import restored
from support.scripts import python, script
from trainmon.model.host import Space
from trainmon.monitor.ingest import readings

GIB = 2**30
FOLDS = """
import sys, trainmon
trainmon.init("r")
for tag in sys.argv[1:]:
    for step in range(20):
        trainmon.log({tag: 2 - step / 100 if step < 17 else float("nan")})
"""


def test_a_nan_in_each_fold_is_a_finding_of_its_own(exporter, tmp_path):
    text = FOLDS.replace('"nan")})', '"nan")})\n    trainmon.client.api._current._sender.send_now(30)')
    python(script(tmp_path, text), "fold0/loss", "fold1/loss")
    findings = api(exporter, "run", name="r")["findings"]
    assert [(each["kind"], each["step"], each["unresolved"]) for each in findings] == [
        ("non_finite", 17, False),
        ("non_finite", 37, True),
    ]


def test_a_nan_in_each_attempt_is_a_finding_of_its_own(exporter, tmp_path):
    for _ in range(2):
        python(script(tmp_path, FOLDS + "raise ValueError"), "loss")
    assert (
        exporter.value("training_findings_total", kind="non_finite"),
        api(exporter, "run", name="r")["attempt"],
    ) == (2, 2)


@pytest.mark.parametrize("freed", [True, False])
def test_a_full_disk_clears_after_a_restart_only_if_it_was_freed(freed):
    job, free = Job(), 100 * GIB

    def train(seconds, filling):
        nonlocal free
        for _ in range(seconds // 10):
            job.train(1, seconds=10)
            free -= filling
            readings.ingest_disk(job.run, Space(free, 1000 * GIB), job.now)

    train(2600, GIB // 4)
    assert job.finding("disk_filling")["severity"] == "critical"
    job.monitor.registry.add(restored(job.run, job.now))
    free += 500 * GIB * freed
    train(600, 0 if freed else GIB // 4)
    assert job.finding("disk_filling")["active"] == (not freed)


def test_a_spike_says_so_once_it_has_recovered():
    level = [2 + step % 3 / 100 for step in range(100)]
    (spike,) = findings_of(loss=[*level, *[9] * 5, *level])
    assert spike.message.en.endswith("from step 101. It recovered by step 106.")
    assert "已在第 106 步恢复" in spike.message.zh
    (spike,) = findings_of(loss=[*level, *[9] * 5])
    assert "recovered" not in spike.message.en


def test_inspect_shows_the_health_and_the_findings_in_chinese(tmp_path):
    events = EventFile(tmp_path, 1000).text("args", '{"max_steps": 2}', 1000)
    events.log(1, 1001, {"loss": 2}).log(2, 1002, {"loss": float("nan")})
    shown = trainmon("inspect", tmp_path, env={"TRAINMON_LANGUAGE": "zh"}).stdout
    assert "已完成  严重" in shown and "第 2 步的损失为 nan" in shown
    assert json.loads(trainmon("inspect", tmp_path, "--json").stdout)["runs"][0]["health"] == "critical"
    assert "not a number of seconds" in trainmon("inspect", tmp_path, "--stall-after", "inf").stderr
