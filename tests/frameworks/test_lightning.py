import itertools

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from support.pushes import api
from trainmon import Memory, MemoryGuard
from trainmon.client.run import Run
from trainmon.lightning import TrainmonCallback


class Model(lightning.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.layer, self.losses, self.fail_at = torch.nn.Linear(4, 1), [], fail_at

    def training_step(self, batch):
        if self.global_step == self.fail_at:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        loss = self.layer(batch["input_ids"]).square().mean()
        self.losses.append(loss.item())
        self.log("train_acc", float(self.global_step))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", 10.0 - self.current_epoch, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(directory, model, callback, ckpt_path=None, **settings):
    data = DataLoader([{"input_ids": each} for each in torch.randn(30, 4)], batch_size=4)
    settings = {"max_epochs": 3, "enable_progress_bar": False, "enable_model_summary": False} | settings
    trainer = lightning.Trainer(
        default_root_dir=directory, callbacks=[callback], accelerator="cpu", **settings
    )
    trainer.fit(model, data, data, ckpt_path=ckpt_path)


def test_one_line_reports_everything(serve, monkeypatch, tmp_path, caplog):
    exporter, model = serve("--logdir", tmp_path / "out"), Model()
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    fit(tmp_path / "out", model, TrainmonCallback("lit"), accumulate_grad_batches=3, log_every_n_steps=1)
    expected = {
        "loss": sum(model.losses[-2:]) / 2,
        "eval_loss": 8,
        "accuracy": 8,
        "learning_rate": 0.01,
        "epoch": 3,
    }
    expected |= {"step": 9, "planned_steps": 9, "samples_total": 90, "tokens_total": 360}
    assert {name: exporter.value(f"training_{name}") for name in expected} == pytest.approx(expected)
    assert [each.labels for each in exporter.samples("training_run_state") if each.value] == [
        {"run": "lit", "state": "finished"}
    ]
    assert "trainmon:" not in caplog.text


def test_a_metric_that_is_logged_now_and_then_is_sent_only_then(exporter, tmp_path):
    class Seldom(Model):
        def training_step(self, batch):
            if self.global_step % 3 == 0:
                self.log("seldom", 1.0)
            return super().training_step(batch)

    fit(tmp_path, Seldom(), TrainmonCallback("r"), max_epochs=1)
    assert api(exporter, "run/points", name="r", tag="seldom")["steps"] == [1, 4, 7]


def test_work_between_two_batches_is_no_wait_for_data(exporter, tmp_path, monkeypatch):
    clock, waits = itertools.count(), []
    monkeypatch.setattr("trainmon.lightning.perf_counter", clock.__next__)
    monkeypatch.setattr(Run, "add_wait", lambda _, seconds: waits.append(seconds))

    class Averaging(Model):
        def on_train_batch_end(self, *_):
            next(clock)

    fit(tmp_path, Averaging(), TrainmonCallback("r"), max_epochs=2)
    assert waits == [1] * 16


def test_an_exception_is_diagnosed(exporter, tmp_path):
    with pytest.raises(torch.OutOfMemoryError):
        fit(tmp_path, Model(fail_at=3), TrainmonCallback())
    assert exporter.value("training_failure_info", cause="cuda_oom") == 1


def test_the_guard_does_not_cut_but_saves_and_stops(exporter, tmp_path, caplog):
    needs = iter(range(9500, 10_000, 20))
    guard = MemoryGuard(every=2, memory=lambda: Memory(next(needs), 10_000))
    with pytest.raises(SystemExit) as stop:
        fit(tmp_path, Model(), TrainmonCallback(guard=guard))
    assert (stop.value.code, guard.pieces, "Lightning's loop" in caplog.text) == (86, 1, True)
    assert exporter.value("training_run_state", state="failed") == 1
    saved = tmp_path / "trainmon-guard.ckpt"
    assert torch.load(saved)["global_step"] == exporter.value("training_step")
    fit(tmp_path, Model(), TrainmonCallback(), ckpt_path=saved)
    assert exporter.value("training_run_state", state="finished") == 1


def test_a_callback_that_is_used_again_saves_the_trainer_at_hand(tmp_path):
    need = [50]
    callback = TrainmonCallback(guard=MemoryGuard(every=2, memory=lambda: Memory(need[0], 100)))
    fit(tmp_path / "fold1", Model(), callback, max_epochs=1)
    need[0] = 96
    fit(tmp_path / "fold2", Model(), callback)
    assert [path.parent.name for path in tmp_path.glob("*/trainmon-guard.ckpt")] == ["fold2"]
