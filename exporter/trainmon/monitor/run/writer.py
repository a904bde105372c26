"""The step, speeds, totals and best evaluations of one writer, which is a rank that pushes or a log."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainmon.detect.same_points import LossSample
from trainmon.model.point import Point, Series
from trainmon.model.run import Mode, Plan
from trainmon.model.score import may_be_score
from trainmon.model.tags import PLAIN_ROLES, TIMING_TAGS
from trainmon.monitor.run.curve_stats import Best, MonotonicCounter, Outline, WindowedRate, WindowMinMax
from trainmon.monitor.run.scalars import Scalars
from trainmon.monitor.run.step_timing import LoggedWait

SPEED_WINDOW = 30.0
ETA_WINDOW = 1800.0  # This is long enough to include evaluations and checkpoints.
UNITS = ("samples", "tokens")
AS_LOGGED = (*PLAIN_ROLES, "reward", "mfu")
BEST_MODES: dict[str, Mode] = {"eval_loss": "min", "eval_accuracy": "max"}
MAX_BESTS = 200
LAST_EPOCH_SLACK = 0.1  # The batches that do not fill a step are dropped.
OUTLINED = ("loss", "score")
RUNTIME = "train/train_runtime"  # Hugging Face logs this when training is over.


@dataclass(eq=False)
class WriterMetrics:
    """The history stores its fields. Speeds are measured anew after a restart."""

    scalars: Scalars
    step: int | None = None
    first_step: int | None = None  # This is the first step of all attempts.
    opening_steps: list[int] = field(default_factory=list)  # These are this writer's own first two.
    stride: int = 1  # This many steps lay between the last two logged.
    is_relaunched: bool = False  # Its next step is the first of another launch.
    began_again: bool = False  # Its latest launch trained from scratch, and did not resume.
    has_fractional_epochs: bool = False
    counters: dict[str, MonotonicCounter] = field(
        default_factory=lambda: {unit: MonotonicCounter() for unit in UNITS}
    )
    # The client counts these units itself, from 0 in each attempt.
    counted: set[str] = field(default_factory=set)
    bests: dict[str, Best] = field(default_factory=dict)  # Keyed by tag.
    outlines: dict[str, Outline] = field(default_factory=dict)  # Keyed by role.
    sample: LossSample = field(default_factory=LossSample)
    last_losses: Series | None = None  # A first evaluation may come in a later batch than these two points.

    def __post_init__(self) -> None:
        self.options = self.scalars.options
        self.logged_wait = LoggedWait()
        self._loss_range = WindowMinMax()
        self._speeds = {unit: WindowedRate(SPEED_WINDOW) for unit in ("steps", *UNITS)}
        self._long_speed = WindowedRate(ETA_WINDOW)

    def advance(self, times: Sequence[float], steps: Sequence[int]) -> None:
        if self.is_relaunched and self.first_step is not None:
            self.began_again = steps[0] <= self.first_step
        if self.first_step is None or (self.is_relaunched and steps[0] <= self.first_step):
            if self.is_relaunched:  # It trains from scratch, so no earlier checkpoint belongs to it.
                self.bests, self.outlines = {}, {}
                self.sample.clear()
            self.first_step = steps[0]
        self.is_relaunched = False
        if len(self.opening_steps) < 2:
            self.opening_steps = [*dict.fromkeys([*self.opening_steps, *steps[:100]])][:2]
        before = steps[-2] if len(steps) > 1 else self.step
        self.step = steps[-1]
        if before is not None and self.step > before:
            self.stride = self.step - before
        self._speeds["steps"].add(times, steps)
        self._long_speed.add(times, steps)

    def move_to(self, time: float, step: int) -> None:
        """The job has reached a step at which it may have logged nothing."""
        if step != self.step:
            self.step = step
            self._speeds["steps"].add([time], [step])
            self._long_speed.add([time], [step])

    def count(self, unit: str, times: Sequence[float], counts: Sequence[float]) -> None:
        self.counters[unit].add(counts)
        self._speeds[unit].add(times, counts)

    def count_from_zero(self, unit: str, times: Sequence[float], counts: Sequence[float]) -> None:
        """Take the client's own count, which beats a logged one."""
        if unit not in self.counted:
            self.counted.add(unit)
            self.counters[unit].count = 0.0
        self.count(unit, times, counts)

    def follow_roles(self, batch: Mapping[str, Series]) -> None:
        """Take up the batch's counts, losses, evaluations and epochs."""
        for unit in UNITS:
            series = batch.get(self.scalars.tag_of(f"{unit}_total") or "")
            if series and unit not in self.counted:
                self.count(unit, series.times, series.values)
        if losses := batch.get(self.scalars.tag_of("loss") or ""):
            self._loss_range.add(losses)
            self.sample.add(losses)
        for role in OUTLINED:
            if series := batch.get(self.scalars.tag_of(role) or ""):
                if role not in self.outlines or self.outlines[role].tag != series.tag:
                    if role == "score" and series.tag in self.bests:
                        continue  # It was chosen late, and its end would pass for the whole curve.
                    self.outlines[role] = Outline(series.tag)
                self.outlines[role].add(series)
        self._follow_evaluations(batch, losses)
        self.logged_wait.add(
            {role: batch[tag] for role in TIMING_TAGS if (tag := self.scalars.tag_of(role) or "") in batch}
        )
        if epochs := batch.get(self.scalars.tag_of("epoch") or ""):
            self.has_fractional_epochs |= any(epoch % 1 > 0 for epoch in epochs.values)

    def _follow_evaluations(self, batch: Mapping[str, Series], losses: Series | None) -> None:
        scalars = self.scalars
        named = {scalars.tag_of(role) for role in ("score", *BEST_MODES)}
        runtime = scalars.by_tag.get(RUNTIME)
        until = runtime.last.time if runtime and runtime.last.step >= (self.step or 0) else math.inf
        for tag, series in batch.items():
            if tag in named or (may_be_score(tag) and (tag in self.bests or len(self.bests) < MAX_BESTS)):
                # A training metric, such as a reward, has no batches.
                if tag not in self.bests:
                    self.bests[tag] = Best()
                    self.bests[tag].note_training(self.last_losses)
                self.bests[tag].add(series, losses if may_be_score(tag) else series, until)
        if losses:
            last = losses.tail(-2)
            self.last_losses = Series(last.tag, [*last.steps], [*last.times], [*last.values])
            for best in self.bests.values():
                best.note_training(losses)

    def best(self, role: str) -> Point | None:
        score = self.scalars.score
        tag, mode = (
            score if role == "score" and score else (self.scalars.tag_of(role), BEST_MODES.get(role, "min"))
        )
        return self.bests[tag].point(mode) if tag in self.bests else None

    def latest_score(self) -> Point | None:
        tag = self.scalars.tag_of("score")
        last, runtime = self.scalars.last("score"), self.scalars.by_tag.get(RUNTIME)
        if last and runtime and last.time > runtime.last.time:
            return last  # The trained model was evaluated once more, and its other figures are of that too.
        return (
            (self.bests[tag].latest or last)
            if tag in self.bests and last and math.isfinite(last.value)
            else last
        )

    def continue_from(self, earlier: "WriterMetrics", *, counters: bool = True) -> None:
        """Take over from the attempt before. Call it before this one's first point."""
        self.is_relaunched, self.first_step, self.outlines = True, earlier.first_step, earlier.outlines
        for tag, best in earlier.bests.items():
            self.bests.setdefault(tag, Best(first_step=best.first_step)).keep(best.extremes)
        if counters:
            self.counters, self.sample = earlier.counters, earlier.sample

    def restart(self, *, relaunched: bool) -> None:
        self.is_relaunched |= relaunched
        for speed in (*self._speeds.values(), self._long_speed):
            speed.restart()

    def is_from_scratch(self, step: int) -> bool:
        """Whether a log that goes back to this step begins another training, and resumes from no checkpoint."""
        return step <= max(2 * (self.first_step or 0), self.stride, 1)

    def begin_training(self) -> None:
        self.first_step, self.bests, self.outlines = None, {}, {}
        self.restart(relaunched=False)

    def total_steps(self, plan: Plan) -> int | None:
        if plan.total_steps:
            return plan.total_steps
        epoch = self.scalars.last("epoch")
        if not (plan.total_epochs and epoch and epoch.step > 0 and 1e-9 < epoch.value < math.inf):
            return None
        # Older Hugging Face releases round the epoch to two places, which makes an early estimate wild.
        if epoch.value < 0.1 - 1e-6 and math.isclose(epoch.value, round(epoch.value, 2), rel_tol=1e-6):
            return None
        if RUNTIME in self.scalars.by_tag and epoch.value > plan.total_epochs - LAST_EPOCH_SLACK:
            return self.step  # It has trained to its end, so nothing need be estimated.
        return round(epoch.step / epoch.value * plan.total_epochs)

    @property
    def evaluations(self) -> int:
        tag = self.scalars.tag_of("score")
        return self.scalars.by_tag[tag].count if tag else 0

    def time_left(self, plan: Plan) -> float | None:
        total, speed = self.total_steps(plan), self._long_speed.per_second
        return (
            (total - self.step) / speed
            if total and speed and self.step is not None and self.step <= total
            else None
        )

    def values(self, plan: Plan, *, moving: bool) -> dict[str, float]:
        """Return the canonical metrics that are known. Speeds are known only while the run is `moving`."""
        found = {role: self._logged(role) for role in AS_LOGGED}
        total = self.total_steps(plan)
        found.update(step=self.step, planned_steps=total, epoch_progress=self._epoch_progress())
        found.update({f"{unit}_total": counter.total for unit, counter in self.counters.items()})
        if total and self.step is not None:
            found["progress_ratio"] = min(1.0, max(0.0, self.step / total))
        if (best := self.best("eval_loss")) and found["eval_loss"] is not None:
            found.update(best_eval_loss=best.value, best_eval_step=best.step)
        if (best := self.best("eval_accuracy")) and found["eval_accuracy"] is not None:
            found["best_eval_accuracy"] = best.value
        if score := self.latest_score():
            found["score"] = score.value
        if best := self.best("score"):
            found.update(best_score=best.value, best_score_step=best.step)
        if moving and found["loss"] is not None:
            found.update(self._loss_range.values())
        if moving:
            for unit, speed in self._speeds.items():
                found[f"{unit}_per_second"] = speed.per_second or self._logged(f"{unit}_per_second")
            found["eta_seconds"] = self.time_left(plan)
        return {name: value for name, value in found.items() if value is not None}

    def _logged(self, role: str) -> float | None:
        point = self.scalars.last(role)
        return None if point is None else point.value

    def _epoch_progress(self) -> float | None:
        if (logged := self._logged("epoch_progress")) is not None:
            return logged
        epoch = self._logged("epoch")
        if epoch is None or not self.has_fractional_epochs:
            return None
        return epoch % 1 or float(epoch > 0)  # A whole number is the end of an epoch.
