"""All the curve detectors of one run."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from operator import attrgetter, itemgetter

from trainmon.detect.curves.block_means import BlockMeans
from trainmon.detect.curves.context import Context
from trainmon.detect.curves.divergence import Divergence
from trainmon.detect.curves.evaluations import Evaluations
from trainmon.detect.curves.gradients import Gradients
from trainmon.detect.curves.invalid import Collapse, NonFinite
from trainmon.detect.curves.overfitting import Overfitting
from trainmon.detect.curves.plateau import Plateau
from trainmon.detect.curves.spikes import Spikes
from trainmon.detect.detector import Detector
from trainmon.model.media import Spread
from trainmon.model.point import Series
from trainmon.model.tags import is_adversarial

# The points of one moment are taken in this order, so that a loss is judged with the others known.
FOLLOWED = ("learning_rate", "grad_norm", "loss", "eval_loss")
_finding = attrgetter("finding")


class Curves:
    def __init__(self) -> None:
        self._evaluations = Evaluations()  # The best evaluation outlives a resume.
        self._adversarial = False
        self.restart()

    def restart(self) -> None:
        """Replace the detectors, since a new attempt may have another level, noise and rate."""
        self._context = context = Context(meant_to_fall=not self._adversarial)
        self._non_finite = NonFinite(context)
        self._collapse = Collapse(context)
        self._gradients = Gradients(context)
        self._overfitting = Overfitting(context, self._evaluations)
        self._step: int | None = None
        self._restart_shape()

    def _restart_shape(self) -> None:
        self._curve = BlockMeans()
        self._spikes = Spikes(self._context)
        self._divergence = Divergence(self._context, self._curve)
        self._plateau = Plateau(self._context, self._curve)
        self.detectors: list[Detector] = [
            *(self._non_finite, self._collapse, self._spikes, self._divergence, self._plateau),
            *(self._overfitting, *self._gradients.faults),
        ]

    def end_replay(self) -> None:
        """Count points anew: a replay may lack what raised an episode, such as another rank's loss."""
        self._context.live_points = 0

    def note_tags(self, tags: Iterable[str]) -> None:
        if not self._adversarial and any(map(is_adversarial, tags)):
            self._adversarial, self._context.meant_to_fall = True, False

    def add(self, by_role: Mapping[str, Series]) -> Iterator[float]:
        """Feed the points, and yield the time of each one that changed a detector's finding."""
        columns = (
            zip(series.times, repeat(role), series.steps, series.values, strict=False)
            for role in FOLLOWED
            if (series := by_role.get(role))
        )
        before = [*map(_finding, self.detectors)]
        # The step breaks ties, since a trainer_state.json gives all its points one time.
        for time, role, step, value in heapq.merge(*columns, key=itemgetter(0, 2)):
            self._add(role, step, time, value)
            if (after := [*map(_finding, self.detectors)]) != before:
                before = after
                yield time
        if (losses := by_role.get("loss")) and self._fit_is_judged:
            self._overfitting.catch_up(self._curve)
            yield losses.times[-1]

    @property
    def _fit_is_judged(self) -> bool:
        return self._context.meant_to_fall and not self._divergence.finding

    def add_other_loss(self, losses: Series, rank: int | None) -> Iterator[float]:
        """Ranks' losses differ only by their batches, but any of them can be the first to go NaN."""
        if math.isfinite(sum(losses.values)):
            return
        for step, time, loss in zip(losses.steps, losses.times, losses.values, strict=True):
            if not math.isfinite(loss):
                self._non_finite.add(step, loss, rank)
                yield time

    def add_histogram(self, tag: str, step: int, spread: Spread) -> None:
        self._gradients.add_histogram(tag, step, spread)

    def _add(self, role: str, step: int, time: float, value: float) -> None:
        if role == "loss":
            self._evaluations.note_training(step, time)
            self._add_loss(step, value)
        elif role == "grad_norm":
            self._context.note_grad_norm(value)
            self._gradients.add_norm(step, abs(value))
        elif role == "eval_loss":
            self._non_finite.add_evaluation(step, value)
            if 0 < value < math.inf and self._fit_is_judged:
                self._overfitting.add(step, time, value, self._curve)
        elif (
            math.isfinite(value)
            and self._context.note_learning_rate(step, value)
            and not self._divergence.finding
        ):
            self._restart_shape()  # The schedule has restarted, so the loss is meant to jump.

    def _add_loss(self, step: int, loss: float) -> None:
        if self._step is not None and step < self._step:
            half = max(1, len(self._curve.blocks) // 2)
            halves = [] if self._divergence.finding else self._curve.windows(half)
            self.restart()
            self._context.reached = math.exp(halves[-1].mean) if halves else 0.0
        stride, self._step = step - (step if self._step is None else self._step), step
        self._non_finite.add(step, loss)
        if not math.isfinite(loss):
            return
        self._collapse.add(step, loss)
        self._context.note_loss(loss)
        if loss > 0 and self._context.meant_to_fall:
            log_loss = math.log(loss)
            self._spikes.add(step, log_loss, stride)
            block_done = self._curve.add(step, log_loss)
            self._divergence.add(step, self._spikes.burst, block_done)
            if block_done and not self._divergence.finding:
                self._plateau.check(step)
