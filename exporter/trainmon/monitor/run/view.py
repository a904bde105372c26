"""A run in one line of a list."""

from dataclasses import dataclass

from trainmon.model.run import State
from trainmon.monitor.run.run import Run


@dataclass(frozen=True)
class Brief:
    name: str
    state: State
    step: int | None
    total_steps: int | None
    loss: float | None
    updated: float | None
    tags: list[str]


def brief_of(run: Run) -> Brief:
    loss = next((point.value for track in run.tracks if (point := track.scalars.last("loss"))), None)
    updated = run.life.last_progress or run.life.ended
    return Brief(run.name, run.life.state, run.step, run.total_steps, loss, updated, run.about.tags)
