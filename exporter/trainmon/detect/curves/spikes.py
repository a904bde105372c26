"""A burst of losses far above the run's own level and noise."""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from trainmon.detect.curves.context import CLIP, Context, CurveDetector
from trainmon.detect.curves.stretches import after, sorted_windows
from trainmon.model.finding import Finding, Localized, join
from trainmon.model.lazy import Array, numpy

LEVEL_POINTS = 15
NOISE_POINTS = 200
MIN_POINTS = 5
SETTLED_POINTS = 20  # Before this many, the noise is barely known and the loss still varies widely.
DEVIATIONS, LASTING_DEVIATIONS = 6, 3.5
MIN_RATIO = 1.15
ABOVE_USUAL, HARDEST_SHARE = 1.2, 0.75  # A burst must also stand out from the hard batches so far.
MILD_RATIO = 1.5  # A stretch of harder data comes up to this, but has easy batches in it.
SMOOTHED_RATIO = 1.5
MIN_EARLY_RATIO = 3
NEARLY_FITTED = 0.2  # This is a share of the opening loss.
OVER_AFTER = 10  # A burst ends after this many ordinary points in a row.
NEW_LEVEL_AFTER = 200


@dataclass
class Burst:
    """Losses are kept as logarithms, so that a difference is a ratio."""

    onset: int
    level: float
    limit: float
    far: float  # Above this, fewer losses make a spike.
    smoothed: bool
    losses: list[float] = field(default_factory=list)
    high: int = 0
    ordinary_in_a_row: int = 0
    returned: int = 0  # This is the first step of the current stretch of ordinary losses.


class Spikes(CurveDetector):
    kind = "spike"

    def __init__(self, context: Context) -> None:
        self.burst: Burst | None = None
        super().__init__(context)
        self._recent: deque[float] = deque(maxlen=LEVEL_POINTS)
        self._deviations: deque[float] = deque(maxlen=NOISE_POINTS)
        self._highest = -math.inf  # This is the highest ordinary loss.
        self._hardest = 0.0  # No hard batch has gone further above its level than this.

    def add(self, step: int, log_loss: float, stride: int) -> None:
        burst = self.burst = self.burst or self._begin(step, log_loss)
        if burst is None:
            return
        burst.losses.append(log_loss)
        high = log_loss > burst.limit
        if high and not self.finding and burst.ordinary_in_a_row >= 3:
            burst.onset = step  # Only a hard batch had opened the burst.
        burst.high += high
        burst.ordinary_in_a_row = 0 if high else burst.ordinary_in_a_row + 1
        if burst.ordinary_in_a_row == 1:
            burst.returned = step
        if high and (log_loss == max(burst.losses) if self.finding else self._is_spike(burst, stride)):
            self.finding = self._finding(burst)
        recovered = burst.ordinary_in_a_row == OVER_AFTER
        if recovered or len(burst.losses) == NEW_LEVEL_AFTER:
            spike, self.finding, self.burst = self.finding, None, None
            self._recent.extend(burst.losses)
            self.resolved = _as_recovered(spike, burst.returned) if spike and recovered else None
            if not spike or 4 * burst.high < len(burst.losses) - OVER_AFTER:
                # Scattered hard batches are part of this run's noise.
                self._deviations.extend(loss - burst.level for loss in burst.losses)
                self._hardest = max(self._hardest, max(burst.losses) - burst.level)

    def _begin(self, step: int, log_loss: float) -> Burst | None:
        recent, deviations = self._recent, self._deviations
        level = sorted(recent)[len(recent) // 2] if recent else log_loss
        settled = len(deviations) >= SETTLED_POINTS
        least = math.log(MIN_RATIO if settled else MIN_EARLY_RATIO)
        if len(recent) >= MIN_POINTS and log_loss - level > least:
            noise, usual_high = _noise_of(sorted(deviations))
            limit = level + max(
                least, LASTING_DEVIATIONS * noise, ABOVE_USUAL * usual_high, HARDEST_SHARE * self._hardest
            )
            if log_loss > limit and self._context.matters(math.exp(log_loss) - math.exp(level)):
                return Burst(
                    step, level, limit, max(limit, level + DEVIATIONS * noise), self._context.is_smoothed()
                )
        recent.append(log_loss)
        self._highest = max(self._highest, log_loss)
        deviations.append(log_loss - level)
        return None

    def calm(self, logs: Array) -> int:
        """Count the losses before the first with which `_begin` would open a burst."""
        if self.burst or len(self._deviations) < NOISE_POINTS:
            return 0
        least = max(math.log(MIN_RATIO), HARDEST_SHARE * self._hardest)
        if logs.max() - min(logs.min(), *self._recent) <= least:
            return len(logs)
        deviations = logs - self._levels(logs)
        high = numpy.flatnonzero(deviations > least)
        ordered = sorted_windows(after(self._deviations, deviations), NOISE_POINTS, high)
        noise, usual_high = _noise_of(ordered.T)
        opens = deviations[high] > numpy.maximum(LASTING_DEVIATIONS * noise, ABOVE_USUAL * usual_high)
        opens &= self._context.matters(numpy.exp(logs[high]) - numpy.exp(logs[high] - deviations[high]))
        return int(high[opens][0]) if opens.any() else len(logs)

    def skim(self, logs: Array) -> None:
        self._highest = max(self._highest, float(logs.max()))
        self._recent.extend(logs[:-NOISE_POINTS][-LEVEL_POINTS:].tolist())
        last = logs[-NOISE_POINTS:]
        self._deviations.extend((last - self._levels(last)).tolist())
        self._recent.extend(last[-LEVEL_POINTS:].tolist())

    def _levels(self, logs: Array) -> Array:
        return sorted_windows(after(self._recent, logs[:-1]), LEVEL_POINTS)[:, LEVEL_POINTS // 2]

    def _is_spike(self, burst: Burst, stride: int) -> bool:
        """Hard batches come one at a time. A point logged after many steps may be their mean, and weighs more."""
        last = burst.losses[-5:]
        # A model that is nearly always right has a low loss with a jump at each rare mistake.
        nearly_fitted = stride < 10 and math.exp(burst.level) < NEARLY_FITTED * self._context.opening_loss
        unbroken = min(last) > burst.limit and len(last) == 5
        steep = max(last) - burst.level > math.log(MILD_RATIO) or stride >= 10
        if burst.smoothed:
            return unbroken and max(last) > max(burst.far, burst.level + math.log(SMOOTHED_RATIO))
        if unbroken or (steep and sum(loss > burst.far for loss in last) >= 3 + nearly_fitted):
            return True
        if nearly_fitted or len(self._deviations) < SETTLED_POINTS:
            return False
        rise, beyond_noise = last[-1] - burst.level, 2 * max(burst.far - burst.level, self._hardest)
        if len(last) > 1 and min(last[-2:]) - burst.level > max(math.log(2), beyond_noise):
            return True
        if stride >= 10:
            return (
                rise > max(math.log(2), beyond_noise) and math.exp(last[-1]) > self._context.opening_loss / 2
            )
        return rise > max(math.log(5), beyond_noise) and last[-1] > self._highest + math.log(1.5)

    def _finding(self, burst: Burst) -> Finding:
        level, peak = math.exp(burst.level), math.exp(max(burst.losses))
        message = Localized(
            f"The loss jumped from {level:.4g} to {peak:.4g} ({peak / level:.3g} times), from step {burst.onset}.",
            f"损失自第 {burst.onset} 步起从 {level:.4g} 跳升至 {peak:.4g}（{peak / level:.3g} 倍）。",
        )
        look = Localized(
            f"If it recovers, nothing need be done. If it recurs, look at the data around step {burst.onset}.",
            f"若能自行恢复则无需处理；若反复出现，请检查第 {burst.onset} 步附近的数据。",
        )
        return Finding("spike", "warning", burst.onset, message, (look, CLIP, self._context.lower_the_rate()))


def _noise_of(ordered: list[float] | Array) -> tuple[Any, Any]:
    """Return a robust standard deviation, and how high above its level the loss goes one time in fifty."""
    count = len(ordered)
    # Only the upper half counts: a falling loss lies below its trailing level, and that is not noise.
    spread = (ordered[count * 9 // 10] - ordered[count // 2]) / 1.28
    return spread, ordered[count - 2 - count // 50]


def _as_recovered(spike: Finding, step: int) -> Finding:
    recovery = Localized(f"It recovered by step {step}.", f"已在第 {step} 步恢复。")
    advice = Localized(
        f"Nothing needs to be done. If it happens again, look at the data around step {spike.step}.",
        f"无需处理；若再次出现，请检查第 {spike.step} 步附近的数据。",
    )
    return replace(spike, message=join(spike.message, recovery), advice=(advice,))
