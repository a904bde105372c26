"""A run's points, from the history or its files: thinned for a chart, or whole as CSV."""

import asyncio
import csv
import io
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from trainmon.model.logs import RunLocation
from trainmon.monitor.run.run import Run
from trainmon.sources.logs.tail import Tail
from trainmon.sources.threads import in_thread
from trainmon.storage import reads
from trainmon.storage.history import History
from trainmon.storage.writes import POINT, as_array
from trainmon.web.api.downsample import means_around, minmax_indices
from trainmon.web.api.file_points import MAX_POINTS, FilePoints, read_new
from trainmon.web.api.run_json import number

BUCKETS = 600
WIDEST_SMOOTHING = 0.05  # of the points in view, on either side
CACHE_SECONDS = 60.0
SAME_MOMENT = 5.0  # seconds between a push and the writing of the same point to a file
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class View(NamedTuple):
    axis: str  # "step" or "time"
    start: float
    end: float
    smoothing: float  # 0 to 1


class RunPoints:
    def __init__(self, history: History) -> None:
        self._history = history
        self._read: dict[str, tuple[float, FilePoints]] = {}  # by run, the least recently seen first

    async def curve(self, run: Run, tag: str, beside: str | None, view: View) -> dict[str, Any]:
        """`beside` is the tag whose steps the chart counts."""
        points = await self._points(run, tag)
        placed = None
        if beside and run.files and not run.ranks:  # pushes have one step for all their tags
            placed = await in_thread(_on_steps_of, await self._points(run, beside), points)
        thinned = await in_thread(_thinned, points if placed is None else placed, view)
        return thinned | {"placed_by_time": placed is not None}

    async def _points(self, run: Run, tag: str) -> numpy.ndarray:
        pushed = await self._history.read(reads.points, run.name, tag)
        if pushed is None:
            pushed = numpy.empty(0, POINT)
        if not run.files or (len(pushed) and run.lifecycle.attempt == 1):
            return pushed
        written = await in_thread(self._files_of(run.name).points, dict(run.files.paths), tag)
        if not len(pushed):
            return written
        before, after = _unpushed(written, pushed["time"][0], pushed["time"][-1])
        return numpy.concatenate([before, pushed, after])

    def _release(self) -> None:
        """Lets go of the files that nobody has looked at for a while."""
        for name, (seen, _) in list(self._read.items()):
            crowded = (
                len(self._read) > 1 and sum(each.count for _, each in self._read.values()) > 2 * MAX_POINTS
            )
            if crowded or time.monotonic() - seen > CACHE_SECONDS:
                del self._read[name]

    def _files_of(self, name: str) -> FilePoints:
        _, files = self._read.pop(name, (0, FilePoints()))
        self._read[name] = time.monotonic(), files
        self._release()
        asyncio.get_running_loop().call_later(CACHE_SECONDS + 1, self._release)
        return files


def _unpushed(written: numpy.ndarray, first: float, last: float) -> list[numpy.ndarray]:
    """Of a tag that was pushed from `first` to `last`: the points of attempts before and after, which only wrote files."""
    return [written[written["time"] < first - SAME_MOMENT], written[written["time"] > last + SAME_MOMENT]]


def _on_steps_of(lead: numpy.ndarray, points: numpy.ndarray) -> numpy.ndarray | None:
    """The points at the steps that `lead` had reached at their times, if their own count something far slower."""
    if not (len(lead) and len(points)):
        return None
    reached = lead["step"][(numpy.searchsorted(lead["time"], points["time"], side="right") - 1).clip(min=0)]
    if not (reached // 2 > points["step"]).all():
        return None
    placed = points.copy()
    placed["step"] = reached
    return placed


def _thinned(points: numpy.ndarray, view: View) -> dict[str, Any]:
    inside = (points[view.axis] >= view.start) & (points[view.axis] <= view.end)
    count = int(inside.sum())
    if count < len(points):  # with a neighbour on either side, so that the line reaches the chart's edges
        points = points[inside | numpy.append(inside[1:], False) | numpy.insert(inside[:-1], 0, False)]
    chosen = minmax_indices(points, BUCKETS)
    reach = int(numpy.ceil(view.smoothing**2 * WIDEST_SMOOTHING * len(points)))
    return {
        "count": count,
        "steps": points["step"][chosen].tolist(),
        "times": points["time"][chosen].tolist(),
        "values": [*map(number, points["value"][chosen].tolist())],
        "smoothed": [*map(number, means_around(points, chosen, reach).tolist())] if reach else None,
    }


def csv_pieces(db: sqlite3.Connection | None, name: str, files: Mapping[str, RunLocation]) -> Iterator[bytes]:
    """Every point. Pushes outrank files. Each piece may block."""
    yield "\ufefftag,step,time,value\r\n".encode()  # the mark tells Excel that it is UTF-8
    spans: dict[str, tuple[float, float]] = {}
    for tag, series in sorted(reads.series_of(db, name).items()) if db else ():
        for chunk in reads.chunks(db, series) if db else ():
            points = numpy.frombuffer(chunk, POINT)
            spans[tag] = spans[tag][0] if tag in spans else points["time"][0], points["time"][-1]
            yield _rows(tag, points.tolist())
    for path, place in files.items():
        for tag, written in read_new(Tail(Path(path)), place):
            parts = _unpushed(as_array(written), *spans[tag]) if tag in spans else [as_array(written)]
            yield from (_rows(tag, part.tolist()) for part in parts)


def _rows(tag: str, points: Iterable[tuple[int, float, float]]) -> bytes:
    cell = "'" + tag if tag.lstrip(" ").startswith(FORMULA_STARTS) else tag  # or a spreadsheet would run it
    text = io.StringIO()
    csv.writer(text).writerows((cell, step, moment, number(value)) for step, moment, value in points)
    return text.getvalue().encode(errors="replace")
