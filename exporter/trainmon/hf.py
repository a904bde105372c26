"""`Trainer(..., callbacks=[TrainmonCallback()])`, for Hugging Face's Trainer and those built on it."""

import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer, TrainerCallback

from trainmon.client.batches import TimedBatches
from trainmon.client.guard.escalation import Action
from trainmon.client.hf_steps import Steps, split_step, why_no_cut
from trainmon.client.reporter import Reporter, peft_settings
from trainmon.client.warn import never_raise
from trainmon.model.push_protocol import End
from trainmon.model.tags import trainer_tag

__all__ = ["TrainmonCallback"]


class TrainmonCallback(Reporter, TrainerCallback):  # type: ignore[misc]
    """Reports every step, the phases, samples, tokens and the end. `guard=True` adds the memory guard."""

    _steps: Steps | None = None
    _pending: Action | None = None  # The guard does this once the Trainer has saved.
    _hidden_nan = False

    @never_raise
    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        named = args.run_name if args.run_name != args.output_dir else None
        config = {"model": getattr(getattr(model, "config", None), "name_or_path", ""), **args.to_dict()}
        config |= peft_settings(model)
        name = named or os.path.basename(os.path.abspath(args.output_dir))
        # An exporter may lengthen the name by this path, which the exporters of several nodes could not agree on.
        one_node = args.world_size <= int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        origin = os.path.abspath(args.output_dir) if one_node and not named else ""
        run = self._begin(name, args.process_index, state.max_steps, config, origin, state.global_step)
        for directory in (
            args.output_dir,
            getattr(args, "logging_dir", None),
            os.getenv("TENSORBOARD_LOGGING_DIR"),
        ):
            if directory:
                run.claim(directory)
        self._pending = None
        if trainer := _calling_trainer():
            self._steps = Steps(trainer)
            self._wrap_training_step(trainer, self._steps)
            self._time_batches(trainer)

    def _wrap_training_step(self, trainer: Any, steps: Steps) -> None:
        """Callbacks are shown neither the batch nor its loss."""
        inner: Callable[..., Any] = getattr(trainer.training_step, "trainmon_wraps", trainer.training_step)
        guard = self.guard
        if guard:
            guard.attach(trainer.model_wrapped, why_no_cut(trainer))

        def training_step(model: Any, inputs: Any, *more: Any, **keywords: Any) -> Any:
            steps.count(inputs)
            if guard:
                loss = split_step(trainer, guard, inner, model, inputs, *more, **keywords)
            else:
                loss = inner(model, inputs, *more, **keywords)
            steps.add_loss(loss)
            return loss

        training_step.trainmon_wraps = inner  # type: ignore[attr-defined]
        trainer.training_step = training_step

    def _time_batches(self, trainer: Any) -> None:
        """One call fetches all the batches of a step."""
        if (own := getattr(trainer, "get_batch_samples", None)) is None:
            return
        inner = getattr(own, "trainmon_wraps", own)

        def get_batch_samples(*arguments: Any, **keywords: Any) -> Any:
            self._set_phase("")
            # Only the iterator is timed, since the call may also wait for the other ranks' counts of tokens.
            if arguments and self.run:
                arguments = (iter(TimedBatches(arguments[0], self.run.add_wait)), *arguments[1:])
            return inner(*arguments, **keywords)

        get_batch_samples.trainmon_wraps = inner  # type: ignore[attr-defined]
        trainer.get_batch_samples = get_batch_samples

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._set_phase("")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report_step(state)
        # This may raise, since a rank that skipped the guard's collective would hang the others.
        self._pending = (self.guard and self.guard.decide(state.global_step)) or self._pending
        if self._pending:
            control.should_save = True
            control.should_evaluate &= args.save_strategy != "best"  # An evaluation would overrule the save.
        self._follow_flags(control)

    @never_raise
    def _report_step(self, state: Any) -> None:
        if self.run:
            step = self._steps.take() if self._steps else Steps.NOTHING
            values = {"train/epoch": state.epoch, "train/raw_loss": step.loss}
            self._hidden_nan = isinstance(step.loss, float) and not math.isfinite(step.loss)
            if self._hidden_nan:
                values["train/loss"] = step.loss
            self.run.log(values, state.global_step, samples=step.samples, tokens=step.tokens)

    @never_raise
    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any
    ) -> None:
        if self.run and logs and "train_runtime" not in logs:  # The summary holds means over the whole run.
            numbers = {key: value for key, value in logs.items() if not isinstance(value, str | list | dict)}
            if self._hidden_nan:
                numbers.pop("loss", None)  # The Trainer's filter has put an average in its place.
            self.run.log({trainer_tag(key): value for key, value in numbers.items()}, state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._follow_flags(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.run:
            self.run.set_phase("eval")
            self.run.mark()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._set_phase("checkpoint" if control.should_save or args.save_strategy == "best" else "")

    def on_predict(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._set_phase("")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        action, self._pending = self._pending, None
        if self.guard and action:
            self.guard.act(action, saved=self.guard.all_saved(True))
        self._set_phase("")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end(End("finished"))
        self._unwrap_training_step()

    @never_raise
    def _unwrap_training_step(self) -> None:
        """A copy of the trainer would otherwise train the original."""
        trainer, self._steps = _calling_trainer(), None
        for name in ("training_step", "get_batch_samples"):
            if inner := getattr(getattr(trainer, name, None), "trainmon_wraps", None):
                delattr(trainer, name)
                if getattr(trainer, name) != inner:  # Someone else has wrapped it too.
                    setattr(trainer, name, inner)

    def _follow_flags(self, control: Any) -> None:
        """No hook marks the start of an evaluation or a save."""
        self._set_phase("eval" if control.should_evaluate else "checkpoint" if control.should_save else "")


def _calling_trainer() -> Any:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((owner for owner in owners if isinstance(owner, Trainer)), None)
