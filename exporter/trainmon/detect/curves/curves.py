"""All the curve detectors of one run."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import attrgetter

from trainmon.detect.curves.block_means import BlockMeans
from trainmon.detect.curves.context import Context
from trainmon.detect.curves.divergence import Divergence, EarlyBlowUp, SignedDivergence
from trainmon.detect.curves.evaluations import Evaluations
from trainmon.detect.curves.gradients import Gradients
from trainmon.detect.curves.invalid import Collapse, NonFinite
from trainmon.detect.curves.oscillation import Oscillation
from trainmon.detect.curves.overfitting import Overfitting
from trainmon.detect.curves.plateau import Plateau
from trainmon.detect.curves.policy import Policy
from trainmon.detect.curves.spikes import Spikes
from trainmon.detect.curves.stretches import LARGEST, Merge, Skimmer
from trainmon.detect.detector import Detector
from trainmon.model.lazy import Array, numpy
from trainmon.model.point import Series, Spread
from trainmon.model.score import Score
from trainmon.model.tags import is_adversarial

# The points of one moment are taken in this order, so that a loss is judged with the others known.
POLICY_ROLES = ("equal_rewards", "reward_spread", "kl", "answer_length", "truncated", "reward")
FOLLOWED = ("learning_rate", "grad_norm", "loss", "eval_loss", *POLICY_ROLES)
PARTIAL = 0.3
_finding = attrgetter("finding")


class Curves:
    def __init__(self) -> None:
        self._followed: dict[Score, Evaluations] = {}  # The best evaluation outlives a resume.
        self._trained: deque[tuple[int, float]] = deque(maxlen=2)
        self._adversarial = self._is_policy = False
        self.restart()

    def restart(self) -> None:
        """Replace the detectors, since a new attempt may have another level, noise and rate."""
        self._context = context = Context(meant_to_fall=not self._adversarial, is_policy=self._is_policy)
        self._non_finite = NonFinite(context)
        self._collapse = Collapse(context)
        self._gradients = Gradients(context)
        self._overfitting = Overfitting(context, self._followed)
        self._policy, self._blow_up = Policy(context), EarlyBlowUp(context)
        self._signed_curve = BlockMeans()
        self._signed_divergence = SignedDivergence(context, self._signed_curve)
        self._step: int | None = None
        self._restart_shape()

    def _restart_shape(self) -> None:
        self._curve = BlockMeans()
        self._spikes = Spikes(self._context)
        self._divergence = Divergence(self._context, self._curve)
        self._plateau = Plateau(self._context, self._curve)
        self._oscillation = Oscillation(self._context)
        # The detectors of one kind share its episodes.
        self.by_kind: list[list[Detector]] = [
            [self._non_finite],
            [self._collapse],
            [self._spikes],
            [self._blow_up, self._divergence, self._signed_divergence, self._oscillation],
            [self._plateau],
            [self._overfitting],
        ]
        self.by_kind += ([each] for each in self._gradients.faults)
        self.by_kind += ([each] for each in self._policy.detectors if self._is_policy)
        self._detectors = [each for detectors in self.by_kind for each in detectors]

    def end_replay(self) -> None:
        """Count points again: a replay may lack what raised an episode, such as another rank's loss."""
        self._context.live_points = 0

    def note_tags(self, tags: Iterable[str]) -> None:
        if not self._adversarial and any(map(is_adversarial, tags)):
            self._adversarial, self._context.meant_to_fall = True, False

    def add(self, by_role: Mapping[str, Series], scores: Mapping[Score, Series | None]) -> Iterator[float]:
        """Feed the points, and yield the time of each one that changed a detector's finding.

        Overfitting is judged on `scores`, of which the first counts most.
        """
        if "reward" in by_role and not self._is_policy:
            self._is_policy = self._context.is_policy = self._adversarial = True
            self._context.meant_to_fall = False
            self._restart_shape()
        if scores.keys() != self._followed.keys():
            followed = {score: self._followed.get(score) or self._new_evaluations() for score in scores}
            self._followed.clear()
            self._followed.update(followed)
        fed: list[tuple[str | Score, Series | None]] = [(role, by_role.get(role)) for role in FOLLOWED]
        columns = [(role, series) for role, series in (*fed, *scores.items()) if series]
        before = [*map(_finding, self._detectors)]
        for role, step, time, value in Merge(columns, self._skimmer_of).single_points():
            self._add(role, step, time, value)
            if (after := [*map(_finding, self._detectors)]) != before:
                before = after
                yield time
        if (losses := by_role.get("loss")) and self._fit_is_judged:
            self._overfitting.catch_up(self._training)
            yield losses.times[-1]

    def _new_evaluations(self) -> Evaluations:
        evaluations = Evaluations()
        for step, time in self._trained:
            evaluations.batches.note_training(step, time)
        return evaluations

    @property
    def _fit_is_judged(self) -> bool:
        return not (self._adversarial or self._divergence.finding or self._blow_up.finding)

    @property
    def _training(self) -> BlockMeans:
        return self._signed_curve if self._context.signed else self._curve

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

    def _add(self, role: str | Score, step: int, time: float, value: float) -> None:
        if role == "loss":
            self._note_training(step, time)
            self._add_loss(step, value)
        elif isinstance(role, Score):
            if abs(value) < LARGEST and self._fit_is_judged:
                self._overfitting.add(role, step, time, value, self._training)
        elif role == "grad_norm":
            self._context.note_grad_norm(value)
            self._gradients.add_norm(step, abs(value))
            self._policy.add(role, step, value)
        elif role == "eval_loss":
            self._non_finite.add_evaluation(step, value)
        elif role in POLICY_ROLES:
            self._policy.add(role, step, value)
        elif (
            math.isfinite(value)
            and self._context.note_learning_rate(step, value)
            and not self._divergence.finding
        ):
            self._restart_shape()  # The schedule has restarted, so the loss is meant to jump.

    def _note_training(self, step: int, time: float) -> None:
        self._trained.append((step, time))
        for evaluations in self._followed.values():
            evaluations.batches.note_training(step, time)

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
        # Many loops print at their first step too, and divide that one loss by the whole interval.
        is_second = self._curve.points == 1 and 2 < step < 2 * stride
        if is_second and loss > PARTIAL * max(10, stride) * self._context.opening_loss:
            self._blow_up = EarlyBlowUp(self._context)
            self._restart_shape()
        self._context.note_loss(loss)
        if loss > 0 and self._context.meant_to_fall:
            log_loss = math.log(loss)
            self._spikes.add(step, log_loss, stride)
            block_done = self._curve.add(step, log_loss)
            self._divergence.add(step, self._spikes.burst, block_done)
            if block_done and not self._divergence.finding:
                self._plateau.check(step)
            self._oscillation.add(step, loss)
            if not self._blow_up.done:
                self._blow_up.add(step, log_loss)
        elif self._context.signed and abs(loss) < LARGEST:
            block_done = self._signed_curve.add(step, loss)
            if block_done and not self._adversarial:
                self._signed_divergence.check()

    def _skimmer_of(self, role: str | Score) -> Skimmer | None:
        if role == "loss":
            return Skimmer(self._calm_losses, self._skim_losses, self._step or 0)
        if role == "learning_rate":
            return Skimmer(self._context.calm_rates, self._context.skim_rates)
        if role == "grad_norm":
            return Skimmer(self._calm_norms, self._skim_norms)
        if isinstance(role, str) and role in POLICY_ROLES:
            return Skimmer(partial(self._policy.calm, role), partial(self._policy.skim, role))
        return None

    def _calm_losses(self, losses: Array) -> int:
        context = self._context
        if context.meant_to_fall or context.signed:
            losses = losses[: self._training.room]
        count = min(
            each(losses) for each in (context.calm_losses, self._non_finite.calm, self._collapse.calm)
        )
        if not (count and context.meant_to_fall):
            return count
        losses = losses[:count]
        return (
            min(self._spikes.calm(numpy.log(losses)), self._oscillation.calm(losses))
            if self._blow_up.done
            else 0
        )

    def _skim_losses(self, steps: Array, times: Array, losses: Array) -> None:
        for step, time in zip(steps[-2:].tolist(), times[-2:].tolist(), strict=True):
            self._note_training(step, time)
            self._step = step
        self._collapse.skim(losses)
        self._context.skim_losses(losses)
        if self._context.meant_to_fall:
            self._spikes.skim(logs := numpy.log(losses))
            self._curve.skim(steps, logs)
            self._divergence.skim(len(losses))
            self._oscillation.skim(steps, losses)
        elif self._context.signed:
            self._signed_curve.skim(steps, losses)

    def _calm_norms(self, norms: Array) -> int:
        return min(self._gradients.calm(norms), self._policy.calm("grad_norm", norms))

    def _skim_norms(self, steps: Array, times: Array, norms: Array) -> None:
        self._context.note_grad_norm(float(norms[-1]))
        self._gradients.skim(norms)
        self._policy.skim("grad_norm", steps, times, norms)
