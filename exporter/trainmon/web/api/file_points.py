"""A run's points, read again from its files when someone looks at it."""

import contextlib
import math
import threading
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainmon.model.lazy import Array, numpy
from trainmon.model.logs import ParsedBatch, RunLocation
from trainmon.model.point import Series
from trainmon.model.secrets import SECRET_METRIC
from trainmon.monitor.run.replay import is_same_value
from trainmon.monitor.run.view import LogPoints
from trainmon.sources.logs.tail import Tail
from trainmon.storage.writes import POINT, as_array


def minmax_indices(points: Array, buckets: int) -> Array:
    """Pick each bucket's minimum, maximum and first non-finite point, and the ends of each attempt."""
    count = len(points)
    if count <= 2 * buckets:
        return numpy.arange(count)
    width = -(-count // buckets)
    grid = numpy.pad(points["value"], (0, -count % width), mode="edge").reshape(-1, width)
    finite, starts = numpy.isfinite(grid), numpy.arange(0, count, width)
    lowest = numpy.where(finite, grid, numpy.inf).argmin(axis=1)
    highest = numpy.where(finite, grid, -numpy.inf).argmax(axis=1)
    invalid = (starts + finite.argmin(axis=1))[~finite.all(axis=1)]
    resumes = numpy.flatnonzero(numpy.diff(points["step"]) < 0)[:buckets]
    chosen = numpy.concatenate(
        [starts + lowest, starts + highest, invalid, resumes, resumes + 1, [0, count - 1]]
    )
    return numpy.unique(chosen.clip(max=count - 1))


def means_around(points: Array, indices: Array, reach: int) -> Array:
    """Return the mean of the finite values within `reach` points of each index, inside its own attempt."""
    values = points["value"]
    finite = numpy.isfinite(values)
    edges = numpy.concatenate([[0], numpy.flatnonzero(numpy.diff(points["step"]) < 0) + 1, [len(points)]])
    attempt = numpy.searchsorted(edges, indices, side="right")
    # The window is symmetric, or a falling curve would begin too low and end too high.
    reaches = numpy.minimum(reach, numpy.minimum(indices - edges[attempt - 1], edges[attempt] - 1 - indices))
    bounds = numpy.stack([indices - reaches, indices + reaches + 1], axis=1).ravel()
    # Each window is summed by itself: a running sum would lose all later values to one huge spike.
    with numpy.errstate(all="ignore"):
        sums = numpy.add.reduceat(numpy.append(numpy.where(finite, values, 0), 0), bounds)[::2]
        counts = numpy.diff(numpy.concatenate([[0], numpy.cumsum(finite)])[bounds].reshape(-1, 2)).ravel()
        return numpy.asarray(sums / counts)


MAX_POINTS = 2_000_000  # Past this many in a run, its longest curves are thinned.


def read_new(
    tail: Tail, location: RunLocation, log: LogPoints
) -> Iterator[tuple[ParsedBatch, list[tuple[str, Series]]]]:
    """Yield each batch, and the run's points in it under the run's tags."""
    tail.only = log.only
    with contextlib.suppress(OSError):  # The log source reports what cannot be read.
        for whole, _, _, first_part, *_ in tail.read():
            for part, content in enumerate(whole.trainings(), first_part):
                own = content.series if log.first_part <= part <= log.last_part else []
                if content.clock == "absolute" and (log.since or log.until < math.inf):
                    own = [each.head(bisect_right(each.times, log.until)) for each in own]
                    own = [each.tail(bisect_left(each.times, log.since)) for each in own]
                yield (
                    content,
                    [
                        (location.tag_prefix + each.tag + location.tag_suffix, each)
                        for each in own
                        if each and not SECRET_METRIC.search(each.tag)
                    ],
                )


def is_written_over(log: LogPoints) -> bool:
    """Whether a later job has replaced a run's files, so that their points would be that job's."""
    if log.last is None:
        return False
    tag, last = log.last
    batches = (
        tagged
        for file, location in log.files.values()
        for _, tagged in read_new(Tail(Path(file)), location, log)
    )
    points = (
        zip(each.steps, each.values, strict=True)
        for tagged in batches
        for name, each in tagged
        if name == tag
    )
    return not any(
        step == last.step and is_same_value(value, last.value) for each in points for step, value in each
    )


class Window(NamedTuple):
    """A part of one curve."""

    tag: str
    axis: str  # It is "step" or "time".
    start: float
    end: float

    def cut(self, points: Array) -> Array:
        along = points[self.axis]
        inside: Array = points[(along >= self.start) & (along <= self.end)]
        return inside


class FilePoints:
    """Its methods block."""

    def __init__(self, window: Window | None = None) -> None:
        """With a `window`, only that part of one curve is kept, so that it needs less thinning."""
        self._window = window
        self._lock = threading.Lock()
        self._clear()

    def _clear(self) -> None:
        self.count = 0
        self.left_out: Counter[str] = Counter()  # Thinning has cost each tag so many points.
        self.untimed: set[str] = set()  # The points of these tags have only the time of their file.
        self._tails: dict[str, Tail] = {}
        self._parts: defaultdict[str, list[Array]] = defaultdict(list)

    def points(self, log: LogPoints, tag: str) -> Array:
        with self._lock:
            if not self._tails or self._tails.keys() - log.files.keys() or not self._catch_up(log):
                self._clear()
                if not is_written_over(log):
                    self._catch_up(log)
            return self._whole(tag)

    def _catch_up(self, log: LogPoints) -> bool:
        """Return False if a file has been written again, so that the points from before are no longer its own."""
        for path, (file, location) in log.files.items():
            known = path in self._tails
            if not known:
                self._tails[path] = Tail(Path(file))
            elif self._tails[path].path != Path(file):
                self._tails[path].move_to(Path(file))
            for content, tagged in read_new(self._tails[path], location, log):
                if known and content.rewritten:
                    return False
                for name, series in tagged:
                    self._add(name, series)
                    if content.clock == "file":
                        self.untimed.add(name)
        return True

    def _add(self, tag: str, series: Series) -> None:
        if self._window and tag != self._window.tag:
            return
        points = self._window.cut(as_array(series)) if self._window else as_array(series)
        self._parts[tag].append(points)
        self.count += len(points)
        if self.count > MAX_POINTS:
            self._thin()

    def _whole(self, tag: str) -> Array:
        parts = self._parts.get(tag) or [numpy.empty(0, POINT)]
        if len(parts) > 1:
            parts[:] = [numpy.concatenate(parts)]
        return parts[0]

    def _thin(self) -> None:
        fair = MAX_POINTS // 2 // len(self._parts)
        for tag in self._parts:
            points = self._whole(tag)
            self._parts[tag] = [points[minmax_indices(points, max(1, fair // 2))]]
            self.left_out[tag] += len(points) - len(self._parts[tag][0])
        self.count = sum(len(parts[0]) for parts in self._parts.values())
