"""Which console logs are one job with a run's other files, and what they then add."""

import time

import pytest

from support.events import EventFile
from support.printed import OOM, events, lines, loss, write
from support.watch import Watch

CSV = "lightning_logs/version_0/metrics.csv"
RUN = "lightning_logs/version_0"


def rows(steps):
    return "".join(f"0,{step},{loss(step)}\n" for step in steps)


def states(watch):
    return {name: run["state"] for name, run in watch.runs.items()}


@pytest.mark.parametrize("log", ["nohup.out", "logs/far/slurm-1.out"])
@pytest.mark.parametrize("same", [1, 2, 4])
def test_jobs_that_begin_with_the_same_loss_stay_apart(tmp_path, log, same):
    watch = Watch(tmp_path)
    file = EventFile(tmp_path / "out", time.time())
    for step in range(1, 9):
        file.log(step, time.time(), {"train/loss": 2.303 if step <= same else loss(step)})
        write(tmp_path / log, f"step {step}/99 loss {2.303 if step <= same else loss(step, 1)}\n")
        watch.poll()
    assert len(watch.runs) == 2


def test_one_loss_with_its_gradient_norm_joins_a_log_that_lies_near(tmp_path):
    watch = Watch(tmp_path)
    EventFile(tmp_path / "out", time.time()).log(
        500, time.time(), {"train/loss": 1.234, "train/grad_norm": 0.77}
    )
    write(
        tmp_path / "nohup.out", "{'loss': '1.234', 'grad_norm': '0.77', 'global_step/max_steps': '500/900'}\n"
    )
    watch.poll()
    assert [*watch.runs] == ["out"]


@pytest.mark.parametrize(
    ("name", "runs", "log_first"),
    [
        ("out/other.log", "out/other", False),
        ("out/other.log", "out/other", True),
        ("out.log", "out.log", False),
    ],
)
def test_another_jobs_log_in_a_runs_directory_is_a_run_of_its_own(tmp_path, name, runs, log_first):
    watch = Watch(tmp_path)
    writes = [
        lambda: events(tmp_path / "out", range(1, 30)),
        lambda: write(tmp_path / name, lines(range(1, 9), 3)),
    ]
    for each in writes[:: -1 if log_first else 1]:
        each()
        watch.poll()
    write(tmp_path / name, lines([9], 3) + OOM)
    watch.poll()
    watch.wait(9000)
    assert states(watch) == {"out": "ended", runs: "failed"}


@pytest.mark.parametrize(
    ("name", "state"),
    [
        *(
            (f"out/{each}", "failed")
            for each in ("train.log", "rank1.log", "20260102_030405.log", "stderr.log", "out-2.log")
        ),
        *((each, "ended") for each in ("out/pip.log", "out/eval.log", "tensorboard.log")),
    ],
)
def test_only_a_log_that_is_named_like_a_jobs_explains_its_end(tmp_path, name, state):
    watch = Watch(tmp_path)
    events(tmp_path / "out", range(1, 30))
    write(tmp_path / name, OOM)
    watch.poll()
    watch.wait(9000)
    assert states(watch) == {"out": state}


def test_a_log_of_running_means_is_no_other_job(tmp_path):
    file, seen = EventFile(tmp_path / "out", time.time()), []
    for step in range(1, 100):
        seen.append(loss(step) * (0.8 + step * 7 % 11 / 25))
        file.log(step, time.time(), {"train/loss": seen[-1]})
        write(tmp_path / "out/mine.log", f"step {step} loss {sum(seen[-20:]) / len(seen[-20:]):.4f}\n")
    assert [*Watch(tmp_path).runs] == ["out"]


@pytest.mark.parametrize("joined", [True, False])
def test_a_nan_is_told_while_the_table_holds_it_back(tmp_path, joined):
    write(tmp_path / "nohup.out", lines(range(1, 50)))
    watch = Watch(tmp_path)
    pieces = [(CSV, "epoch,step,train_loss\n" + rows([49, 99])), ("nohup.out", "step 120 loss nan\n")]
    for name, text in [("nohup.out", lines(range(50, 120))), *pieces[:: 1 if joined else -1]]:
        write(tmp_path / name, text)
        watch.poll()
    (run,) = watch.monitor.views()
    assert (run.name, run.alerting.active, run.finding_counts) == (
        RUN,
        {"non_finite": "critical"},
        {"non_finite": 1},
    )


@pytest.mark.parametrize(
    "output",
    [lines(range(50, 121), total="/120"), "`Trainer.fit` stopped: `max_epochs=4` reached.\n"],
    ids=["by its total", "by its word"],
)
def test_the_console_finishes_a_run_that_a_table_shows(tmp_path, output):
    watch = Watch(tmp_path)
    for name, text in (
        (CSV, "epoch,step,train_loss\n" + rows([9, 49, 99])),
        (CSV, rows([119])),
        ("nohup.out", output),
    ):
        write(tmp_path / name, text)
        watch.poll()
    watch.wait(9000)
    assert states(watch) == {RUN: "finished"}
