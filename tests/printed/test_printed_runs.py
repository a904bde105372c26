"""Printed metrics as runs: in a log directory, in one file, and under `trainmon run`."""

import json
import os
import subprocess
import sys
import time

import pytest

from support.exporter import TRAINMON, trainmon, wait_for
from support.printed import OOM, events, lines, write
from support.pushes import api
from support.runs import states
from support.scripts import script
from support.watch import Watch


def inspected(path):
    return {run["name"]: run for run in json.loads(trainmon("inspect", "--json", path).stdout)["runs"]}


def test_only_logs_with_metrics_are_runs(tmp_path):
    write(tmp_path / "a/nohup.out", lines(range(1, 9)))
    write(tmp_path / "slurm-7.out", lines(range(1, 5), 1))
    write(tmp_path / "slurm-7.err", OOM)
    write(tmp_path / "pip.log", "Collecting torch\n" + OOM)
    os.utime(tmp_path / "slurm-7.out", (time.time() - 7200,) * 2)
    os.utime(tmp_path / "slurm-7.err", (time.time() - 7199,) * 2)
    runs = inspected(tmp_path)
    assert {name: (run["step"], run["cause"]) for name, run in runs.items()} == {
        "a/nohup": (8, None),
        "slurm-7": (4, "cuda_oom"),
    }


def test_a_file_of_any_name_is_read_and_says_where_its_loss_comes_from(tmp_path):
    write(tmp_path / "训练记录.md", lines(range(1, 9)))
    assert "The loss is read from 训练记录.md." in trainmon("inspect", tmp_path / "训练记录.md").stdout
    write(tmp_path / "quiet.txt", "hello\n")
    os.utime(tmp_path / "quiet.txt", (1e9, 1e9))
    assert "No loss is seen" in trainmon("inspect", tmp_path / "quiet.txt").stdout


def test_old_logs_join_the_runs_whose_losses_they_hold(tmp_path):
    for seed, name in enumerate("ab"):
        events(tmp_path / "out" / name, range(1, 60), seed, ago=9000)
        write(tmp_path / f"logs/slurm-{seed}.out", lines(range(5, 60, 5), seed) + OOM * seed)
    write(tmp_path / "logs/slurm-2.out", lines(range(10, 60, 10), 2))
    runs = inspected(tmp_path)
    assert {name: (run["loss_source"]["source"], run["cause"]) for name, run in runs.items()} == {
        "out/a": ("events", None),
        "out/b": ("events", "cuda_oom"),
        "logs/slurm-2": ("console", None),
    }


@pytest.mark.parametrize("log", ["nohup.out", "out/train.log", "logs/far/slurm-1.out"])
def test_a_live_log_gives_way_to_the_files_that_come_later(tmp_path, log):
    write(tmp_path / log, lines(range(1, 4)))
    watch = Watch(tmp_path)
    write(tmp_path / log, lines(range(4, 13)))
    watch.poll()
    assert watch.run["step"] == 12
    events(tmp_path / "out", range(1, 12))
    for step in (13, 14):
        watch.poll()
        write(tmp_path / log, lines([step]))
    watch.poll()
    run = watch.run
    assert (run["name"], run["step"], run["attempt"], run["roles"]["loss"]) == ("out", 11, 1, "train/loss")
    assert [tag for tag, _ in watch.monitor.view("out").scalars()] == ["train/loss"]


def test_two_live_logs_beside_one_run_are_not_both_that_run(tmp_path):
    watch = Watch(tmp_path)
    events(tmp_path / "out", range(1, 12))
    for steps in (range(1, 6), range(6, 12)):
        write(tmp_path / "other.log", lines(steps, 3))
        write(tmp_path / "own.log", lines(steps))
        watch.poll()
    assert sorted(run.name for run in watch.monitor.views()) == ["other", "out"]


def test_a_job_appended_to_a_finished_log_is_a_new_run(tmp_path):
    write(tmp_path / "nohup.out", lines(range(1, 5), total="/9"))
    watch = Watch(tmp_path)
    write(tmp_path / "nohup.out", lines(range(5, 10), total="/9"))
    watch.poll()
    watch.wait(5000)
    time.sleep(0.02)  # The file's time must move on.
    write(tmp_path / "nohup.out", lines(range(1, 4), total="/9"))
    watch.poll()
    assert {run.name: (run.state, run.status().step) for run in watch.monitor.views()} == {
        "nohup~1": ("finished", 9),
        "nohup": ("running", 3),
    }


def test_a_copied_log_raises_no_alert(tmp_path):
    watch = Watch(tmp_path)
    write(tmp_path / "old.log", lines(range(1, 5), total="/9") + "step 5/9 loss nan\n")
    watch.poll()
    watch.wait(5000)
    assert watch.monitor.view("old").alerting.last_raised == {}


def test_a_restart_of_the_exporter_repeats_nothing(serve, tmp_path):
    log = tmp_path / "logs/nohup.out"
    write(log, lines(range(1, 5)))
    exporter = serve("--logdir", log.parent)
    exporter.wait_value(4, "training_step")
    write(log, "step 5 loss nan\n")
    exporter.wait_value(1, "training_findings_total", kind="non_finite")
    exporter.stop()
    exporter.start()
    write(log, "step 6 loss nan\n")
    exporter.wait_value(6, "training_step")
    run = api(exporter, "run", name="nohup")
    assert (run["attempt"], len(run["findings"])) == (1, 1)
    assert api(exporter, "run/points", name="nohup", tag="loss")["steps"] == [1, 2, 3, 4, 5, 6]


PRINTS = """
import sys
for step in range(1, 6):
    print(f"step {step}/9 loss {float(sys.argv[1]) / step}")
"""


def test_under_the_wrapper_python_holds_no_line_back(exporter, tmp_path):
    command = [
        *TRAINMON,
        "run",
        "--name",
        "r",
        sys.executable,
        script(tmp_path, PRINTS + "sys.stdin.read()"),
        "60",
    ]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    job = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env
    )
    exporter.wait_value(12, "training_loss", run="r")
    assert exporter.value("training_planned_steps") == 9
    (line,) = job.communicate(timeout=60)[1].decode().splitlines()
    assert line.endswith(f"r reports to {exporter.url}/monitor")
    assert api(exporter, "run/points", name="r", tag="loss")["values"] == [60, 30, 20, 15, 12]


def test_runs_that_were_watched_alone_are_on_the_page_later(serve, tmp_path):
    data, path = tmp_path / "exporter0/data", script(tmp_path, PRINTS + "sys.stdin.read()")

    def alone(name, first):
        command = [*TRAINMON, "run", "--data-dir", data, "--name", name, sys.executable, path, first]
        job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path)
        job.stdout.readline()
        return job

    jobs = [alone("a", "60"), alone("b", "nan"), alone("a", "120")]
    for job in jobs[:2]:
        job.communicate(timeout=60)
    exporter = serve("--data-dir", data)
    assert states(exporter) == {"a": "finished", "b": "finished"}
    jobs[2].communicate(timeout=60)
    wait_for(lambda: len(states(exporter)) == 3 and not any((data / "lone-runs").iterdir()))
    for _ in range(2):
        curves = {
            name: api(exporter, "run/points", name=name, tag="loss")["values"][0]
            for name in ("a", "a~1", "b")
        }
        assert (curves, api(exporter, "run", name="b")["health"]) == (
            {"a": 120, "a~1": 60, "b": "NaN"},
            "critical",
        )
        exporter.stop()
        exporter.start()
