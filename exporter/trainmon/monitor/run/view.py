"""A run in one line of a list."""

from dataclasses import dataclass

from trainmon.model.run import State
from trainmon.monitor.run.run import Run


@dataclass(frozen=True)
class RunListItem:
    name: str
    state: State
    step: int | None
    total_steps: int | None
    loss: float | None
    updated: float | None
    tags: list[str]


def list_item(run: Run) -> RunListItem:
    loss = next((point.value for writer in run.writers if (point := writer.scalars.last("loss"))), None)
    updated = run.lifecycle.last_progress or run.lifecycle.ended
    return RunListItem(
        run.name, run.lifecycle.state, run.step, run.total_steps, loss, updated, run.about.tags
    )
