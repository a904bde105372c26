"""What the detectors know of a run beside the curve that each one follows."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from trainmon.detect.curves.block_means import scatter
from trainmon.detect.curves.stretches import after, leading
from trainmon.detect.detector import Detector
from trainmon.model.finding import Localized
from trainmon.model.lazy import Array, numpy

OPENING_POINTS = 20
RECENT_POINTS, SMOOTHING_LAG = 100, 6
# A change smaller than this share of the opening loss is ignored, however large it is as a ratio.
NEGLIGIBLE = 0.02
STARTS_AT_ZERO = 1e-6  # GRPO's loss starts below this.


@dataclass
class Context:
    loss: float | None = None
    learning_rate: float | None = None
    peak_learning_rate: float = 0.0
    live_points: int = 0  # This counts the finite losses since the last replay.
    warm_up_end: int = -1  # The learning rate last reached a new peak at this step.
    grad_norm: float | None = None
    gradients_flowed: bool = False
    # A policy's or a GAN's loss is not meant to fall, so its shape says nothing.
    meant_to_fall: bool = True
    signed: bool = False  # It has been below zero, so it has no ratios.
    is_policy: bool = False  # It logs a reward.
    opening_loss: float = 0.0
    # This is the loss that was reached before the step count began again, as it does each epoch in some logs.
    reached: float = 0.0
    _opening: list[float] = field(default_factory=list)
    _recent: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_POINTS))

    def note_loss(self, loss: float) -> None:
        self.loss = loss
        self.live_points += 1
        self._recent.append(loss)
        if loss < 0 or (not self._opening and loss < STARTS_AT_ZERO):
            self.meant_to_fall, self.signed = False, True
        if len(self._opening) < OPENING_POINTS:
            self._opening.append(loss)
            self.opening_loss = median(self._opening)

    def note_learning_rate(self, step: int, rate: float) -> bool:
        """Return whether the schedule restarted: the rate jumped, but to a level that was used before."""
        restart = 0 < 2 * (self.learning_rate or 0) < rate <= 1.05 * self.peak_learning_rate
        if rate > self.peak_learning_rate > 0:
            self.warm_up_end = step
        self.learning_rate, self.peak_learning_rate = rate, max(rate, self.peak_learning_rate)
        return restart

    def calm_losses(self, losses: Array) -> int:
        return leading((losses > 0) | self.signed) if len(self._opening) == OPENING_POINTS else 0

    def skim_losses(self, losses: Array) -> None:
        self.loss = float(losses[-1])
        self.live_points += len(losses)
        self._recent.extend(losses[-RECENT_POINTS:].tolist())

    def calm_rates(self, rates: Array) -> int:
        return leading(rates / 2 <= after([self.learning_rate or 0], rates[:-1]))

    def skim_rates(self, steps: Array, _times: Array, rates: Array) -> None:
        peaks = numpy.maximum.accumulate(after([self.peak_learning_rate], rates))
        if len(rising := steps[(rates > peaks[:-1]) & (peaks[:-1] > 0)]):
            self.warm_up_end = int(rising[-1])
        self.learning_rate, self.peak_learning_rate = float(rates[-1]), float(peaks[-1])

    def note_grad_norm(self, norm: float) -> None:
        self.grad_norm = norm
        if 0 < norm < math.inf:
            self.gradients_flowed = True

    def is_smoothed(self) -> bool:
        """Return whether the log holds a moving average, which spreads one hard batch over many points."""
        losses = list(self._recent)
        if len(losses) < OPENING_POINTS:
            return False
        # Raw noise is as large between neighbours as between points that lie apart.
        return median(
            scatter(losses[start::SMOOTHING_LAG]) for start in range(SMOOTHING_LAG)
        ) > 1.6 * scatter(losses)

    def is_falling(self, points: int) -> bool | None:
        """Return whether the last so many losses fall, or None if they are too few to tell."""
        losses = list(self._recent)[-points:]
        if (half := len(losses) // 2) < OPENING_POINTS // 4:
            return None
        return median(losses[half:]) < median(losses[:half]) - NEGLIGIBLE / 4 * abs(self.opening_loss)

    def matters(self, rise: float | Array) -> Any:
        return rise > NEGLIGIBLE * self.opening_loss

    def lower_the_rate(self) -> Localized:
        if not self.learning_rate:
            return Localized("Lower the learning rate, or warm up for longer.", "降低学习率，或延长预热。")
        now, less = f"{self.learning_rate:.3g}", f"{self.learning_rate / 3:.1g}"
        return Localized(
            f"Lower the learning rate (it was {now}, try {less} or less), or warm up for longer.",
            f"降低学习率（当时为 {now}，可试 {less} 或更低），或延长预热。",
        )


def resume_before(step: int) -> Localized:
    return Localized(
        f"Resume from a checkpoint from before step {step}.", f"从第 {step} 步之前的检查点恢复。"
    )


CLIP = Localized("Clip the gradient norm (1.0 is usual).", "启用梯度裁剪（常用 1.0）。")
USE_BF16 = Localized("If you train in fp16, use bf16.", "若使用 fp16 训练，请改用 bf16。")


RECOVERY_POINTS = 50


class CurveDetector(Detector):
    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def ready(self) -> bool:
        return self._context.live_points >= RECOVERY_POINTS
