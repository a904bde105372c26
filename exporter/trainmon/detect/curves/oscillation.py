"""A loss that keeps swinging and does not fall, as it does when the learning rate is too high."""

from collections import deque
from statistics import median
from typing import NamedTuple

from trainmon.detect.curves.context import CLIP, Context, CurveDetector
from trainmon.detect.curves.stretches import after, leading
from trainmon.model.finding import Finding, Localized
from trainmon.model.lazy import Array, numpy

WINDOW_POINTS, LASTING_WINDOWS, CALM_WINDOWS = 40, 3, 10
WIDER = 3  # The swings must be this many times the run's earlier ones.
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
        self._calm: deque[Window] = deque(maxlen=CALM_WINDOWS)

    def add(self, step: int, loss: float) -> None:
        losses = self._losses
        if not losses:
            self._first_step = step
        losses.append(loss)
        if len(losses) == WINDOW_POINTS:
            self._losses = []
            mean, swing, crossings = _measure(numpy.array([losses]))
            self._add(Window(self._first_step, float(mean[0]), float(swing[0]), int(crossings[0])))

    def calm(self, losses: Array) -> int:
        if self.finding or self._recent or not self._calm:
            return 0
        means, swings, crossings = _measure(self._windows(losses))
        narrowest = numpy.minimum.accumulate(after([min(each.swing for each in self._calm)], swings))[:-1]
        small = (swings < MIN_SWING * means) | ~self._context.matters(swings)
        windows = leading(small | ((crossings < ALTERNATING_CROSSINGS) & (swings <= WIDER * narrowest)))
        return min(len(losses), (windows + 1) * WINDOW_POINTS - len(self._losses) - 1)

    def skim(self, steps: Array, losses: Array) -> None:
        begun, windows = len(self._losses), self._windows(losses)
        last = zip(*(each.tolist() for each in _measure(windows[-CALM_WINDOWS:])), strict=True)
        self._calm.extend(Window(0, *each) for each in last)  # A calm window's step is never asked for.
        if (start := windows.size - begun) < 0:
            self._losses += losses.tolist()
        else:
            self._losses, self._first_step = losses[start:].tolist(), int(steps[min(start, len(steps) - 1)])

    def _windows(self, losses: Array) -> Array:
        joined = after(self._losses, losses)
        return joined[: len(joined) - len(joined) % WINDOW_POINTS].reshape(-1, WINDOW_POINTS)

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


def _measure(windows: Array) -> tuple[Array, Array, Array]:
    """Return each row's mean, its swing, and how often it crosses its median."""
    ordered = numpy.sort(windows)
    below = windows < ordered[:, [WINDOW_POINTS // 2]]
    swings = ordered[:, WINDOW_POINTS * 3 // 4] - ordered[:, WINDOW_POINTS // 4]
    return windows.sum(axis=1) / WINDOW_POINTS, swings, (below[:, 1:] != below[:, :-1]).sum(axis=1)
