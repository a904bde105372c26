"""Real sweeps, from their launch to one message, the winner, and the deletion of the rest."""

import re
import sys

import pytest
from playwright.sync_api import expect

from support.bots import Bots
from support.exporter import trainmon, wait_for
from support.pushes import api

TRAIN = """
import time
def train(lr, total="/12"):
    weight = 3.0
    for epoch in range(1, 13):
        weight = weight - lr * weight if lr < 1 else weight * 1e200
        if lr == 0.07 and epoch == 5:
            raise ValueError("a bad batch")
        print(f"epoch {epoch}{total} loss {weight:.4f} val_loss {weight + 0.1:.4f}")
        time.sleep(0.03)
    return weight + 0.1 if lr < 1 else float("nan")
"""
OPTUNA = """
import optuna
study = optuna.create_study()
for lr in (0.1, 5, 0.3, 0.07, 0.01):
    study.enqueue_trial({"lr": lr})
study.optimize(lambda trial: train(trial.suggest_float("lr", 1e-3, 10)), n_trials=5, catch=ValueError)
"""
HYDRA = """
import hydra
hydra.main(version_base=None, config_path=".", config_name="conf")(lambda cfg: train(cfg.lr))()
"""
FOLDS = """
for fold in range(1, 4):
    print(f"Fold {fold}")
    train(fold / 10, total="")
"""
LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self, learning_rate, dropout):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.tensor(3.0))
    def training_step(self, batch):
        self.log("train_loss", self.weight.square())
        return self.weight.square()
    def validation_step(self, batch):
        self.log("val_loss", self.weight.square())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.learning_rate)
data = torch.utils.data.DataLoader(torch.zeros(60))
for rate, dropout in (0.001, 0.1), (0.01, 0.2), (0.0001, 0.2), (0.003, 0.1):
    lightning.Trainer(max_epochs=3).fit(Model(rate, dropout), data, data)
"""
AT_ONCE = r"""
import os, re, urllib.request
from pathlib import Path
tables = []  # They stay open, so that the kernel says whose they are.
for version, rate in enumerate((0.1, 0.2, 0.3)):
    (folder := Path(f"logs/version_{version}")).mkdir(parents=True)
    (folder / "hparams.yaml").write_text(f"lr: {rate}")
    tables.append((folder / "metrics.csv").open("w"))
    rows = (f"{step},{(1 - rate) ** step}" for step in range(20))
    print("step,train_loss", *rows, sep="\n", file=tables[-1], flush=True)
    time.sleep(0.03)
losses = []
while len(losses) < 3 or 'run="sweep"' not in str(losses):
    time.sleep(0.1)
    metrics = urllib.request.urlopen(os.environ["TRAINMON_URL"] + "/metrics").read().decode()
    losses = re.findall(r"(?m)^training_loss{.*", metrics)
"""


def swept(tmp_path, exporter, code, *command):
    """Return the messages."""
    (tmp_path / "train.py").write_text(TRAIN + code)
    (tmp_path / "conf.yaml").write_text("lr: 1\n")
    with Bots() as bots:
        env = bots.env("wecom") | {"TRAINMON_URL": exporter.url}
        trainmon("run", "--name=sweep", *(command or [sys.executable, "train.py"]), env=env, cwd=tmp_path)
        return bots.texts["wecom"]


def pick_the_winner(exporter, visit, setting, value):
    page = visit(exporter.url, "#/runs")
    best = page.locator("tr.best")
    expect(best).to_have_count(1)
    expect(page.locator("thead th").nth(3)).to_contain_text(setting)
    expect(best.locator("td").nth(2)).to_have_text(value)
    name = best.get_attribute("data-key")
    page.get_by_label("Tick all").check()
    best.get_by_role("checkbox").uncheck()
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    count = page.locator("tbody tr").count()
    for button, left in ("Delete", 1), ("Undo", count):
        page.get_by_role("button", name=button).click()
        expect(page.locator("tbody tr")).to_have_count(left)
    page.get_by_label("Tick all").check()
    best.get_by_role("checkbox").uncheck()
    page.get_by_role("button", name="Delete").click()
    assert len(asked[0].split("\n\n")[1].splitlines()) == count - 1
    page.reload()  # Leaving the page does not undo it.
    wait_for(lambda: [each["name"] for each in api(exporter, "overview")["runs"]] == [name])


def test_an_optuna_study(tmp_path, exporter, visit):
    texts = swept(tmp_path, exporter, OPTUNA)
    (last,) = (each for each in texts if "Sweep is over" in each)
    troubles = [each for each in texts if each is not last]
    assert sorted(each.splitlines()[0] for each in troubles) == [
        "[trainmon] The loss is NaN or infinite · sweep, trial 1 (lr=5)",
        "[trainmon] Training failed · sweep, trial 3 (lr=0.07)",
    ]
    assert "Resume" not in str(troubles) and "ValueError: a bad batch" in str(troubles)
    assert (
        "Sweep is over · sweep\n5 trials: 3 finished, 2 failed. Best: trial 2 (lr=0.3), with the value 0.1415."
        in last
    )
    assert "NaN or Inf: trial 1 (lr=5)." in last
    table = trainmon("status", env={"TRAINMON_URL": exporter.url}).stdout.splitlines()
    assert "0.1415 ← best" in table[1]
    pick_the_winner(exporter, visit, "lr", "0.3")


def test_trainings_that_are_found_at_one_look_keep_their_order(tmp_path, serve):
    exporter = serve("--logdir", tmp_path)
    (text,) = swept(tmp_path, exporter, AT_ONCE)
    assert "3 trials: 3 finished." in text
    runs = sorted(api(exporter, "status")["runs"], key=lambda run: run["began"])
    losses = {run["name"]: run["loss"] for run in api(exporter, "overview")["runs"]}
    assert [losses[run["name"]] for run in runs] == pytest.approx([0.9**19, 0.8**19, 0.7**19])


def test_a_lightning_sweep(tmp_path, exporter, visit):
    (text,) = swept(tmp_path, exporter, LIGHTNING)
    assert "4 trials: 4 finished. Best: trial 2 (learning_rate=0.01, dropout=0.2)" in text
    pick_the_winner(exporter, visit, "learning_rate", "0.01")


@pytest.mark.parametrize(
    ("code", "command", "said"),
    [
        (
            HYDRA,
            "-m lr=0.1,0.3,0.01",
            r"3 trials: 3 finished. Best: trial 1 \(lr=0.3\), with a best val_loss of 0.1415",
        ),
        (FOLDS, "", r"3 trials: 3 finished. Over 3 of them, the best val_loss averages 0.465 ± 0.43"),
        (
            "import sys; train(float(sys.argv[2]))",
            "--lr $lr",
            r"3 trials: 3 finished. Best: trial 2 \(lr=0.3\)",
        ),
    ],
    ids=["Hydra", "folds", "a shell loop"],
)
def test_a_sweep_ends_with_one_message(tmp_path, exporter, code, command, said):
    line = f"{sys.executable} train.py {command}"
    script = f"for lr in 0.1 0.3 0.01; do {line}; done" if "$lr" in line else line
    (text,) = swept(tmp_path, exporter, code, "bash", "-c", script)
    assert re.search(said, text)


LATE_WATCHER = """
import os, signal, sys
watcher, is_first = int(os.environ["TRAINMON_PARENT_PIDS"].split()[1]), sys.argv[2] == "0.1"
for epoch in range(1, 13):
    print(f"epoch {epoch}/12 loss {(1 - float(sys.argv[2])) ** epoch:.4f}")
    if epoch == (12 if is_first else 3):
        os.kill(watcher, signal.SIGSTOP if is_first else signal.SIGCONT)
    time.sleep(0.2)
"""


def test_the_next_trainers_first_lines_are_no_trial_of_the_one_before(tmp_path, exporter):
    script = f"for lr in 0.1 0.3; do {sys.executable} train.py --lr $lr; done"
    (text,) = swept(tmp_path, exporter, LATE_WATCHER, "bash", "-c", script)
    assert "2 trials: 2 finished. Best: trial 2 (lr=0.3)" in text
    assert [run["step"] for run in api(exporter, "overview")["runs"]] == [12, 12]
