"""`trainmon status` and `trainmon wait`."""

import json
import re
import subprocess
import sys

import pytest

from support.bots import Bots
from support.exporter import TRAINMON, trainmon, wait_for
from support.gpus import StandInGpus
from support.programs import need
from support.pushes import Pusher
from support.scripts import script
from trainmon import init

# It trains until the file `go` is there. Its first attempt then crashes, if it is told to.
JOB = """
    import os, sys, time, trainmon
    with trainmon.init(total_steps=100_000) as run:
        step = 0
        while step < 3 or not os.path.exists("go"):
            step += 1
            run.log({"loss": 1 + 1 / step}, step=step)
            time.sleep(0.05)
        if "crash" in sys.argv and not os.path.exists("crashed"):
            open("crashed", "w")
            raise RuntimeError("NCCL error: unhandled system error, Connection reset by peer")
"""


def rows(text):
    return {cells[0]: cells[1:] for line in text.splitlines() if (cells := re.split(r"  +", line))}


def train(name, last_loss=0.5, exit_code=0):
    run = init(name, total_steps=20)
    for step in range(1, 21):
        run.log({"loss": last_loss if step > 10 else 1.0, "eval_loss": 1 / step}, step=step)
    run.finish(exit_code)


def test_status_and_wait_agree_with_an_exporter_and_without(exporter):
    train("good")
    train("实验", float("nan"))
    train("broken", exit_code=3)
    data_dir = f"--data-dir={exporter.directory / 'data'}"
    for has_exporter in (True, False):
        done = trainmon("status", data_dir)
        table = rows(done.stdout)
        assert table["good"] == ["finished", "ok", "20/20 (100%)", "0.5", "0.05 ← best", "-"]
        assert [table["实验"][index] for index in (0, 1, 3, 5)] == [
            "finished",
            "critical",
            "NaN",
            "NaN or Inf",
        ]
        assert ("No exporter answers" not in done.stderr) == has_exporter
        listed = json.loads(trainmon("status", "--json", data_dir).stdout)
        assert [run["name"] for run in listed["runs"]] == ["broken", "实验", "good"]
        verdicts = [trainmon("wait", name, data_dir).returncode for name in ("good", "实验", "broken")]
        assert verdicts == [0, 1, 1]
        exporter.stop()
    one = trainmon("status", "实验", data_dir, env={"TRAINMON_LANGUAGE": "zh"}).stdout
    assert all(part in one for part in ("已完成", "严重", "第 11 步", "学习率"))
    unknown = trainmon("status", "other", data_dir)
    assert (unknown.returncode, "no run is named 'other'" in unknown.stderr) == (2, True)


@pytest.mark.parametrize("alone", [True, False])
def test_wait_blocks_over_a_restart_until_the_end(tmp_path, request, alone):
    if not alone:
        request.getfixturevalue("exporter")
    command = [
        *TRAINMON,
        "run",
        "--name=job",
        "--restarts=1",
        "--interval=0.2",
        sys.executable,
        script(tmp_path, JOB),
        "crash",
    ]
    with subprocess.Popen(command, cwd=tmp_path) as job:
        try:
            wait_for(lambda: "eta_seconds" in trainmon("status", "job", "--json").stdout)
            assert rows(trainmon("status").stdout)["job"][:2] == ["running", "ok"]
            assert trainmon("wait", "job", "--timeout=0.1").returncode == 2
            waiting = subprocess.Popen([*TRAINMON, "wait", "job", "--json"], stdout=subprocess.PIPE)
        finally:
            (tmp_path / "go").touch()
        assert (
            json.loads(waiting.communicate(timeout=60)[0])["attempt"],
            waiting.returncode,
            job.wait(),
        ) == (2, 0, 0)


def test_a_run_that_nothing_watches_is_not_called_running(exporter):
    run = init("left")
    run.log({"loss": 1.0})
    exporter.wait_value(1, "training_loss")
    exporter.stop()
    table = rows(trainmon("status", f"--data-dir={exporter.directory / 'data'}").stdout)
    run.finish()
    assert table["left"] == ["not watched", "0", "1"]


def test_a_missing_token_is_named(serve):
    exporter = serve(env={"TRAINMON_TOKEN": "hush"})
    done = trainmon("status", f"--url={exporter.url}")
    assert (done.returncode, "TRAINMON_TOKEN" in done.stderr) == (2, True)


def test_gpus_are_shown_with_no_exporter(tmp_path):
    need("cc")
    gpus = StandInGpus(tmp_path / "gpus", 2)
    gpus.set(1, temperature=77)
    table = rows(trainmon("status", env=gpus.env).stdout)
    assert "77 °C" in table["1"] and "0" in table


def test_run_shows_only_its_own_options():
    text = trainmon("run", "--help").stdout
    flags = re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)
    assert flags[:4] == ["--name", "--restarts", "--stop-on", "--stall-after"] and "--listen" not in flags
    assert text.count("\n") < 45


def test_with_no_exporter_a_reused_name_is_listed_as_the_next_exporter_lists_it(serve, tmp_path):
    data_dir = f"--data-dir={tmp_path / 'data'}"
    script(
        tmp_path,
        """
        import sys, trainmon
        for loss in map(int, sys.argv[1:]):
            with trainmon.init("tune", config={"lr": loss}) as run:
                for step in (1, 2, 3):
                    run.log({"loss": loss, "eval_loss": loss}, step=step)
        """,
    )

    def losses(*more):
        runs = json.loads(trainmon("status", "--json", data_dir, *more).stdout)["runs"]
        return sorted((run["name"], run["metrics"]["loss"]) for run in runs)

    with Bots() as bots:
        for sweep in ((2, 1, 3), (5, 4, 6)):
            trainmon("run", data_dir, sys.executable, "train.py", *sweep, cwd=tmp_path, env=bots.env("wecom"))
    expected = [("tune", 6), ("tune~1", 2), ("tune~2", 1), ("tune~3", 3), ("tune~4", 5), ("tune~5", 4)]
    assert losses() == expected
    assert re.findall(r"listed as (\S+)\.", " ".join(bots.texts["wecom"])) == ["tune~2", "tune~5"]
    assert json.loads(trainmon("wait", "tune~3", "--json", data_dir).stdout)["metrics"]["loss"] == 3
    exporter = serve(data_dir)
    assert losses(f"--url={exporter.url}") == expected
    exporter.stop()
    trainmon("run", data_dir, sys.executable, "train.py", 7, cwd=tmp_path)
    assert losses() == [("tune", 7), *expected[1:], ("tune~6", 6)]


def test_a_new_run_takes_the_name_of_one_that_nothing_watches(exporter):
    data_dir = f"--data-dir={exporter.directory / 'data'}"
    Pusher(exporter, "sft").train([1, 2])
    exporter.stop()
    trainmon("run", data_dir, "--name=sft", "false")
    table = rows(trainmon("status", data_dir).stdout)
    assert (table["sft"][0], table["sft~1"][0]) == ("failed", "not watched")


def test_a_clients_end_is_seen_with_no_exporter():
    train("first")
    train("first", exit_code=3)
    assert [trainmon("wait", name).returncode for name in ("first~1", "first")] == [0, 1]
    assert rows(trainmon("status").stdout)["first~1"][:3] == ["finished", "ok", "20/20 (100%)"]
