"""Rows as the history of one training: their steps, its total and its end."""

from pathlib import Path
from typing import NamedTuple

from trainmon.model.logs import EndProof
from trainmon.model.run import StepUnit
from trainmon.model.tags import is_evaluation
from trainmon.sources.logs.plans import whole
from trainmon.sources.logs.settings import SettingsFile, arguments_of
from trainmon.sources.logs.tables.columns import EPOCHS, SIDES, Row, counter_of, find, loss_role

COOLED_SCHEDULES = ("cosine", "tanh", "poly")  # timm trains on after these, for `cooldown_epochs`.


class Entry(NamedTuple):
    step: int
    values: dict[str, float]
    seconds: float | None = None  # The row was written this long after the one before.
    total: int | None = None  # These two are given where one file holds launches that differ in them.
    end: EndProof | None = None

    @property
    def is_training(self) -> bool:
        return "loss" in map(loss_role, self.values)


class History:
    """Gives steps to the rows of any table. A framework whose rows mean more has a subclass."""

    epochs_a_row = 1  # This many epochs may pass between two rows.

    def __init__(self, columns: list[str], path: Path) -> None:
        self._counter, self._epoch = counter_of(columns) or "", find(columns, EPOCHS) or ""
        self._side = find(columns, SIDES) or ""
        self.unit: StepUnit = "epoch" if self._counter == self._epoch else "step"
        self.settings = (
            arguments_of(path) if self.unit == "epoch" else SettingsFile(path.with_name("hparams.yaml"))
        )
        self.first: int | None = None  # These two are steps of training rows.
        self.last: int | None = None
        self._last_epoch: int | None = None
        # If the step begins again in each epoch, the earlier epochs had this many steps.
        self._earlier_steps = 0
        self._summed_up = False

    def add(self, row: Row) -> list[Entry] | None:
        """Return None for a row with no step."""
        if (step := count(row.get(self._counter))) is None:
            # An evaluation may name only its epoch. It follows the training that it judges.
            values = self._values(row)
            is_judged = self.last is not None and "eval_loss" in map(loss_role, values)
            return [Entry(self.last or 0, values)] if is_judged else None
        entry, epoch = Entry(step, self._values(row)), count(row.get(self._epoch))
        if entry.is_training:
            new_epoch = epoch is not None and self._last_epoch is not None and epoch > self._last_epoch
            if new_epoch and self.unit == "step" and self.last and self._earlier_steps + step <= self.last:
                self._earlier_steps = self.last + (step == 0)
            self.first = step if self.first is None else self.first
            self.last, self._last_epoch, self._summed_up = self._earlier_steps + step, epoch, False
        self._summed_up |= "train_runtime" in row
        return [entry._replace(step=self._earlier_steps + step)]

    def _values(self, row: Row) -> dict[str, float]:
        values = {name: value for name, value in row.items() if isinstance(value, float)}
        if self.unit == "step":
            values.pop(self._counter, None)
        if "train_runtime" in values:  # Hugging Face's last row has the mean over the whole run.
            values.pop("train_loss", None)
        if isinstance(side := row.get(self._side), str) and is_evaluation(side):
            return {f"{side}/{name}": value for name, value in values.items() if name != self._epoch}
        return values

    @property
    def total(self) -> int | None:
        settings = self.settings.values
        epochs = whole(settings.get("epochs")) if self.unit == "epoch" else None
        if epochs and settings.get("sched") in COOLED_SCHEDULES:
            epochs += whole(settings.get("cooldown_epochs")) or 0
            epochs += (whole(settings.get("warmup_epochs")) or 0) if settings.get("warmup_prefix") else 0
        return epochs

    @property
    def finished(self) -> bool:
        # timm counts from 0, which the table of a resumed run does not show.
        from_zero = self.first == 0 or "cooldown_epochs" in self.settings.values
        total = self.total
        return self._summed_up or (
            total is not None and self.last is not None and self.last + from_zero >= total
        )

    @property
    def end(self) -> EndProof | None:
        return "said" if self.finished else None


def count(value: object) -> int | None:
    return int(value) if isinstance(value, float) and 0 <= value < 2**53 else None
