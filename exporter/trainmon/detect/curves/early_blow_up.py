"""A loss that leaps in the first steps, before the other detectors know its level."""

import math
from statistics import fmean, median

from trainmon.detect.curves.block_means import scatter
from trainmon.detect.curves.context import CLIP, Context
from trainmon.detect.curves.curve_detector import CurveDetector
from trainmon.model.finding import Finding, Localized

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
