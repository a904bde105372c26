"""A sweep's message, the page's table and the terminal name the same winner. The clock is simulated."""

import re

import click
import pytest

from support.cluster import Job
from support.exporter import trainmon
from support.pushes import Pusher
from trainmon.model.push_protocol import End, Entry, RunMetadata
from trainmon.model.run import TRIAL_BEST, TRIAL_VALUE
from trainmon.terminal.run_table import run_notes, runs_table
from trainmon.web.api.run_table import TableQuery, table_json

NAN = float("nan")
FINISHED = End("finished")


class Sweep:
    def __init__(self):
        self.monitor, self.now, self.count = None, 1_800_000_000.0, 0

    def trial(self, score=None, last_loss=1.0, objective=(), end=FINISHED, sweep="one", **settings):
        """The trials are called t0, t1 and so on."""
        job = Job(name=f"t{self.count}", monitor=self.monitor, now=self.now)
        job.details[0] |= {"about": RunMetadata(settings), "sweep": sweep}
        job.train(5)
        if score is not None:
            job.push([Entry(job.step, job.now, {"val_loss": score})])
        job.train(1, loss=last_loss, **dict(zip((TRIAL_VALUE, TRIAL_BEST), objective, strict=False)))
        job.push(end=end)
        job.wait(1)
        self.monitor, self.now, self.count = job.monitor, job.now, self.count + 1

    @property
    def message(self):
        return " ".join(each.en for each in self.monitor.statuses(self.monitor.views())[0].trial.summary)

    @property
    def table(self):
        return table_json([each.row() for each in self.monitor.views()], {}, TableQuery())

    @property
    def terminal(self):
        return [*runs_table([each.status() for each in self.monitor.views()], "en")]

    @property
    def marked(self):
        found = [row["name"] for row in self.table["rows"] if row["best"]]
        assert sorted(line.split()[0] for line in self.terminal if "← best" in line) == sorted(found)
        return sorted(found)

    @property
    def winners(self):
        said = re.search(r"Best: (.*?), with", self.message)
        assert sorted(re.findall(r"\bt\d+", said[1] if said else "")) == self.marked
        return self.marked


@pytest.mark.parametrize(
    ("values", "bests", "winner"),
    [
        ((2, 3, 1), (2, 3, 3), "t1"),
        ((2, 1, 3), (2, 1, 1), "t1"),
        ((1, 2, 3), (1, 2, 3), "t2"),
        ((3, 2, 1), (3, 2, 1), "t2"),
    ],
)
def test_optunas_objective_decides_in_either_direction(values, bests, winner):
    sweep = Sweep()
    for number, objective in enumerate(zip(values, bests, strict=True)):
        sweep.trial(0.1 + number, objective=objective, trial=number, lr=number)
    assert sweep.winners == [winner]
    first = sweep.table["rows"][0]
    assert (first["name"], first["score"], first["score_tag"]) == (winner, bests[-1], "objective")
    assert "Best objective" in sweep.terminal[0] and f"{bests[-1]} ← best" in sweep.terminal[1]
    assert sweep.table["descending"] == (bests[-1] == 3)


@pytest.mark.parametrize("fault", [{"last_loss": NAN}, {"end": End("failed")}, {"pruned": True}])
@pytest.mark.parametrize("others", [1, 2])
def test_a_trial_that_failed_or_was_pruned_cannot_win(fault, others):
    sweep = Sweep()
    sweep.trial(0.1, **fault)
    for number in range(others):
        sweep.trial(0.2 + number)
    assert sweep.winners == ["t1"] and sweep.table["rows"][-1]["name"] == "t0"


@pytest.mark.parametrize("setting", ["fold", "seed"])
def test_repeats_have_no_winner_even_beside_other_runs(setting):
    sweep = Sweep()
    for number in range(3):
        sweep.trial(0.1 + number, **{setting: number})
    sweep.trial(5, sweep="other", lr=1, **{setting: 0})
    assert sweep.winners == [] and "1.1 ± 1" in sweep.message


@pytest.mark.parametrize(("scores", "winners"), [((1, 1), []), ((1, 2, 1), ["t0", "t2"])])
def test_a_tie_is_one_everywhere(scores, winners):
    sweep = Sweep()
    for number, score in enumerate(scores):
        sweep.trial(score, lr=number)
    sweep.trial(end=End("failed"), lr=9)
    assert sweep.winners == winners


def test_trials_with_no_score_go_by_their_last_loss():
    sweep = Sweep()
    for loss in (0.9, 0.7, 0.8):
        sweep.trial(last_loss=loss)
    assert sweep.winners == ["t1"] and sweep.table["scores"] == []


def test_each_sweep_has_its_own_winner():
    sweep = Sweep()
    for score, key in (3, "one"), (4, "one"), (2, "two"), (1, "two"):
        sweep.trial(score, sweep=key)
    assert sweep.marked == ["t0", "t3"]


def test_trials_that_share_two_keys_are_one_sweep():
    sweep = Sweep()
    for score in (2, 1, 3):
        sweep.trial(score)
    for name, keys in {"t0": "ab", "t1": "ba", "t2": "ab"}.items():
        sweep.monitor.runs[name].sweeps = [*keys]
    assert sweep.winners == ["t1"]


def test_inspect_ranks_a_study_by_its_objective_and_has_a_trials_advice(tmp_path):
    lines = []
    for number, (value, best, loss) in enumerate([(1, 1, 0.5), (2, 2, 0.7), (0, 2, NAN)]):
        lines += [f"epoch {n}/4 loss {loss / n:.4f} val_loss {loss / n:.4f}" for n in range(1, 5)]
        lines.append(
            f"[I 2026] Trial {number} finished with value: {value} and parameters: {{'lr': {number}}}. "
            f"Best is trial 0 with value: {best}."
        )
    (tmp_path / "study.log").write_text("\n".join([*lines, ""]))
    said = trainmon("inspect", tmp_path / "study.log").stdout
    assert re.search("2 ← best +lr=1", said) and "nothing to resume" in said and "Resume from" not in said


def test_stopped_and_pruned_trials_are_called_so():
    sweep = Sweep()
    sweep.trial(1, lr=1, pruned=False)
    sweep.trial(2, lr=2, pruned=True)
    sweep.trial(3, lr=3, end=End("ended", stopped_by="SIGTERM"))
    assert sweep.message.startswith("3 trials: 1 finished, 1 pruned, 1 stopped. Best: t0 (lr=1), with")
    results = [row["result"] for row in sweep.table["rows"]]
    assert results == [line.split()[1] for line in sweep.terminal[1:]] == ["finished", "stopped", "pruned"]


def test_the_message_says_which_run_the_best_trial_is():
    sweep = Sweep()
    for score in (2, 1, 3):
        sweep.trial(score, lr=score)
    for run, name in zip([*sweep.monitor.runs.values()], ("tune~1", "tune~2", "tune"), strict=True):
        sweep.monitor.registry.rename(run, name)
    assert "Best: trial 2 (lr=1), with a best val_loss of 1. It is listed as tune~2." in sweep.message


@pytest.mark.parametrize(("width", "shown"), [(120, 3), (80, 2), (60, 1), (50, 0)])
def test_the_terminal_has_the_settings_that_fit(monkeypatch, width, shown):
    monkeypatch.setenv("COLUMNS", str(width))
    sweep = Sweep()
    for number in range(4):
        others = dict.fromkeys(("optimizer", "schedule", "tokenizer"), f"kind{number % 2}")
        sweep.trial(1 + number, lr=(1 + number) / 300, batch=8, **others)
    settings = [word for word in sweep.terminal[1].split() if "=" in word]
    assert settings == ["lr=0.003333", "optimizer=kind0", "schedule=kind0"][:shown]
    assert max(len(click.unstyle(line)) for line in sweep.terminal) <= width


def test_a_nan_trial_is_nowhere_told_to_resume():
    sweep = Sweep()
    sweep.trial(last_loss=NAN)
    assert "Resume from" in str(sweep.monitor.view("t0").status())
    sweep.trial()
    run = sweep.monitor.view("t0")
    for shown in (run.status(), [*run_notes(run.status(), "en")], run.list_item(), run.summary):
        assert "nothing to resume" in str(shown) and "Resume from" not in str(shown)


def test_the_command_is_a_column_only_if_nothing_else_differs():
    sweep = Sweep()
    for command in ("bash job.sh", "python train.py"):
        sweep.trial(command=command, lr=1)
    assert sweep.table["columns"] == ["setting:command"]
    sweep.trial(command="python train.py --lr 2", lr=2)
    assert sweep.table["columns"] == ["setting:lr"] and "setting:command" in sweep.table["choices"]


def test_status_keeps_an_early_winner_and_a_trials_advice_with_an_exporter_and_without(exporter):
    for number in range(25):
        values = {"loss": "NaN" if number == 24 else 1, "val_loss": 1 + number}
        Pusher(exporter, f"t{number}").push(
            [{"step": 1, "time": 1, "values": values}], sweep="one", end={"outcome": "finished"}
        )
    data_dir = f"--data-dir={exporter.directory / 'data'}"
    for _ in range(2):
        lines = trainmon("status", data_dir).stdout.splitlines()
        assert [line.split()[0] for line in lines if "← best" in line] == ["t0"]
        assert "nothing to resume" in trainmon("status", "t24", data_dir).stdout
        exporter.stop()


def test_a_trial_has_its_advice_as_soon_as_it_has_ended(serve):
    exporter = serve("--interval", 30)
    for name in ("a", "b"):
        entries = [{"step": 1, "time": 1, "values": {"loss": "NaN"}}]
        Pusher(exporter, name).push(entries, sweep="one", end={"outcome": "finished"})
    assert "nothing to resume" in exporter.request("/api/status?name=b")[1]
