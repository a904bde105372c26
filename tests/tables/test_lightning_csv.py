import json
import subprocess
import sys

import pytest

from support.exporter import wait_for
from support.watch import Watch

# It waits before the first validation, which adds columns, and again after it.
TRAINING = """
import json, sys, torch, lightning
from lightning.pytorch.loggers import CSVLogger

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.losses = torch.nn.Linear(2, 1), []
    def training_step(self, batch, index):
        if self.global_step in (4, 8):
            print("losses", json.dumps(self.losses), flush=True)
            input()
        loss = self.layer(batch).square().mean()
        self.losses.append(loss.item())
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss
    def validation_step(self, batch, index):
        self.log("val_loss", 0.25)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

data, model = torch.utils.data.DataLoader(torch.rand(24, 2), batch_size=4), Model()
lightning.Trainer(max_epochs=2, logger=CSVLogger(sys.argv[1], flush_logs_every_n_steps=1), log_every_n_steps=1,
                  accelerator="cpu", enable_checkpointing=False, enable_progress_bar=False).fit(model, data, data)
print("losses", json.dumps(model.losses), flush=True)
"""


def test_lightnings_csv_logger_is_followed_across_its_rewrites(serve, tmp_path):
    logs, name = tmp_path / "logs", "lightning_logs/version_0"
    logs.mkdir()
    exporter, watch, points = serve("--logdir", logs), Watch(logs), []
    command = [sys.executable, "-c", TRAINING, logs]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        for step, eval_loss in (3, None), (7, 0.25), (11, 0.25):
            losses = json.loads(next(line for line in trainer.stdout if line.startswith("losses "))[7:])
            wait_for(lambda step=step: exporter.value("training_step", run=name) == step)
            assert exporter.value("training_loss") == pytest.approx(losses[-1])
            assert exporter.value("training_eval_loss") == eval_loss
            series = [each for chunk in watch.poll() for each in chunk.content.series]
            points += [value for each in series if each.tag == "train_loss_step" for value in each.values]
            if step < 11:
                print(file=trainer.stdin, flush=True)
    assert points == losses
    assert (watch.run["attempt"], watch.run["findings"]) == (1, [])
    assert len(exporter.samples("training_step")) == 1
