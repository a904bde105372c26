"""One writer's progress: a pushing rank's, or that of a run's files."""

import math
from collections.abc import Mapping, Sequence

from trainmon.model.point import Series
from trainmon.model.run import Plan
from trainmon.monitor.options import Options
from trainmon.monitor.run.extremes import Best, WindowMinMax
from trainmon.monitor.run.rates import MonotonicCounter, WindowedRate
from trainmon.monitor.run.scalars import Scalars

SPEED_WINDOW = 30.0
ETA_WINDOW = 1800.0  # long enough to take in evaluations and checkpoints
UNITS = ("samples", "tokens")
AS_LOGGED = ("loss", "eval_loss", "accuracy", "eval_accuracy", "learning_rate", "grad_norm", "epoch")


def _no_bests() -> dict[str, Best]:
    return {"eval_loss": Best(lowest=True), "eval_accuracy": Best(lowest=False)}


class WriterMetrics:
    def __init__(self, options: Options) -> None:
        self.scalars = Scalars(options.tags, options.max_tags)
        self.step: int | None = None
        self.first_step: int | None = None  # of all attempts
        self._restarted = False
        self.stride = 1  # steps between the last two logged
        self.tallies = {unit: MonotonicCounter() for unit in UNITS}
        self.bests = _no_bests()
        self._loss_range = WindowMinMax()
        self._speeds = {unit: WindowedRate(SPEED_WINDOW) for unit in ("steps", *UNITS)}
        self._long_speed = WindowedRate(ETA_WINDOW)
        self._fractional_epochs = False

    def advance(self, times: Sequence[float], steps: Sequence[int]) -> None:
        if self.first_step is None or (self._restarted and steps[0] <= self.first_step):
            if self._restarted:  # a training from scratch, to which no earlier checkpoint belongs
                self.bests = _no_bests()
            self.first_step = steps[0]
        self._restarted = False
        before = steps[-2] if len(steps) > 1 else self.step
        self.step = steps[-1]
        if before is not None and self.step > before:
            self.stride = self.step - before
        self._speeds["steps"].add(times, steps)
        self._long_speed.add(times, steps)

    def count(self, unit: str, times: Sequence[float], counts: Sequence[float]) -> None:
        self.tallies[unit].add(counts)
        self._speeds[unit].add(times, counts)

    def follow_roles(self, batch: Mapping[str, Series], *, counted: Sequence[str] = ()) -> None:
        """Take up the batch's epochs and logged counts, but for the units `counted` some better way."""
        for unit in UNITS:
            series = batch.get(self.scalars.tag_of(f"{unit}_total") or "")
            if series and unit not in counted:
                self.count(unit, series.times, series.values)
        if losses := batch.get(self.scalars.tag_of("loss") or ""):
            self._loss_range.add(losses)
        for role, best in self.bests.items():
            if series := batch.get(self.scalars.tag_of(role) or ""):
                best.add(series)
        if epochs := batch.get(self.scalars.tag_of("epoch") or ""):
            self._fractional_epochs |= any(epoch % 1 > 0 for epoch in epochs.values)

    def continue_from(self, earlier: "WriterMetrics") -> None:
        """An attempt of the same rank that came before."""
        self.bests, self.first_step, self._restarted = earlier.bests, earlier.first_step, True
        for unit in UNITS:
            self.tallies[unit].total = earlier.tallies[unit].total

    def restart(self, *, relaunched: bool) -> None:
        self._restarted |= relaunched
        for pace in (*self._speeds.values(), self._long_speed):
            pace.restart()

    def total_steps(self, plan: Plan) -> int | None:
        if plan.total_steps:
            return plan.total_steps
        epoch = self.scalars.last("epoch")
        if not (plan.total_epochs and epoch and epoch.step > 0 and 1e-9 < epoch.value < math.inf):
            return None
        # Older Hugging Face releases round the epoch to two places, which makes an early estimate wild.
        if epoch.value < 0.1 - 1e-6 and math.isclose(epoch.value, round(epoch.value, 2), rel_tol=1e-6):
            return None
        return round(epoch.step / epoch.value * plan.total_epochs)

    @property
    def evaluations(self) -> int:
        tag = self.scalars.tag_of("eval_loss")
        return self.scalars.by_tag[tag].count if tag else 0

    def time_left(self, plan: Plan) -> float | None:
        total, speed = self.total_steps(plan), self._long_speed.per_second
        return (
            (total - self.step) / speed
            if total and speed and self.step is not None and self.step <= total
            else None
        )

    def values(self, plan: Plan, *, moving: bool) -> dict[str, float]:
        """The canonical metrics that are known. Speeds are known only while the run is `moving`."""
        found = {role: self._logged(role) for role in AS_LOGGED}
        total = self.total_steps(plan)
        found.update(step=self.step, planned_steps=total, epoch_progress=self._epoch_progress())
        found.update({f"{unit}_total": tally.total for unit, tally in self.tallies.items()})
        if total and self.step is not None:
            found["progress_ratio"] = min(1.0, max(0.0, self.step / total))
        if (best := self.bests["eval_loss"].point) and found["eval_loss"] is not None:
            found.update(best_eval_loss=best.value, best_eval_step=best.step)
        if (best := self.bests["eval_accuracy"].point) and found["eval_accuracy"] is not None:
            found["best_eval_accuracy"] = best.value
        if moving and found["loss"] is not None:
            found.update(self._loss_range.values())
        if moving:
            for unit, pace in self._speeds.items():
                found[f"{unit}_per_second"] = pace.per_second or self._logged(f"{unit}_per_second")
            found["eta_seconds"] = self.time_left(plan)
        return {name: value for name, value in found.items() if value is not None}

    def _logged(self, role: str) -> float | None:
        point = self.scalars.last(role)
        return None if point is None else point.value

    def _epoch_progress(self) -> float | None:
        if (logged := self._logged("epoch_progress")) is not None:
            return logged
        epoch = self._logged("epoch")
        if epoch is None or not self._fractional_epochs:
            return None
        return epoch % 1 or float(epoch > 0)  # a whole number is the end of an epoch
