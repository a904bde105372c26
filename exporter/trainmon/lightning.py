"""`Trainer(callbacks=[TrainmonCallback()])`, for Lightning."""

import importlib
import os
import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from time import perf_counter
from typing import Any

from trainmon.client.exit_hooks import end_of
from trainmon.client.reporter import Reporter, peft_settings, tokens_in
from trainmon.client.warn import never_raise
from trainmon.model.push_protocol import End

__all__ = ["TrainmonCallback"]

CHECKPOINT_NAME = "trainmon-guard.ckpt"
# Lightning comes under two names, and each refuses the other's callbacks.
_NAMES = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules] or [
    "lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"
]
_Callback: Any = type("Callback", tuple(importlib.import_module(name).Callback for name in _NAMES), {})
_batch_size = importlib.import_module(f"{_NAMES[0]}.utilities.data").extract_batch_size


class TrainmonCallback(Reporter, _Callback):  # type: ignore[misc]
    """Reports every step, the phases, samples, tokens and the end. `guard=True` adds the memory guard."""

    _step = 0
    _fetch_began = 0.0

    @never_raise
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step = trainer.global_step
        self._losses: list[Any] = []
        self._sent: dict[str, Any] = dict(trainer.callback_metrics)
        config = {
            "model": type(module).__name__,
            "batch_size": getattr(trainer.train_dataloader, "batch_size", None),
            "num_workers": getattr(trainer.train_dataloader, "num_workers", None),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "precision": trainer.precision,
            **({"accelerator": "cpu"} if _has_chosen_cpu(trainer) else {}),
            **module.hparams,
            **peft_settings(module),
        }
        # `global_step` counts each optimizer's steps, which the estimate does not.
        several = len(trainer.optimizers) > 1
        total = trainer.max_steps if several else trainer.estimated_stepping_batches
        run = self._begin("", trainer.global_rank, total, config, first_step=trainer.global_step)
        if (keeper := trainer.checkpoint_callback) and (monitor := getattr(keeper, "monitor", None)):
            run.prefer_score(monitor, getattr(keeper, "mode", None))
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if directory := getattr(logger, "log_dir", None):
                run.claim(directory)
        if self.guard:
            self.guard.attach(None, "Lightning's loop")
        self._time_fetches(trainer.fit_loop.epoch_loop)

    def _time_fetches(self, loop: Any) -> None:
        """No public hook surrounds the fetch, and other work lies between two batches. Without these, no wait is known."""
        kind = type(loop)
        if hasattr(kind, "_on_before_fetch") and hasattr(kind, "_on_after_fetch"):
            loop._on_before_fetch = partial(self._before_fetch, loop)
            loop._on_after_fetch = partial(self._after_fetch, loop)

    def _before_fetch(self, loop: Any) -> None:
        type(loop)._on_before_fetch(loop)
        self._fetch_began = perf_counter()

    def _after_fetch(self, loop: Any) -> None:
        if self.run:
            self.run.add_wait(perf_counter() - self._fetch_began)
        type(loop)._on_after_fetch(loop)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._set_phase("")

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        stepped, self._step = trainer.global_step != self._step, trainer.global_step
        self._report_batch(trainer, outputs, batch, index, stepped)
        if self.guard and stepped:
            path = os.path.join(trainer.default_root_dir, CHECKPOINT_NAME)
            self.guard.step(trainer.global_step, default_save=partial(trainer.save_checkpoint, path))

    @never_raise
    def _report_batch(self, trainer: Any, outputs: Any, batch: Any, index: int, stepped: bool) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._losses.append(loss.detach())
        values = {}
        if stepped:
            losses, self._losses = self._losses, []
            if losses:  # Each has been divided by the accumulation.
                values["loss"] = sum(losses) * (trainer.accumulate_grad_batches / len(losses))
            values["lr"] = trainer.optimizers[0].param_groups[0].get("lr")
            values["epoch"] = trainer.current_epoch + (index + 1) / trainer.num_training_batches
            values |= self._fresh_metrics(trainer)
        if self.run:
            self.run.log(values, trainer.global_step, samples=_samples(batch), tokens=tokens_in(batch))

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._set_phase("eval")

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self.run:
            self.run.mark()

    @never_raise
    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self.run and not trainer.sanity_checking:
            self.run.log(self._fresh_metrics(trainer), trainer.global_step)
        self._set_phase("")

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        if trainer.training:
            self._set_phase("checkpoint")

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._end(End("finished"))

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._end(end_of(exception))

    def _fresh_metrics(self, trainer: Any) -> dict[str, Any]:
        """Lightning repeats a metric's last value from the same memory, which no new value gets while we hold it."""
        metrics, sent = dict(trainer.callback_metrics), self._sent
        self._sent = metrics
        return {
            name: value
            for name, value in metrics.items()
            if name not in sent or _address(value) != _address(sent[name])
        }


def _address(value: Any) -> int:
    return int(value.data_ptr()) if hasattr(value, "data_ptr") else id(value)


def _samples(batch: Any) -> int | None:
    try:
        return int(_batch_size(batch))
    except Exception:  # Lightning raises its own error for a batch that holds no tensor.
        return None


def _has_chosen_cpu(trainer: Any) -> bool:
    """Left to itself, Lightning takes a GPU if it has one. It has asked CUDA already."""
    accelerators = importlib.import_module(f"{_NAMES[0]}.accelerators")
    return trainer.strategy.root_device.type == "cpu" and bool(accelerators.CUDAAccelerator.is_available())
