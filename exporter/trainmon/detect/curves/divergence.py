"""A loss that has gone up and is not coming down."""

import math
from statistics import fmean, median

from trainmon.detect.curves.block_means import BlockMeans, Window, scatter
from trainmon.detect.curves.context import CLIP, Context, CurveDetector, resume_before
from trainmon.detect.curves.spikes import Burst
from trainmon.model.finding import Finding, Localized, Severity

RUNAWAY_RATIO, RUNAWAY_POINTS = 10, 6
STUCK_RATIO, STUCK_POINTS, STUCK_STEPS = 1.5, 40, 500
CREEP_RATIO = 1.08  # This rise counts only while the loss is still rising.
SHIFT_RATIO = 1.4  # This rise counts even if the loss has levelled off.
CONVERGED = 1e-3  # Below this share of the first loss, only a runaway is trouble.
WINDOWS = 16
MIN_WINDOW_POINTS, SMOOTHED_WINDOW_POINTS = 5, 10
STANDARD_ERRORS, STRETCH_ERRORS = 6, 5


class Divergence(CurveDetector):
    kind = "divergence"

    def __init__(self, context: Context, curve: BlockMeans) -> None:
        super().__init__(context)
        self._curve = curve
        self._recovered_below = 0.0
        self._points_open = 0

    def add(self, step: int, burst: Burst | None, block_done: bool) -> None:
        if self.finding:
            self._points_open += 1
            if block_done and self._has_recovered(self._recovered_below):
                self.finding = None
        elif finding := (burst and self._after_burst(step, burst)) or (block_done and self._gradual()):
            self.finding = finding

    def skim(self, points: int) -> None:
        self._points_open += points

    def _has_recovered(self, limit: float) -> bool:
        size = _window_size(self._curve)
        if self._points_open < 2 * size * self._curve.block_points:
            return False
        return all(window.mean < limit for window in self._curve.windows(size)[-2:])

    def _after_burst(self, step: int, burst: Burst) -> Finding | None:
        losses = burst.losses
        if len(losses) < RUNAWAY_POINTS or burst.ordinary_in_a_row:
            return None
        part = max(2, len(losses) // 4)
        earlier, now = median(losses[-2 * part : -part]), median(losses[-part:])
        rise = now - burst.level
        if now < burst.limit or earlier - now > 0.1 * rise:  # The loss is on its way back.
            return None
        worse_than_untrained = math.exp(now) > 2 * self._context.opening_loss
        runaway = rise > math.log(RUNAWAY_RATIO) and now >= max(losses[:part]) and worse_than_untrained
        long = len(losses) >= STUCK_POINTS or step - burst.onset >= STUCK_STEPS
        if runaway or (long and rise > math.log(STUCK_RATIO)):
            return self._finding(burst.onset, burst.level, now)
        return None

    def _gradual(self) -> Finding | None:
        size = _window_size(self._curve)
        windows = self._curve.windows(size)
        if len(windows) < 5:
            return None
        means = [window.mean for window in windows]
        best, (first, second, last) = min(means[:-3]), means[-3:]
        rise = last - best
        if rise < math.log(CREEP_RATIO) or not self._context.matters(math.exp(last) - math.exp(best)):
            return None
        if self._is_beneath_notice(last, rise, size):
            return None
        noise = max(self._curve.noise(size), scatter(means))
        if rise < STANDARD_ERRORS * noise or min(first, second) - best < rise / 3:
            return None
        # The lowest window is a lucky one and the test is repeated at every block, so whole stretches must differ too.
        lowest_stretch = min(fmean(means[start : start + 3]) for start in range(max(1, len(means) - 5)))
        if len(means) > 8 and fmean(means[-3:]) - lowest_stretch < STRETCH_ERRORS * noise:
            return None
        warm = windows[-3].first_step > self._context.warm_up_end  # A rising rate may lift the loss a little.
        # A step up, as when the data changes, is not a creep: each window must be above the one before.
        creeping = means[-4] < first < second < last and last - first > rise / 5 and warm
        shifted = min(first, second, last) - best > math.log(SHIFT_RATIO) and first - last < 0.1 * rise
        if not (creeping or shifted) or _below_a_stair(means):
            return None
        return self._finding(_onset(windows, best + rise / 4), best, last)

    def _is_beneath_notice(self, level: float, rise: float, size: int) -> bool:
        context, curve = self._context, self._curve
        if level - curve.blocks[0].mean < math.log(CONVERGED) and rise < math.log(RUNAWAY_RATIO):
            return True
        if math.exp(level) < CREEP_RATIO * context.reached:
            return True
        # A running mean wanders in its first points. Steps that begin again each epoch are a sign of one.
        early = size * curve.block_points < SMOOTHED_WINDOW_POINTS
        return early and rise < math.log(2) and (context.reached > 0 or context.is_smoothed())

    def _finding(self, onset: int, log_before: float, log_now: float) -> Finding:
        self._recovered_below = log_before + min((log_now - log_before) / 3, math.log(1.2))
        self._points_open = 0
        return _rise(self._context, "critical", onset, math.exp(log_before), math.exp(log_now))


class SignedDivergence(CurveDetector):
    """A loss that goes below zero has no ratios, so a rise is measured against how far from zero it has been."""

    kind = "divergence"

    def __init__(self, context: Context, curve: BlockMeans) -> None:
        super().__init__(context)
        self._curve = curve

    def check(self) -> None:
        size = _window_size(self._curve)
        windows = self._curve.windows(size)
        if len(windows) < 6:
            return
        means, noise = [window.mean for window in windows], self._curve.noise(size)
        first, best, now = means[0], min(means[:-3]), min(means[-3:])
        if self.finding:
            self.finding = None if means[-1] < first else self.finding
        # A policy's loss wanders around zero, or comes up to it from below.
        elif best < -STANDARD_ERRORS * noise and now > 2 * max(first, -best):
            onset = _onset(windows, first)
            # It is only a warning, since some signed losses, such as an actor's, are not meant to fall.
            self.finding = _rise(self._context, "warning", onset, best, means[-1])


def _window_size(curve: BlockMeans) -> int:
    return max(len(curve.blocks) // WINDOWS, math.ceil(MIN_WINDOW_POINTS / curve.block_points))


def _rise(context: Context, severity: Severity, onset: int, before: float, now: float) -> Finding:
    message = Localized(
        f"The loss has risen from {before:.4g} to {now:.4g} since step {onset}, and is not coming back.",
        f"损失自第 {onset} 步起从 {before:.4g} 升至 {now:.4g}，且没有回落。",
    )
    data = Localized("Check whether the data changed at that point.", "检查数据是否在此处发生了变化。")
    advice = (resume_before(onset), context.lower_the_rate(), CLIP, data)
    return Finding("divergence", severity, onset, message, advice, checkpoint=("before", onset))


def _below_a_stair(means: list[float]) -> bool:
    """A loss that drops at once, at a new epoch or a cut in the rate, usually gives a little of it back."""
    return any(
        abs(before - top) < (top - bottom) / 3 and means[-1] < (top + bottom) / 2
        for before, top, bottom in zip(means, means[1:], means[3:], strict=False)
    )


def _onset(windows: list[Window], limit: float) -> int:
    """Return the start of the last stretch above `limit`, by the first window that lies wholly inside it."""
    start = max(index for index, window in enumerate(windows) if window.mean <= limit) + 1
    return windows[min(start + 1, len(windows) - 1)].first_step


LEAP_POINTS, JUDGED_POINTS, LEVEL_POINTS = 10, 30, 10
PEAK_RATIO, LASTING_RATIO, RECOVERED_RATIO = 3, 2, 1.2
DEVIATIONS = 5  # The first batch may only have been an easy one.


class EarlyBlowUp(CurveDetector):
    kind = "divergence"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps: list[int] = []
        # These are the first logarithms, and while it has a finding the latest.
        self._losses: list[float] = []
        self._first = 0.0
        self.done = False

    def add(self, step: int, log_loss: float) -> None:
        losses = self._losses
        losses.append(log_loss)
        if self.finding:
            del losses[:-LEVEL_POINTS]
            if fmean(losses) < self._first + math.log(RECOVERED_RATIO):
                self.finding, self.done = None, True
            return
        self._steps.append(step)
        # A point that is logged after many steps may be their mean, and weighs more.
        if len(losses) == JUDGED_POINTS or (len(losses) >= LEVEL_POINTS + 2 and step > 10 * JUDGED_POINTS):
            self._first, self.finding = losses[0], self._judge()
            self.done = self.finding is None

    def _judge(self) -> Finding | None:
        first, steps = self._losses[0], self._steps
        peak, now = max(self._losses[:LEAP_POINTS]), median(self._losses[-LEVEL_POINTS:])
        stride = max(1, steps[2] - steps[1])
        # A moving average may start from 0.
        is_average = self._losses[:LEAP_POINTS] == sorted(
            self._losses[:LEAP_POINTS]
        ) and peak - first < math.log(12)
        if steps[0] > 2 * stride or is_average or self._context.reached:
            return None
        noise = scatter(self._losses[1:])
        if peak - first < math.log(PEAK_RATIO) or now - first < max(
            math.log(LASTING_RATIO), DEVIATIONS * noise
        ):
            return None
        onset = next(
            step for step, loss in zip(steps, self._losses, strict=True) if loss > (first + peak) / 2
        )
        start, top, level = map(math.exp, (first, peak, now))
        message = Localized(
            f"The loss leapt from {start:.4g} to {top:.4g} in its first steps, from step {onset}, and is still {level:.4g}.",
            f"损失自第 {onset} 步起，在最初几步内从 {start:.4g} 跃升至 {top:.4g}，目前仍为 {level:.4g}。",
        )
        again = Localized(
            "Start again: the first updates have spoilt the weights.",
            "请重新开始训练：最初几次更新已破坏了权重。",
        )
        return Finding(
            "divergence", "critical", onset, message, (self._context.lower_the_rate(), again, CLIP)
        )
