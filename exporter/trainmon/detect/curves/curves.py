"""All the curve detectors of one run."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from operator import itemgetter

from trainmon.detect.curves.block_means import BlockMeans
from trainmon.detect.curves.context import Context
from trainmon.detect.curves.divergence import Divergence
from trainmon.detect.curves.gradients import Gradients
from trainmon.detect.curves.invalid import Collapse, NonFinite
from trainmon.detect.curves.overfitting import Overfitting
from trainmon.detect.curves.plateau import Plateau
from trainmon.detect.curves.spikes import Spikes
from trainmon.model.finding import Change, Cleared, Kind
from trainmon.model.media import Spread
from trainmon.model.point import Series
from trainmon.model.tags import is_adversarial

# In the order in which the points of one moment are taken: a loss is judged knowing the others.
FOLLOWED = ("learning_rate", "grad_norm", "loss", "eval_loss")
SHAPE_KINDS: tuple[Kind, ...] = ("spike", "divergence", "plateau")
ALL_KINDS: tuple[Kind, ...] = (
    *SHAPE_KINDS,
    *("non_finite", "collapse", "overfitting", "gradient_explosion", "gradient_vanishing"),
)


class Curves:
    def __init__(self) -> None:
        self._overfitting = Overfitting()  # its best step outlives a resume
        self._adversarial = False
        self.restart()

    def restart(self) -> None:
        """A new attempt may have another level, noise and rate."""
        self._context = Context(meant_to_fall=not self._adversarial)
        self._non_finite = NonFinite(self._context)
        self._collapse = Collapse(self._context)
        self._gradients = Gradients(self._context)
        self._overfitting.forget_episode()
        self._step: int | None = None
        self._forget_shape()

    def _forget_shape(self) -> None:
        self._outline = BlockMeans()
        self._spikes = Spikes(self._context)
        self._divergence = Divergence(self._context, self._outline)
        self._plateau = Plateau(self._context, self._outline)

    def note_tags(self, tags: Iterable[str]) -> None:
        if not self._adversarial and any(map(is_adversarial, tags)):
            self._adversarial, self._context.meant_to_fall = True, False

    def add(self, by_role: Mapping[str, Series]) -> Iterator[tuple[Change, float]]:
        """Each change comes with the time of the point that showed it."""
        columns = (
            zip(series.times, repeat(role), series.steps, series.values, strict=False)
            for role in FOLLOWED
            if (series := by_role.get(role))
        )
        # By time and then by step, since a trainer_state.json gives all its points one time.
        for time, role, step, value in heapq.merge(*columns, key=itemgetter(0, 2)):
            for change in self._add(role, step, time, value):
                yield change, time
        if (losses := by_role.get("loss")) and self._fit_is_judged:
            yield from zip(self._overfitting.catch_up(self._outline), repeat(losses.times[-1]), strict=False)

    @property
    def _fit_is_judged(self) -> bool:
        return self._context.meant_to_fall and not self._divergence.open

    def add_other_loss(self, losses: Series, rank: int | None) -> Iterator[tuple[Change, float]]:
        """Ranks' losses differ only by their batches, but any of them can be the first to go NaN."""
        if math.isfinite(sum(losses.values)):
            return
        for step, time, loss in zip(losses.steps, losses.times, losses.values, strict=True):
            if not math.isfinite(loss):
                yield from zip(self._non_finite.add(step, loss, rank), repeat(time), strict=False)

    def add_histogram(self, tag: str, step: int, spread: Spread) -> Iterator[Change]:
        return self._gradients.add_histogram(tag, step, spread)

    def _add(self, role: str, step: int, time: float, value: float) -> Iterator[Change]:
        if role == "loss":
            self._overfitting.evaluations.note_training(step, time)
            yield from self._add_loss(step, value)
        elif role == "grad_norm":
            self._context.note_grad_norm(value)
            yield from self._gradients.add_norm(step, abs(value))
        elif role == "eval_loss":
            yield from self._non_finite.add_evaluation(step, value)
            if 0 < value < math.inf and self._fit_is_judged:
                yield from self._overfitting.add(step, time, value, self._outline)
        elif (
            math.isfinite(value)
            and self._context.note_learning_rate(step, value)
            and not self._divergence.open
        ):
            self._forget_shape()  # the loss is meant to jump now
            yield from map(Cleared, SHAPE_KINDS)

    def _add_loss(self, step: int, loss: float) -> Iterator[Change]:
        if self._step is not None and step < self._step:
            halves = (
                [] if self._divergence.open else self._outline.windows(max(1, len(self._outline.blocks) // 2))
            )
            self.restart()
            self._context.reached = math.exp(halves[-1].mean) if halves else 0.0
            yield from map(Cleared, ALL_KINDS)
        stride, self._step = step - (step if self._step is None else self._step), step
        yield from self._non_finite.add(step, loss)
        if not math.isfinite(loss):
            return
        yield from self._collapse.add(step, loss)
        self._context.note_loss(loss)
        if loss > 0 and self._context.meant_to_fall:
            log_loss = math.log(loss)
            yield from self._spikes.add(step, log_loss, stride)
            block_done = self._outline.add(step, log_loss)
            yield from self._divergence.add(step, self._spikes.burst, block_done)
            if block_done and not self._divergence.open:
                yield from self._plateau.check(step)
