"""The real writers, offline."""

import json
import math
import subprocess
import sys

import pytest

from support.exporter import TRAINMON, wait_for
from support.trackers import inspected, offline, run_script
from trainmon.sources.logs.tail import Tail

TRAINING = """
import {tracker} as tracker, numpy

config = dict(max_steps=30, model=dict(width=8), api_key="abcdef123456", owner="ann@example.org", big="x" * 70000)
run = tracker.init(project="p", name="first", config=config)
run.config.update(dict(late=1))
for step, loss in (10, 2.0), (20, 1.5), (30, float("nan")):
    tracker.log(dict(loss=loss, deep=dict(er=step / 10), picture=tracker.Image(numpy.zeros((4, 4, 3), "uint8"))), step=step)
tracker.finish()

tracker.init(project="p", name="resumed", id="same")
for step in 1, 2, 3:
    tracker.log(dict(loss=1 / step, global_step=100 * step))
tracker.finish()
import time; time.sleep(1)  # A folder's name has only seconds.
tracker.init(project="p", id="same", resume="allow", settings={settings})
for step in 4, 5:
    tracker.log(dict(loss=1 / step, global_step=100 * step, flag=True, count=-step))
raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""
TYPED = "dict(x_history_value_encoding_typed=True, x_history_value_encoding_json=False)"
LIVE = """
import os, sys, wandb
wandb.init(name="live", config=dict(max_steps=4))
wandb.define_metric("*", step_metric="update")
for step in 1, 2, 3:
    wandb.log(dict(loss=1 / step, update=step * 5))
exec(input())
"""


def points(path):
    found = {}
    for series in (each for stretch in Tail(path).read() for each in stretch.content.series):
        found.setdefault(series.tag, []).extend(zip(series.steps, series.values, strict=True))
    return found


@pytest.mark.parametrize(
    ("tracker", "settings", "nested"),
    [("wandb", TYPED, "deep.er"), ("swanlab", None, "deep/er")],
    ids=["wandb", "swanlab"],
)
def test_what_was_logged_comes_back(tmp_path, tracker, settings, nested):
    logs = tmp_path / "logs"
    done = run_script(logs, TRAINING.format(tracker=tracker, settings=settings))
    assert "RuntimeError: CUDA" in done.stdout + done.stderr, done.stderr
    files = sorted(logs.glob(f"*/*run-2*/run-*.{tracker}"))
    first = points(next(each for each in files if "same" not in each.name))
    assert first.keys() == {"loss", nested}
    assert first[nested] == [(10, 1), (20, 2), (30, 3)]
    assert first["loss"][:2] == [(10, 2), (20, 1.5)]
    assert math.isnan(first["loss"][2][1])
    last = points([each for each in files if "same" in each.name][-1])
    assert (last["loss"], last["count"]) == ([(400, 0.25), (500, 0.2)], [(400, -4), (500, -5)])

    runs = inspected(logs)
    assert runs.keys() == {"first", "resumed"}
    status = runs["first"].status()
    assert (status.state, status.health, status.metrics["progress_ratio"]) == ("finished", "critical", 1)
    expected = {"model.width": 8, "late": 1, "api_key": "***", "owner": "***"}
    assert runs["first"].config.items() >= expected.items()
    status = runs["resumed"].status()
    assert (status.state, status.step, len(runs["resumed"].relaunches)) == ("failed", 500, 1)
    assert "GPU memory ran out" in repr(status)


@pytest.mark.parametrize(
    ("ending", "state"), [("os.kill(os.getpid(), 9)", "ended"), ("sys.exit(3)", "failed")]
)
def test_a_live_run_is_followed_to_its_end(serve, tmp_path, ending, state):
    logs = tmp_path / "logs"
    env = offline(logs)
    exporter = serve("--logdir", logs, "--stall-after", "1" if state == "ended" else "120")
    with subprocess.Popen([sys.executable, "-c", LIVE], env=env, stdin=subprocess.PIPE, text=True) as job:
        exporter.wait_value(15, "training_step", run="live")
        assert exporter.value("training_loss", run="live") == pytest.approx(1 / 3)
        job.communicate(ending + "\n")
    exporter.wait_value(1, "training_run_state", run="live", state=state)
    assert exporter.value("training_run_health", run="live") == (2 if state == "failed" else 0)


def test_under_the_wrapper_it_is_one_run_and_the_exit_status_decides(serve, tmp_path):
    logs = tmp_path / "logs"
    env = offline(logs)
    exporter = serve("--logdir", logs)
    command = [*TRAINMON, "run", "--name", "job", "--", sys.executable, "-c", LIVE]
    env["TRAINMON_URL"] = exporter.url
    with subprocess.Popen(command, env=env, cwd=logs, stdin=subprocess.PIPE, text=True) as job:
        wait_for(lambda: exporter.value("training_step", run="job") == 15)
        job.communicate("raise SystemExit(3)\n")  # W&B records this as a success.
    exporter.wait_value(1, "training_run_state", run="job", state="failed")
    assert [run["name"] for run in json.loads(exporter.request("/api/runs")[1])["runs"]] == ["job"]
