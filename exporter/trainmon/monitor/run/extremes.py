"""A run's best evaluation, and its loss's highs and lows between scrapes."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import attrgetter

import numpy

from trainmon.detect.curves.evaluations import Batches
from trainmon.model.point import Point, Series
from trainmon.model.run import Mode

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


class Best:
    """The lowest and the highest evaluation of one tag. Which is the best may be known only later."""

    def __init__(self) -> None:
        self._batches = Batches()
        self._known: list[Point] = []  # These are the extremes of the evaluations before the latest.
        self._first_step: int | None = None

    def add(self, series: Series, losses: Series | None, until: float) -> None:
        """`losses` tell batches from evaluations. What comes after `until` evaluates a model that is trained."""
        batches = self._batches
        if losses is series and len(series) > LONG_SERIES and series.times[-1] <= until:
            losses = series = _extremes_of(series)
        for step, time, value in zip(series.steps, series.times, series.values, strict=True):
            if not math.isfinite(value) or (time > until and batches.latest):
                continue
            self.note_training(losses, time)
            if before := batches.add(step, time, value):
                self.keep([Point(before.step, before.last_time, before.mean)])
                if step < before.step and step <= (self._first_step or 0):
                    self._known = []  # It trains from scratch, so no earlier checkpoint belongs to it.
            self._first_step = step if self._first_step is None else self._first_step

    def note_training(self, losses: Series | None, until: float = math.inf) -> None:
        if losses:
            end = bisect_right(losses.times, until)
            for index in range(max(0, end - 2), end):
                self._batches.note_training(losses.steps[index], losses.times[index])

    def keep(self, points: Iterable[Point]) -> None:
        if known := sorted([*self._known, *points]):
            self._known = [min(known, key=_value), max(known, key=_value)]

    @property
    def latest(self) -> Point | None:
        each = self._batches.latest
        return Point(each.step, each.last_time, each.mean) if each and self._batches.is_whole else None

    @property
    def extremes(self) -> list[Point]:
        return [*self._known, *filter(None, [self.latest])]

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
