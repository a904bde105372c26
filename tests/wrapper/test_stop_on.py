"""`trainmon run --stop-on`, and the messages that `trainmon run` sends for an exporter with no chat."""

import json
import math
import os
import subprocess
import sys
from concurrent.futures import Future

import pytest

from support.bots import Bots
from support.cluster import Job
from support.exporter import TRAINMON, trainmon
from support.scripts import script
from trainmon.model.push_protocol import PushResponse
from trainmon.wrapper.stopping import StopOn

# It has no client. On SIGTERM it saves and exits with 0, as Lightning does.
GOES_NAN = """
    import signal, sys, time
    def save(*_):
        open("saved", "w").write(str(time.monotonic()))
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    for step in range(1, 2000):
        print(f"step {step} loss {1 + 1 / step if step < 20 else float('nan'):.4f}")
        time.sleep(0.05)
"""


@pytest.fixture
def bots():
    with Bots() as bots:
        yield bots


def titles(bots):
    return [text.split("\n")[0].removeprefix("[trainmon] ") for text in bots.texts["wecom"]]


@pytest.mark.parametrize("exporter_has", ["no chat", "the chat"])
def test_a_nan_job_is_told_of_then_stopped_gently_and_its_end_has_left_at_the_exit(
    tmp_path, serve, bots, exporter_has
):
    exporter = serve(env=bots.env("wecom") if exporter_has == "the chat" else {})
    env = bots.env("wecom") | {"TRAINMON_URL": exporter.url}
    options = ["--name=job", "--restarts=2", "--stop-on", "divergence, non_finite"]
    done = trainmon("run", *options, sys.executable, script(tmp_path, GOES_NAN), env=env, cwd=tmp_path)
    assert titles(bots) == [
        "The loss is NaN or infinite · job",
        "trainmon has stopped the job: NaN or Inf · job",
    ]
    assert bots.times["wecom"][0] < float((tmp_path / "saved").read_text())
    run = json.loads(exporter.request("/api/run?name=job")[1])
    assert (done.returncode, run["state"], run["health"], run["attempt"]) == (1, "ended", "critical", 1)


def test_a_hang_is_stopped_when_it_watches_alone(tmp_path):
    job = script(
        tmp_path,
        "import time\nfor step in range(9): print(f'step {step} loss 1.{step}'); time.sleep(0.1)\ntime.sleep(100)",
    )
    options = ["--name=job", "--stop-on=stall", "--stall-after=1", "--interval=0.1"]
    assert trainmon("run", *options, sys.executable, job).returncode == 1
    assert json.loads(trainmon("status", "job", "--json").stdout)["stopped_for"] == "stall"


def test_only_a_finding_that_stands_after_its_message_stops_a_job():
    messages = []
    stop_on = StopOn(["non_finite", "stall", "plateau"], lambda _: messages.append(Future()) or messages[-1])

    def reason(hangs=False, **findings):
        return stop_on.reason(PushResponse("job", "running", findings=findings), hangs_for_good=lambda: hangs)

    assert (reason(non_finite="warning", divergence="critical"), messages) == (None, [])
    for kind, severity in (("non_finite", "critical"), ("plateau", "warning")):
        assert reason(**{kind: severity}) is None
        messages[-1].set_result(None)
        assert (reason(**{kind: severity}), reason()) == (kind, None)
    reason(stall="critical")
    messages[-1].set_result(None)
    assert (reason(stall="critical"), reason(True, stall="critical")) == (None, "stall")


def test_a_nan_stops_a_job_only_while_it_lasts():
    job = Job()
    job.train(30)
    for loss, stops in (
        (math.nan, False),
        (1.8, False),
        (math.nan, False),
        (math.nan, False),
        (math.nan, True),
        (1.8, False),
    ):
        job.train(1, loss=loss)
        assert job.finding("non_finite")["active"]
        assert ("non_finite" in job.run.standing) == stops


def test_an_unknown_kind_is_refused_before_the_job_starts(tmp_path):
    done = trainmon("run", "--stop-on=nan", "touch", tmp_path / "ran")
    assert (done.returncode, "non_finite" in done.stderr, (tmp_path / "ran").exists()) == (2, True, False)


def test_the_wrapper_sends_the_trainers_message_a_digest_and_the_crash_if_the_exporter_has_no_chat(
    tmp_path, exporter, bots
):
    job = """
        import os, time, trainmon
        run = trainmon.init(total_steps=10)
        run.log({"loss": 1.0}, step=1)
        run.alert("The data ran out.")
        while not os.path.exists("go"): time.sleep(0.05)
        {}["labels"]
    """
    env = bots.env("wecom") | {"TRAINMON_DIGEST": "1.5s"}
    command = [*TRAINMON, "run", "--name=job", sys.executable, script(tmp_path, job)]
    with subprocess.Popen(command, env=os.environ | env, cwd=tmp_path) as process:
        try:
            bots.wait_about("step 1/10")
        finally:
            (tmp_path / "go").touch()
    assert process.returncode == 1
    assert set(titles(bots)) == {
        "Progress",
        "A message from your training code · job",
        "Training failed · job",
    }
    assert "train.py:7" in bots.about("Training failed")[0] and bots.about("The data ran out.")
