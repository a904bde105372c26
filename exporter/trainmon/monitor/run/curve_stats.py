"""What is kept of a curve in place of its points: its outline, its extremes and its rate."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from trainmon.detect.curves.evaluations import Batches
from trainmon.model.lazy import numpy
from trainmon.model.point import Point, Series
from trainmon.model.run import Mode

MAX_BUCKETS = 20
# A longer batch is sampled, so many times for each bucket. That changes no mean that an eye could see.
MAX_SAMPLES, BUCKET_SAMPLES = 500, 25


@dataclass
class Outline:
    """A curve as a few means, from which a message draws its sparkline."""

    tag: str
    width: int = 1  # A bucket holds this many steps.
    # Each has the sum and the count of its finite values, and the count of the others.
    buckets: dict[int, tuple[float, int, int]] = field(default_factory=dict)

    def add(self, series: Series) -> None:
        buckets = min(MAX_BUCKETS, 1 + abs(series.steps[-1] - series.steps[0]) // self.width)
        stride = 1 + len(series) // (buckets * BUCKET_SAMPLES) if len(series) >= MAX_SAMPLES else 1
        for step, value in zip(series.steps[::stride], series.values[::stride], strict=True):
            self._add(int(step), (float(value), 1, 0) if math.isfinite(value) else (0.0, 0, 1))

    def means(self) -> list[float]:
        """A bucket whose values are mostly NaN or infinite gives NaN."""
        buckets = (bucket for _, bucket in sorted(self.buckets.items()))
        return [total / finite if finite > others else math.nan for total, finite, others in buckets]

    def _add(self, step: int, more: tuple[float, int, int]) -> None:
        index = step // self.width
        total, finite, others = self.buckets.get(index, (0.0, 0, 0))
        self.buckets[index] = total + more[0], finite + more[1], others + more[2]
        if len(self.buckets) > MAX_BUCKETS:
            narrow, width = self.buckets, self.width
            self.buckets, self.width = {}, 2 * width
            for index, bucket in narrow.items():
                self._add(index * width, bucket)


WINDOW = 15.0  # Prometheus must scrape at least every so many seconds to see every extreme.
LONG_SERIES = 100
_value = attrgetter("value")


class WindowMinMax:
    """The extremes of the latest window and of the one before it."""

    def __init__(self) -> None:
        self._windows: dict[int, tuple[float, float]] = {}

    def add(self, losses: Series) -> None:
        latest = int(losses.times[-1] // WINDOW)
        windows = {
            window: self._windows[window] for window in (latest - 1, latest) if window in self._windows
        }
        start, middle = (bisect_left(losses.times, window * WINDOW) for window in (latest - 1, latest))
        for window, values in ((latest - 1, losses.values[start:middle]), (latest, losses.values[middle:])):
            if finite := [*filter(math.isfinite, values), *windows.get(window, ())]:
                windows[window] = (min(finite), max(finite))
        self._windows = windows

    def values(self) -> dict[str, float]:
        known = [value for extremes in self._windows.values() for value in extremes]
        return {"loss_min": min(known), "loss_max": max(known)} if known else {}


@dataclass
class Best:
    """The lowest and the highest evaluation of one tag. Which is the best may be known only later."""

    batches: Batches = field(default_factory=Batches)
    # These are the extremes of the evaluations before the latest.
    known: list[Point] = field(default_factory=list)
    first_step: int | None = None

    def add(self, series: Series, losses: Series | None, until: float) -> None:
        """`losses` tell batches from evaluations. What comes after `until` evaluates a model that is trained."""
        batches = self.batches
        if losses is series and len(series) > LONG_SERIES and series.times[-1] <= until:
            losses = series = _extremes_of(series)
        for step, time, value in zip(series.steps, series.times, series.values, strict=True):
            if not math.isfinite(value) or (time > until and batches.latest):
                continue
            self.note_training(losses, time)
            if before := batches.add(step, time, value):
                self.keep([Point(before.step, before.last_time, before.mean)])
                if step < before.step and step <= (self.first_step or 0):
                    self.known = []  # It trains from scratch, so no earlier checkpoint belongs to it.
            self.first_step = step if self.first_step is None else self.first_step

    def note_training(self, losses: Series | None, until: float = math.inf) -> None:
        if losses:
            end = bisect_right(losses.times, until)
            for index in range(max(0, end - 2), end):
                self.batches.note_training(losses.steps[index], losses.times[index])

    def keep(self, points: Iterable[Point]) -> None:
        if known := sorted([*self.known, *points]):
            self.known = [min(known, key=_value), max(known, key=_value)]

    @property
    def latest(self) -> Point | None:
        each = self.batches.latest
        return Point(each.step, each.last_time, each.mean) if each and self.batches.is_whole else None

    @property
    def extremes(self) -> list[Point]:
        return [*self.known, *filter(None, [self.latest])]

    def point(self, mode: Mode) -> Point | None:
        return (min if mode == "min" else max)(self.extremes, key=_value, default=None)


def _extremes_of(series: Series) -> Series:
    """Of a training metric that only moves on, these few points leave the same best and latest."""
    values = numpy.asarray(series.values)
    if not (numpy.isfinite(values).all() and (numpy.diff(series.steps) > 0).all()):
        return series
    kept = sorted({0, int(values.argmin()), int(values.argmax()), len(values) - 2, len(values) - 1})
    steps, times = [series.steps[index] for index in kept], [series.times[index] for index in kept]
    return Series(series.tag, steps, times, values[kept].tolist())


MARKS = 30
ENOUGH_POINTS = 2 * MARKS


class WindowedRate:
    """How fast a count grew over the last `window` seconds, or between its last two values."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._marks: deque[tuple[float, float]] = deque()

    def add(self, times: Sequence[float], counts: Sequence[float]) -> None:
        start = max(0, bisect_left(times, times[-1] - self._window) - 1)
        marks = self._marks
        for time, count in _thinned(times[start:], counts[start:]):
            if marks and (time < marks[-1][0] or count < marks[-1][1]):
                marks.clear()  # The job was resumed, or its clock was set back.
            if marks and count == marks[-1][1]:
                continue
            crowded = len(marks) > 1 and marks[-1][0] - marks[-2][0] < self._window / MARKS
            if crowded or (marks and time == marks[-1][0]):
                marks.pop()
            marks.append((time, count))
            while len(marks) > 2 and time - marks[1][0] >= self._window:
                marks.popleft()

    def restart(self) -> None:
        self._marks.clear()

    @property
    def per_second(self) -> float | None:
        if len(self._marks) < 2:
            return None
        (start, first), (end, last) = self._marks[0], self._marks[-1]
        return (last - first) / (end - start)


def _thinned(times: Sequence[float], counts: Sequence[float]) -> Iterable[tuple[float, float]]:
    """Thin a long stretch that only goes forward, since some of its points serve as well as all."""
    stride = len(times) // ENOUGH_POINTS
    # The points of a console's block all have one time.
    if (
        stride > 1
        and numpy.diff(counts).min() > 0
        and ((gaps := numpy.diff(times)).min() > 0 or not gaps.any())
    ):
        return [*zip(times[:-1:stride], counts[:-1:stride], strict=True), (times[-1], counts[-1])]
    return zip(times, counts, strict=True)


@dataclass
class MonotonicCounter:
    """A total that never goes down, from a count that a resume takes back."""

    total: float | None = None
    count: float = 0.0

    def add(self, counts: Iterable[float]) -> None:
        total = self.total or 0.0
        for count in counts:
            if 0 <= count < math.inf:
                total += count - self.count if count > self.count else 0.0
                self.count = count
        self.total = total
