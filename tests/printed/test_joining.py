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
@pytest.mark.parametrize("same", [1, 4, 12])
def test_jobs_that_begin_with_the_same_losses_are_apart_once_they_differ(tmp_path, log, same):
    watch = Watch(tmp_path)
    file = EventFile(tmp_path / "out", time.time())
    for step in range(1, 20):
        file.log(step, time.time(), {"train/loss": loss(step)})
        write(tmp_path / log, f"step {step}/99 loss {loss(step, 0 if step <= same else 0.0002)}\n")
        watch.poll()
    assert len(watch.runs) == 2


@pytest.mark.parametrize(("count", "runs"), [(9, ["out", "nohup"]), (10, ["out"])])
@pytest.mark.parametrize("form", ["{:.4f}", "{:.3g}", "{:.2e}", "{}"])
def test_ten_losses_attach_a_log_at_any_printed_precision(tmp_path, form, count, runs):
    file = EventFile(tmp_path / "out", time.time())
    for step in range(1, count + 1):
        file.log(step - 1, time.time(), {"train/loss": 31 / 7 ** (step / 3)})
        write(tmp_path / "nohup.out", f"step {step} loss {form.format(31 / 7 ** (step / 3))}\n")
    assert [*Watch(tmp_path).runs] == runs


def test_a_log_that_two_runs_match_is_neithers(tmp_path):
    for name in "ab":
        events(tmp_path / name, range(1, 30))
    write(tmp_path / "nohup.out", lines(range(1, 30)) + OOM)
    watch = Watch(tmp_path)
    watch.wait(9000)
    assert states(watch) == {"a": "ended", "b": "ended", "nohup": "failed"}


def test_a_wrong_guess_is_undone_and_the_nan_goes_with_its_log(tmp_path):
    watch, file = Watch(tmp_path), EventFile(tmp_path / "out", time.time())
    for step in range(1, 31):
        write(tmp_path / "nohup.out", f"step {step} loss {loss(step) if step < 20 else 'nan'}\n")
        watch.poll()
        file.log(step, time.time(), {"train/loss": loss(step)})
        watch.poll()
        assert len(watch.runs) == 1 or not 10 < step < 20
    assert {name: (run["health"], len(run["findings"])) for name, run in watch.runs.items()} == {
        "out": ("ok", 0),
        "nohup": ("critical", 1),
    }


@pytest.mark.parametrize("name", ["nohup.out", "saves/dialogues_train.txt", "saves/sft/dialogues_train.txt"])
def test_another_scripts_error_fails_no_run(tmp_path, name):
    events(tmp_path / "saves/sft", range(1, 30))
    watch = Watch(tmp_path)
    write(tmp_path / name, OOM)
    watch.poll()
    watch.wait(9000)
    assert (states(watch), watch.monitor.view("saves/sft").console) == ({"saves/sft": "ended"}, {})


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


@pytest.mark.parametrize("joined", [True, False])
def test_a_nan_is_told_while_the_table_holds_it_back(tmp_path, joined):
    write(tmp_path / "nohup.out", lines(range(1, 50)))
    watch = Watch(tmp_path)
    pieces = [
        (CSV, "epoch,step,train_loss\n" + rows(range(9, 100, 10))),
        ("nohup.out", "step 120 loss nan\n"),
    ]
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
    [
        lines(range(1, 121), total="/120"),
        lines(range(1, 121)) + "`Trainer.fit` stopped: `max_epochs=4` reached.\n",
    ],
    ids=["by its total", "by its word"],
)
def test_the_console_finishes_a_run_that_a_table_shows(tmp_path, output):
    watch = Watch(tmp_path)
    for name, text in (
        (CSV, "epoch,step,train_loss\n" + rows(range(9, 100, 10))),
        (CSV, rows([119])),
        ("nohup.out", output),
    ):
        write(tmp_path / name, text)
        watch.poll()
    watch.wait(9000)
    assert states(watch) == {RUN: "finished"}
