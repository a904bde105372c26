"""One command trains several times. Each trial has its own points, logs and end, and the sweep ends once."""

import re
import sys

import pytest

from support.bots import Bots
from support.exporter import wait_for
from support.forked import launch
from support.pushes import Pusher, api
from support.runs import healths, states
from support.scripts import printing_trainer, script
from trainmon.sources.host.namespace import pid_space

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")

SWEEP = r"""
    import os, sys, time, urllib.request
    from pathlib import Path
    tables = []
    for version, rate in enumerate((0.1, 0.3, 0.2)):
        (folder := Path(f"logs/version_{version}")).mkdir(parents=True)
        (folder / "hparams.yaml").write_text(f"lr: {rate}")
        tables.append((folder / "metrics.csv").open("w"))
        print("step,train_loss", file=tables[-1])
        for step in range(20):
            print(f"{step},{(1 - rate) ** step}", file=tables[-1], flush=True)
        if "closes" in sys.argv:
            tables[-1].close()
        url = os.environ["TRAINMON_URL"] + "/api/run?name=sweep"
        while f'"lr":{rate}' not in urllib.request.urlopen(url).read().decode().replace(" ", ""):
            time.sleep(0.1)
"""
UNREAD = r"""
    import os, time
    table = open("results.csv", "w")
    print("step,train_loss\n1,3.0\n2,2.0", file=table, flush=True)
    time.sleep(3)
    for rate in 0.1, 0.3:
        for step in range(1, 13):
            print(f"step {step}/12 loss {(1 - rate) ** step:.4f}")
"""
# Lightning opens its table before it prints a step. A Trainer prints long before it saves.
PRINTS_AND_LOGS = r"""
    import sys, time
    from pathlib import Path
    def write(version, rate, losses):
        (folder := Path(f"logs/version_{version}")).mkdir(parents=True)
        (folder / "hparams.yaml").write_text(f"lr: {rate}")
        rows = (f"{step},{loss}" for step, loss in enumerate(losses, 1))
        (folder / "metrics.csv").write_text("\n".join(["step,train_loss", *rows, ""]))
    for version, rate in enumerate((0.1, 5, 0.3)):
        losses = [(1 - rate) ** step if rate < 1 or step < 6 else float("nan") for step in range(1, 13)]
        if sys.argv[1] == "logs first":
            write(version, rate, losses)
            time.sleep(float(sys.argv[2]))
        for step, loss in enumerate(losses, 1):
            print(f"step {step}/12 loss {abs(loss):.4f}")
        if sys.argv[1] == "prints first":
            time.sleep(float(sys.argv[2]))
            write(version, rate, losses)
"""
HYDRA = """
    import hydra
    def train(cfg):
        for step in range(1, 13):
            assert (cfg.lr, step) != (0.3, 5), "a bad batch"
            print(f"step {step}/12 loss {(1 - cfg.lr) ** step:.4f}")
    hydra.main(version_base=None, config_path=".", config_name="conf")(train)()
"""
SILENT_STUDY = """
    import optuna
    def objective(trial):
        if (depth := trial.suggest_int("depth", 1, 9)) == 3:
            raise optuna.TrialPruned
        return depth if depth < 9 else float("nan")
    study = optuna.create_study(direction="maximize")
    for depth in 2, 9, 7, 3, 4:
        study.enqueue_trial({"depth": depth})
    study.optimize(objective, n_trials=5)
"""


def run_command(directory, *command):
    """Return its messages. Its output goes to a file, as under nohup or Slurm."""
    with (directory / "nohup.out").open("w") as output, Bots() as bots:
        launch(["run", "--name=sweep", *command], output, output, env=bots.env("wecom"), cwd=directory).wait(
            60
        )
        return bots.texts["wecom"]


def run_sweep(directory, code, *arguments):
    return run_command(directory, sys.executable, script(directory, code), *arguments)


def run_loop(directory, text):
    return run_command(directory, "bash", "-c", f"T='{printing_trainer(directory)} --steps 20'; {text}")


def losses(exporter):
    return {run["name"]: round(run["loss"] or 0, 4) for run in api(exporter, "overview")["runs"]}


@pytest.mark.parametrize(("how", "earlier"), [("holds", "finished"), ("closes", "ended")])
def test_each_directory_is_a_trial_with_no_logdir(exporter, tmp_path, how, earlier):
    run_sweep(tmp_path, SWEEP, how)
    expected = {"sweep~1": 0.1351, "sweep~2": 0.0011, "sweep": 0.0144}
    assert losses(exporter) == expected
    # A table that nobody holds open is the job's only by a guess, which announces no success.
    assert states(exporter) == {"sweep~1": earlier, "sweep~2": earlier, "sweep": "finished"}
    exporter.restart()
    wait_for(lambda: losses(exporter) == expected)


def test_printed_trials_are_told_apart_if_the_exporter_cannot_read_the_files(serve, monkeypatch, tmp_path):
    exporter = serve("--own-container=true")
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    run_sweep(tmp_path, UNREAD)
    assert losses(exporter) == {"sweep~1": 0.2824, "sweep": 0.0138}


def test_a_launcher_on_another_host_names_no_file_of_ours(exporter, tmp_path):
    for name, space in ("far", "another host"), ("near", pid_space()):
        (table := tmp_path / name / "metrics.csv").parent.mkdir()
        table.write_text("step,train_loss\n1,3.0\n2,2.0\n")
        launcher = Pusher(exporter, name, name, launcher=True, started=0, process={"pid": 1, "space": space})
        launcher.push(log_dirs=[str(table.parent)], log_files=[str(table)])
    wait_for(lambda: losses(exporter) == {"far": 0, "near": 2})


@pytest.mark.parametrize(("order", "pause"), [("logs first", 1.5), ("prints first", 1.5), ("logs first", 0)])
def test_printed_steps_and_directories_go_to_the_same_trials(exporter, tmp_path, order, pause):
    texts = run_sweep(tmp_path, PRINTS_AND_LOGS, order, str(pause))
    assert healths(exporter) == {"sweep~1": "ok", "sweep~2": "critical", "sweep": "ok"}
    runs = [api(exporter, "run", name=name) for name in ("sweep~1", "sweep")]
    assert [(run["config"]["lr"], round(run["metrics"]["loss"], 4)) for run in runs] == [
        (0.1, 0.2824),
        (0.3, 0.0138),
    ]
    assert ["3 trials: 2 finished, 1 failed" in each for each in texts if "Sweep is over" in each] == [True]


def test_our_words_on_a_nan_are_not_the_next_trials(exporter, tmp_path):
    run_loop(tmp_path, "$T --nan 5; $T --lr 2 --pause 0.1")
    assert healths(exporter) == {"sweep~1": "critical", "sweep": "ok"}
    assert "Resume" not in (tmp_path / "nohup.out").read_text()


def test_hydra_names_its_crashed_trial_only_at_the_end(exporter, tmp_path):
    (tmp_path / "conf.yaml").write_text("lr: 1\n")
    texts = run_sweep(tmp_path, HYDRA, "-m", "lr=0.1,0.3,0.2")
    assert states(exporter) == {"sweep~1": "finished", "sweep~2": "failed", "sweep": "finished"}
    assert "Best: trial 2 (lr=0.2)" in str(texts) and "a bad batch" in str(texts)


@pytest.mark.parametrize(
    ("step", "said"),
    [(f"{sys.executable} -c 'import time; time.sleep(0.5); import plots'", "plots"), ("exit 3", "with 3")],
)
def test_a_failed_step_after_the_loop_does_not_cost_the_last_trial_its_win(exporter, tmp_path, step, said):
    texts = run_loop(tmp_path, f"$T --lr 1; $T --lr 2; {step}")
    assert states(exporter) == {"sweep~1": "finished", "sweep~2": "finished", "sweep": "failed"}
    (failure,) = (each for each in texts if "Training failed" in each)
    assert said in failure and "2 trials: 2 finished. Best: trial 2 (lr=2)" in str(texts)


def test_a_sweep_is_not_over_in_a_pause_that_it_has_made_before(serve, monkeypatch, tmp_path):
    exporter = serve("--stall-after", 2)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    texts = run_loop(tmp_path, "$T --lr 1; sleep 3; $T --lr 2; sleep 3; $T --lr 3")
    assert ["3 trials" in each for each in texts if "Sweep is over" in each] == [True]
    assert set(healths(exporter).values()) == {"ok"}
    second, third = (api(exporter, "run", name=name) for name in ("sweep~2", "sweep"))
    # The pause is no part of a trial's time.
    assert 0 < second["report"]["duration"] < third["began"] - second["began"] - 1


def test_a_sweep_is_not_over_before_its_next_trial_is_heard_of(exporter):
    for client in "ab":
        launcher = Pusher(
            exporter, client=client, launcher=True, sweep="key", first_launcher="a" * (client != "a")
        )
        launcher.train(range(1, 9), end={"outcome": "finished", "is_followed": True})
    assert [api(exporter, "run", name=name)["trial"]["is_last"] for name in ("r~1", "r")] == [False, False]


def test_a_study_that_prints_no_loss_has_its_trials_and_its_winner(exporter, tmp_path):
    texts = run_sweep(tmp_path, SILENT_STUDY)
    (last,) = (each for each in texts if "Sweep is over" in each)
    assert "5 trials: 3 finished, 1 pruned, 1 failed. Best: trial 2 (depth=7)" in last
    assert {run["step"] for run in api(exporter, "overview")["runs"]} == {None}


def test_a_flood_of_trials_keeps_its_winner_and_fails_none(exporter, tmp_path):
    study = """
        for trial in range(1000):
            value, best = abs(trial - 900) if trial in (0, 900) else 1000, 900 * (trial < 900)
            print(f"Trial {trial} finished with value: {value} and parameters: {{'x': {trial}}}.", end=" ")
            print(f"Best is trial 0 with value: {best}.")
    """
    (text,) = run_sweep(tmp_path, study)
    assert re.search(r"At least 901 trials, of which (1\d\d) are listed: \1 finished. Best: trial 900 ", text)


def test_a_trial_that_crashes_at_once_does_not_fail_the_one_before(exporter, tmp_path):
    folds = """
        for fold in 1, 2:
            print(f"Fold {fold}")
            for step in range(1, 13):
                assert (fold, step) != (2, 3)
                print(f"step {step} loss {1 / step:.4f}")
    """
    run_sweep(tmp_path, folds)
    assert states(exporter) == {"sweep~1": "finished", "sweep": "failed"}
