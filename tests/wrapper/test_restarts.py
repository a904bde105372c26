"""Real jobs under `--restarts`, with every deadline a hundredth of the default's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.exporter import TRAINMON, wait_for
from support.pushes import api
from support.runs import states
from support.scripts import script

FAILING = Path(__file__).parents[1] / "data/failing"
BEGIN = """
import sys, time, trainmon
print("launch", file=open("launches", "a"), flush=True)
def work(seconds):
    end = time.time() + seconds
    while time.time() < end:
        sum(range(1000))
run = trainmon.init("r")
def train(steps):
    for step in steps:
        time.sleep(0.05)
        run.log({"loss": 1 / step}, step)
"""


@pytest.fixture
def quick(serve, monkeypatch):
    exporter = serve("--stall-after", 1.2, "--interval", 0.2)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    return exporter


def wrapped(tmp_path, text, restarts=1, **more):
    command = [*TRAINMON, "run", "--restarts", str(restarts), sys.executable, script(tmp_path, BEGIN + text)]
    return subprocess.Popen(command, cwd=tmp_path, **more)


def launches(tmp_path):
    return (tmp_path / "launches").read_text().count("launch")


def test_a_job_that_computes_for_long_in_one_step_is_not_killed(quick, tmp_path):
    assert wrapped(tmp_path, "train(range(1, 5)); work(9); train(range(5, 9))").wait(90) == 0
    assert launches(tmp_path) == 1


def test_a_job_whose_reader_does_not_read_is_not_killed(quick, tmp_path):
    job = wrapped(
        tmp_path, "train(range(1, 5)); print('x' * 3_000_000); train(range(5, 9))", stdout=subprocess.PIPE
    )
    # It has waited thrice as long as a kill takes.
    wait_for(lambda: states(quick) == {"r": "stalled"}, timeout=60)
    assert (len(job.communicate(timeout=60)[0]), job.returncode, launches(tmp_path)) == (3_000_001, 0, 1)


def test_a_hang_is_restarted_and_the_same_place_gets_more_time(quick, tmp_path):
    job = wrapped(tmp_path, "train(range(1, 4)); time.sleep(12); train([4]); run.finish()", restarts=3)
    assert (job.wait(120), launches(tmp_path), states(quick)) == (0, 2, {"r": "finished"})


def test_a_hang_that_keeps_printing_one_notice_is_a_hang(quick):
    job = subprocess.Popen([*TRAINMON, "run", "--name", "r", sys.executable, FAILING / "chatty_hang.py"])
    try:
        wait_for(
            lambda: (
                states(quick) == {"r": "stalled"} and api(quick, "run", name="r")["findings"][0]["evidence"]
            )
        )
        (stall,) = api(quick, "run", name="r")["findings"]
    finally:
        job.terminate()
        job.wait(30)
    assert (
        re.match(r"Stopped at step 8\b", stall["message"]) and "No available node types" in stall["evidence"]
    )


def test_a_log_that_falls_silent_short_of_its_total_is_a_hang(serve, tmp_path):
    exporter = serve("--log", tmp_path / "train.log", "--stall-after", 1.2, "--interval", 0.2)
    subprocess.run(["sh", FAILING / "log_only_hang.sh", tmp_path / "train.log"], check=True)
    wait_for(lambda: states(exporter) == {"train": "stalled"})
    assert "Stopped at step 12 of 100" in api(exporter, "run", name="train")["findings"][-1]["message"]
