"""A loss that keeps swinging and does not fall, as it does when the learning rate is too high."""

from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from trainmon.detect.curves.context import CLIP, Context
from trainmon.detect.curves.curve_detector import CurveDetector
from trainmon.model.finding import Finding, Localized

WINDOW_POINTS, LASTING_WINDOWS = 40, 3
WIDER = 3  # The swings are so many times the run's earlier ones.
MIN_SWING = 0.15  # This is a share of the level.
MIN_CROSSINGS, ALTERNATING_CROSSINGS = 2, 36


class Window(NamedTuple):
    first_step: int
    mean: float
    swing: float  # This is the range of its middle half, which hard batches do not move.
    crossings: int


class Oscillation(CurveDetector):
    kind = "divergence"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first_step = 0
        self._losses: list[float] = []
        self._recent: deque[Window] = deque()
        self._calm: deque[Window] = deque(maxlen=10)

    def add(self, step: int, loss: float) -> None:
        losses = self._losses
        if not losses:
            self._first_step = step
        losses.append(loss)
        if len(losses) == WINDOW_POINTS:
            self._losses, ordered = [], sorted(losses)
            middle, swing = (
                ordered[WINDOW_POINTS // 2],
                ordered[WINDOW_POINTS * 3 // 4] - ordered[WINDOW_POINTS // 4],
            )
            crossings = sum((one < middle) != (other < middle) for one, other in pairwise(losses))
            self._add(Window(self._first_step, sum(losses) / WINDOW_POINTS, swing, crossings))

    def _add(self, window: Window) -> None:
        if not self._swings(window):
            self._calm += (*(() if self.finding else self._recent), window)
            self._recent.clear()
            self.finding = None
        elif not self.finding:
            self._recent.append(window)
            first = self._recent[0]
            if len(self._recent) >= LASTING_WINDOWS and window.mean > 0.97 * first.mean:
                self.finding = self._finding(first.first_step, window)
            elif len(self._recent) >= LASTING_WINDOWS:
                self._calm.append(self._recent.popleft())

    def _swings(self, window: Window) -> bool:
        if window.swing < MIN_SWING * window.mean or not self._context.matters(window.swing):
            return False
        if self.finding or window.crossings >= ALTERNATING_CROSSINGS:
            return True
        calm = self._calm
        wider = len(calm) > 1 and window.swing > WIDER * median(each.swing for each in calm)
        return (
            wider
            and window.crossings >= MIN_CROSSINGS
            and window.mean > 0.9 * min(each.mean for each in calm)
        )

    def _finding(self, onset: int, window: Window) -> Finding:
        message = Localized(
            f"The loss has been swinging by {window.swing:.3g} around {window.mean:.4g} since step {onset}, and does not fall.",
            f"损失自第 {onset} 步起在 {window.mean:.4g} 上下持续震荡（幅度约 {window.swing:.3g}），不再下降。",
        )
        return Finding("divergence", "warning", onset, message, (self._context.lower_the_rate(), CLIP))
