"""What the frameworks' callbacks share: a run that is either theirs or the user's."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

from trainmon.client import identity
from trainmon.client.api import begin_run, current_run
from trainmon.client.guard.guard import MemoryGuard
from trainmon.client.run import Run
from trainmon.model.push_protocol import End


def peft_settings(model: Any) -> dict[str, object]:
    """The PEFT model may be a part of this one, as it is of a LightningModule."""
    parts = model.modules() if hasattr(model, "modules") else ()
    found = next(filter(None, (getattr(each, "peft_config", None) for each in parts)), None)
    if not isinstance(found, Mapping):
        return {}
    return {
        "peft" if len(found) == 1 else f"peft.{name}": {
            key: _plain(value) for key, value in config.to_dict().items() if value is not None
        }
        for name, config in found.items()
    }


def _plain(value: object) -> object:
    """A set's order changes with each process, and two runs would then seem to differ."""
    return value.value if isinstance(value, Enum) else sorted(value) if isinstance(value, set) else value


class Reporter:
    def __init__(
        self,
        run: str | None = None,
        *,
        config: object = None,
        tags: Iterable[str] | None = None,
        description: str | None = None,
        guard: MemoryGuard | bool = False,
    ) -> None:
        """With no `run`, one that `trainmon.init` has begun is used and left open."""
        self.guard = MemoryGuard() if guard is True else guard or None
        self.run: Run | None = None
        self._name = run
        self._about: dict[str, Any] = {"config": config, "tags": tags, "description": description}
        self._ours = False

    def _begin(
        self,
        fallback_name: str,
        rank: int,
        total_steps: float,
        config: object,
        origin: str = "",
        first_step: int = 0,
    ) -> Run:
        """`origin` is the path that `fallback_name` was taken from, if any."""
        run = current_run()
        if run and run.from_callback and (run is not self.run or run.has_ended):
            # Its trainer left by an exception that was caught, and this is the next job.
            run.end(End("ended"))
            run = None
        if run is None or self._name not in (None, run.name):
            name = identity.name_of_run(self._name, fallback_name, resumed=first_step > 0)
            is_fallback = name == fallback_name and not self._name
            run, self._ours = (
                begin_run(name, rank, origin=origin if is_fallback else "", resumed=first_step > 0),
                True,
            )
            run.from_callback = True
        self.run = run
        run.update(total_steps=total_steps, config=config)
        run.update(**self._about)
        if first_step and run.from_callback:
            run.log(step=first_step)  # A job that resumes at its total takes no further step.
        return run

    def _end(self, end: End) -> None:
        if self.run and self._ours:
            self.run.end(end)
            self.run, self._ours = None, False
        else:
            self._set_phase("")

    def _set_phase(self, phase: str) -> None:
        if self.run:
            self.run.set_phase(phase)


def tokens_in(batch: Any) -> Any:
    """Count the tokens without the padding. The count may be a tensor, which `log` reads later."""
    if not isinstance(batch, Mapping) or (ids := batch.get("input_ids")) is None:
        return None
    mask = batch.get("attention_mask")
    return mask.count_nonzero() if mask is not None and mask.shape == ids.shape else ids.numel()
