"""Speeds and totals from a count that a trainer logs now and then."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence

import numpy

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
    if stride > 1 and min(numpy.diff(counts).min(), numpy.diff(times).min()) > 0:
        return [*zip(times[:-1:stride], counts[:-1:stride], strict=True), (times[-1], counts[-1])]
    return zip(times, counts, strict=True)


class MonotonicCounter:
    """A total that never goes down, from a count that a resume takes back."""

    def __init__(self) -> None:
        self.total: float | None = None
        self.count = 0.0
        self._first: float | None = None

    def add(self, counts: Iterable[float]) -> None:
        total = self.total or 0.0
        for count in counts:
            if 0 <= count < float("inf"):
                total += max(0.0, count - self.count)
                self.count, self._first = count, count if self._first is None else self._first
        self.total = total

    def continue_from(self, earlier: "MonotonicCounter", *, from_zero: bool) -> None:
        """Add an earlier attempt's total. A count that does not start `from_zero` includes part of it."""
        if self._first is None:
            self.total, self.count = earlier.total, earlier.count
        elif earlier.total is not None and self.total is not None:
            self.total += earlier.total - (0 if from_zero else min(self._first, earlier.count))
