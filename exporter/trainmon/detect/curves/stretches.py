"""Reading a long log quickly, with the findings that one point at a time would give.

Nearly all points change no finding. So a detector has two methods beside its `add`: `calm` counts the leading
values that surely change nothing, and `skim` takes such values at once. `calm` may err only by counting too few.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from trainmon.model.lazy import Array, numpy
from trainmon.model.point import Series

Role = TypeVar("Role")

MIN_STRETCH = 64  # Fewer points are quicker one at a time.
MIN_SINGLES = 16
LARGEST = 1e100  # Sums and products of larger values could overflow, so no `calm` is shown one.


class Skimmer(NamedTuple):
    calm: Callable[[Array], int]
    skim: Callable[[Array, Array, Array], None]  # It takes steps, times and values.
    last_step: float = -math.inf  # A step before this one is a resume.


def leading(holds: Array) -> int:
    """Return how many of the first are true."""
    return len(holds) if holds.all() else int(holds.argmin())


def after(known: Iterable[float], values: Array) -> Array:
    return numpy.concatenate([numpy.fromiter(known, float), values])


def sorted_windows(values: Array, size: int, chosen: Array | slice = slice(None)) -> Array:
    # NumPy's own `sliding_window_view` takes longer over its checks than a few windows take to sort.
    windows: Array = numpy.ndarray((len(values) - size + 1, size), float, values, strides=values.strides * 2)
    return numpy.sort(windows[chosen])


class Merge(Generic[Role]):
    """Several series in the order of their times. The step breaks ties, since some logs give all points one time."""

    def __init__(
        self, columns: Sequence[tuple[Role, Series]], skimmer_of: Callable[[Role], Skimmer | None]
    ) -> None:
        self._columns, self._skimmer_of = columns, skimmer_of
        self._taken = [0] * len(columns)
        self._arrays: list[tuple[Array, Array, Array]] = []

    def single_points(self) -> Iterator[tuple[Role, int, float, float]]:
        """Yield the role, step, time and value of each point that could not be skimmed."""
        singles = MIN_SINGLES
        while left := sum(len(series) for _, series in self._columns) - sum(self._taken):
            # Where skimming keeps failing, it is tried ever less often.
            singles = MIN_SINGLES if left > MIN_STRETCH and self._skim() else 2 * singles
            parts = (self._part(index, singles) for index in range(len(self._columns)))
            for time, step, value, index in islice(heapq.merge(*parts, key=itemgetter(0, 1)), singles):
                self._taken[index] += 1
                yield self._columns[index][0], step, time, value

    def _part(self, index: int, count: int) -> Iterator[tuple[float, int, float, int]]:
        series, part = self._columns[index][1], slice(self._taken[index], self._taken[index] + count)
        return zip(series.times[part], series.steps[part], series.values[part], repeat(index), strict=False)

    def _skim(self) -> bool:
        """Skim all series up to the first point, in any of them, that needs a closer look."""
        self._arrays = self._arrays or [
            (numpy.asarray(each.steps), numpy.asarray(each.times, float), numpy.asarray(each.values, float))
            for _, each in self._columns
        ]
        skimmers = [self._skimmer_of(role) for role, _ in self._columns]
        rests = [
            [each[taken:] for each in arrays] for arrays, taken in zip(self._arrays, self._taken, strict=True)
        ]
        counts = [len(steps) for steps, _, _ in rests]
        # The series that stop a stretch soonest come first, so that the others need not be looked at past that.
        for index in sorted(range(len(rests)), key=lambda index: (skimmers[index] is not None, -index)):
            steps, times, values = (each[: counts[index]] for each in rests[index])
            calm = 0
            if (skimmer := skimmers[index]) and len(steps) and steps[0] >= skimmer.last_step:
                in_order = 1 + leading((steps[1:] > steps[:-1]) & (times[1:] >= times[:-1]))
                if usable := leading(abs(values[:in_order]) < LARGEST):
                    calm = skimmer.calm(values[:usable])
            if calm < len(steps):
                counts = [
                    _count_before(other[0][:count], other[1][:count], steps[calm], times[calm])
                    for other, count in zip(rests, counts, strict=True)
                ]
                counts[index] = min(counts[index], calm)
            if sum(counts) < MIN_STRETCH:
                return False
        for index, (skimmer, count) in enumerate(zip(skimmers, counts, strict=True)):
            if skimmer and count:
                skimmer.skim(*(each[:count] for each in rests[index]))
                self._taken[index] += count
        return True


def _count_before(steps: Array, times: Array, step: int, time: float) -> int:
    return leading((times < time) | ((times == time) & (steps < step)))
