"""A run's best evaluation, and its loss's highs and lows between scrapes."""

import math
from bisect import bisect_left

from trainmon.model.point import Point, Series

WINDOW = 15.0  # Prometheus must scrape at least every so many seconds to see every extreme.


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
    def __init__(self, *, lowest: bool) -> None:
        self.point: Point | None = None
        self._sign = 1 if lowest else -1
        self.tag = ""

    def add(self, series: Series) -> None:
        points = [self.point] if self.point and series.tag == self.tag else []
        points += map(Point, series.steps, series.times, series.values)
        finite = (point for point in points if math.isfinite(point.value))
        self.point, self.tag = (
            min(finite, key=lambda point: self._sign * point.value, default=None),
            series.tag,
        )

    def continue_from(self, earlier: "Best") -> None:
        if earlier.point and self.tag in ("", earlier.tag):
            step, time, value = earlier.point
            self.add(Series(earlier.tag, [step], [time], [value]))
