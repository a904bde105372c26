"""Counting and splitting a batch inside the Hugging Face Trainer's `training_step`."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trainmon.client.guard.guard import MemoryGuard
from trainmon.client.guard.pieces import CAUSAL_HEADS, shifts_labels
from trainmon.client.reporter import tokens_in
from trainmon.client.warn import never_raise

MEAN_LOSS_HEADS = (
    *("ForMaskedLM", "ForTokenClassification", "ForSequenceClassification"),
    *("ForImageClassification", "ForAudioClassification"),
)


class Step(NamedTuple):
    loss: Any = None
    samples: Any = None
    tokens: Any = None


class Steps:
    """The totals of one optimizer step's micro-batches."""

    NOTHING = Step()

    def __init__(self, trainer: Any) -> None:
        args = trainer.args
        self._usual_rows = args.train_batch_size
        self._filtered = args.logging_nan_inf_filter and args.device.type != "xla"
        # Tensor and context parallelism give several ranks the same batch.
        everyone = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        whole = (
            trainer.get_total_train_batch_size(args)
            if hasattr(trainer, "get_total_train_batch_size")
            else everyone
        )
        self._share = min(1.0, whole / everyone) if args.world_size > 1 else 1.0
        self._step = self.NOTHING

    @never_raise
    def count(self, inputs: Any) -> None:
        inputs = inputs if isinstance(inputs, Mapping) else {}
        ids, mask, positions = (inputs.get(key) for key in ("input_ids", "attention_mask", "position_ids"))
        first = (
            ids
            if ids is not None
            else next((each for each in inputs.values() if getattr(each, "ndim", 0)), None)
        )
        # Preference data has two rows a sample, and a packed batch one row for all.
        packed = first is not None and len(first) == 1 and mask is None and positions is not None
        rows = self._usual_rows if first is None or packed else min(len(first), self._usual_rows)
        step, tokens = self._step, tokens_in(inputs)
        tokens = step.tokens if tokens is None else _plus(step.tokens, tokens * self._share)
        self._step = Step(step.loss, _plus(step.samples, rows * self._share), tokens)

    def add_loss(self, loss: Any) -> None:
        # With its NaN filter on, the Trainer is about to wait for this very number. What is raised during
        # that wait, by CUDA or by a signal handler, is the job's own, so it is not caught.
        if self._filtered and hasattr(loss, "item") and getattr(loss, "ndim", 0) == 0:
            loss = loss.item()
        self._add_loss(loss)

    @never_raise
    def _add_loss(self, loss: Any) -> None:
        loss = loss if isinstance(loss, float) else loss.detach()
        self._step = self._step._replace(loss=_plus(self._step.loss, loss))

    def take(self) -> Step:
        step, self._step = self._step, self.NOTHING
        return step


def _plus(total: Any, more: Any) -> Any:
    return more if total is None else total + more


def why_no_cut(trainer: Any) -> str | None:
    """Name what prevents a cut. An unknown loss may pair rows, as DPO and contrastive losses do."""
    for method in ("compute_loss", "training_step"):
        if getattr(type(trainer), method).__module__ != "transformers.trainer":
            return f"{type(trainer).__name__}.{method}"
    if not hasattr(trainer, "compute_loss_func"):
        return "Transformers before 4.46"  # Its Trainer does not count a step's labels.
    if trainer.compute_loss_func is not None:
        return "compute_loss_func"
    if "lomo" in str(trainer.args.optim).lower():
        return "LOMO"  # LOMO updates the weights inside the backward pass.
    model = getattr(trainer.model, "_orig_mod", trainer.model)  # `torch.compile` and PEFT each wrap it.
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(getattr(model, "config", None), "output_router_logits", False):
        return "output_router_logits"
    return None if _splits_exactly(model) else f"the loss of {type(model).__name__}"


def _splits_exactly(model: Any) -> bool:
    """Whether the model's loss is known to be a plain mean over its labels, as `loss_counts` counts them."""
    forward, name = inspect.unwrap(type(model).forward), type(model).__name__
    if not forward.__module__.startswith("transformers."):
        return False
    names = {*forward.__code__.co_names, *forward.__code__.co_varnames}
    if names & {"aux_loss", "z_loss"} and not hasattr(model.config, "output_router_logits"):
        return False
    if shifts_labels(model):  # BART's decoder and its like are named as causal models, but shift nothing.
        return name.endswith(CAUSAL_HEADS) and bool(
            names & {"loss_function", "shift_labels", "shifted_logits"}
        )
    if name.endswith("ForConditionalGeneration"):
        return bool(
            model.config.is_encoder_decoder and "CrossEntropyLoss" in names and "encoder_z_loss" not in names
        )
    return name.endswith(MEAN_LOSS_HEADS)


def split_step(
    trainer: Any, guard: MemoryGuard, training_step: Callable[..., Any], model: Any, inputs: Any,
    *more: Any, **keywords: Any,
) -> Any:  # fmt: skip
    """Run `training_step` on each piece of the batch, and return the summed loss.

    A model divides its loss either by `num_items_in_batch` or by its own count, and does not say which.
    Scaling both that number and the loss by a piece's share is right for either.
    """
    total = None
    for piece, share in guard.split(inputs):
        if math.isclose(share, 1):
            total = training_step(model, piece, *more, **keywords)
            continue
        num_items_in_batch = more[0] if more else keywords.get("num_items_in_batch")
        compute_loss, patched = trainer.compute_loss, "compute_loss" in vars(trainer)
        trainer.compute_loss = _scaled(compute_loss, share)
        try:
            items = () if num_items_in_batch is None else (num_items_in_batch * share,)
            total = _plus(total, training_step(model, piece, *items))
        finally:
            trainer.compute_loss = compute_loss
            if not patched:
                del trainer.compute_loss
    return total


def _scaled(compute_loss: Callable[..., Any], share: float) -> Callable[..., Any]:
    return lambda *arguments, **keywords: compute_loss(*arguments, **keywords) * share
