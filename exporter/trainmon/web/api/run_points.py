"""A run's points, from the history or its files: thinned for a chart, or whole as CSV."""

import asyncio
import csv
import io
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainmon.model.lazy import Array, numpy
from trainmon.model.point import json_number
from trainmon.monitor.run.view import LogPoints, RunView
from trainmon.sources.logs.tail import Tail
from trainmon.sources.poller import in_thread
from trainmon.storage import reads
from trainmon.storage.history import History
from trainmon.storage.writes import POINT, as_array
from trainmon.web.api.file_points import (
    MAX_POINTS,
    FilePoints,
    Window,
    is_written_over,
    means_around,
    minmax_indices,
    read_new,
)

BUCKETS = 600
WIDEST_SMOOTHING = 0.05  # This share of the points in view is averaged on either side.
CACHE_SECONDS = 60.0
SAME_MOMENT = 5.0  # A point may be written to a file this many seconds after its push.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class View(NamedTuple):
    axis: str  # It is "step" or "time".
    start: float
    end: float
    smoothing: float  # It runs from 0 to 1.


class Curve(NamedTuple):
    points: Array
    left_out: int = 0  # There was no room for so many.
    timed: bool = True


class RunPoints:
    def __init__(self, history: History) -> None:
        self._history = history
        self._read: dict[object, tuple[float, FilePoints]] = {}  # The least recently seen come first.

    async def curve(self, run: RunView, tag: str, beside: str | None, view: View) -> dict[str, Any]:
        """`beside` is the tag whose steps the chart counts."""
        points, left_out, timed = await self._points(run, tag)
        placed = None
        # Pushes have one step for all their tags.
        if beside and timed and run.log_points and not run.rank_progress:
            placed = await in_thread(_on_steps_of, await self._points(run, beside), points)
        window = Window(tag, view.axis, view.start, view.end)
        if left_out and placed is None and len(window.cut(points)) < len(points):
            points, left_out, _ = await self._points(run, tag, window)
        thinned = await in_thread(_thinned, points if placed is None else placed, view)
        return thinned | {
            "count": thinned["count"] + left_out,
            "timed": timed,
            "placed_by_time": placed is not None,
        }

    async def _points(self, run: RunView, tag: str, window: Window | None = None) -> Curve:
        pushed = await self._history.read(reads.points, run.id, tag)
        if pushed is None:
            pushed = numpy.empty(0, POINT)
        log = next((each for each in run.log_points if tag in each.tags), None)
        if log is None or (len(pushed) and run.attempt == 1):
            return Curve(pushed)
        files = self._files_of(run, log, window)
        written = await in_thread(files.points, log, tag)
        if not len(pushed):
            return Curve(written, files.left_out[tag], tag not in files.untimed)
        before, after = _unpushed(written, pushed["time"][0], pushed["time"][-1])
        return Curve(numpy.concatenate([before, pushed, after]))

    def _release(self) -> None:
        """Drop the files that nobody has looked at for a while."""
        for name, (seen, _) in list(self._read.items()):
            crowded = (
                len(self._read) > 1 and sum(each.count for _, each in self._read.values()) > 2 * MAX_POINTS
            )
            if crowded or time.monotonic() - seen > CACHE_SECONDS:
                del self._read[name]

    def _files_of(self, run: RunView, log: LogPoints, window: Window | None) -> FilePoints:
        key = run.id, next(iter(log.files)), log.first_part, log.until, window
        _, files = self._read.pop(key, (0, FilePoints(window)))
        self._read[key] = time.monotonic(), files
        self._release()
        asyncio.get_running_loop().call_later(CACHE_SECONDS + 1, self._release)
        return files


def _unpushed(written: Array, first: float, last: float) -> list[Array]:
    """Return the written points from before and after those that were pushed, from `first` to `last`."""
    return [written[written["time"] < first - SAME_MOMENT], written[written["time"] > last + SAME_MOMENT]]


def _on_steps_of(beside: Curve, points: Array) -> Array | None:
    """Return the points at the steps that `beside` had reached at their times, if their own count something far slower."""
    lead = beside.points
    # An evaluation before the first step counts nothing yet.
    if not (beside.timed and len(lead) and len(points)) or points["time"][-1] < lead["time"][0]:
        return None
    reached = lead["step"][(numpy.searchsorted(lead["time"], points["time"], side="right") - 1).clip(min=0)]
    if not (reached // 2 > points["step"]).all():
        return None
    placed = points.copy()
    placed["step"] = reached
    return placed


def _thinned(points: Array, view: View) -> dict[str, Any]:
    inside = (points[view.axis] >= view.start) & (points[view.axis] <= view.end)
    count = int(inside.sum())
    if count < len(points):  # A neighbour on either side takes the line to the chart's edges.
        points = points[inside | numpy.append(inside[1:], False) | numpy.insert(inside[:-1], 0, False)]
    chosen = minmax_indices(points, BUCKETS)
    reach = int(numpy.ceil(view.smoothing**2 * WIDEST_SMOOTHING * len(points)))
    return {
        "count": count,
        "steps": points["step"][chosen].tolist(),
        "times": points["time"][chosen].tolist(),
        "values": [*map(json_number, points["value"][chosen].tolist())],
        "smoothed": [*map(json_number, means_around(points, chosen, reach).tolist())] if reach else None,
    }


def csv_pieces(db: sqlite3.Connection | None, run_id: str, logs: list[LogPoints]) -> Iterator[bytes]:
    """Yield every point. Pushes outrank files. Each piece may block."""
    yield "\ufefftag,step,time,value\r\n".encode()  # The mark tells Excel that it is UTF-8.
    spans: dict[str, tuple[float, float]] = {}
    for tag, series in sorted(reads.series_of(db, run_id).items()) if db else ():
        for chunk in reads.chunks(db, series) if db else ():
            points = numpy.frombuffer(chunk, POINT)
            spans[tag] = spans[tag][0] if tag in spans else points["time"][0], points["time"][-1]
            yield _rows(tag, points.tolist())
    earlier_tags: set[str] = set()
    for log in logs:
        for path, location in () if is_written_over(log) else log.files.values():
            for content, tagged in read_new(Tail(Path(path)), location, log):
                for tag, written in (each for each in tagged if each[0] not in earlier_tags):
                    for part in (
                        _unpushed(as_array(written), *spans[tag]) if tag in spans else [as_array(written)]
                    ):
                        yield _rows(tag, part.tolist(), timed=content.clock != "file")
        earlier_tags.update(log.tags)


def _rows(tag: str, points: Iterable[tuple[int, float, float]], *, timed: bool = True) -> bytes:
    cell = "'" + tag if tag.lstrip(" ").startswith(FORMULA_STARTS) else tag  # A spreadsheet would run it.
    text = io.StringIO()
    csv.writer(text).writerows(
        (cell, step, moment if timed else None, json_number(value)) for step, moment, value in points
    )
    return text.getvalue().encode(errors="replace")
