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

from trainmon.model.logs import Place
from trainmon.monitor.blocking import in_thread
from trainmon.monitor.file_points import MOST_POINTS, FilePoints, read_new
from trainmon.monitor.history import reads
from trainmon.monitor.history.history import History
from trainmon.monitor.history.writes import POINT, as_array
from trainmon.monitor.run import Run
from trainmon.monitor.thinning import means_around, telling_indices
from trainmon.sources.logs.tail import Tail
from trainmon.web.run_json import number

BUCKETS = 600
WIDEST_SMOOTHING = 0.05  # of the points in view, on either side
CACHE_SECONDS = 60.0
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

    async def curve(self, run: Run, tag: str, view: View) -> dict[str, Any]:
        points = await self._history.read(reads.points, run.name, tag)
        if points is None or not len(points):
            files = dict(run.files.paths) if run.files else {}
            points = await in_thread(self._files_of(run.name).points, files, tag)
        return await in_thread(_thinned, points, view)

    def _release(self) -> None:
        """Lets go of the files that nobody has looked at for a while."""
        for name, (seen, _) in list(self._read.items()):
            crowded = (
                len(self._read) > 1 and sum(each.count for _, each in self._read.values()) > 2 * MOST_POINTS
            )
            if crowded or time.monotonic() - seen > CACHE_SECONDS:
                del self._read[name]

    def _files_of(self, name: str) -> FilePoints:
        _, files = self._read.pop(name, (0, FilePoints()))
        self._read[name] = time.monotonic(), files
        self._release()
        asyncio.get_running_loop().call_later(CACHE_SECONDS + 1, self._release)
        return files


def _thinned(points: numpy.ndarray, view: View) -> dict[str, Any]:
    inside = (points[view.axis] >= view.start) & (points[view.axis] <= view.end)
    count = int(inside.sum())
    if count < len(points):  # with a neighbour on either side, so that the line reaches the chart's edges
        points = points[inside | numpy.append(inside[1:], False) | numpy.insert(inside[:-1], 0, False)]
    chosen = telling_indices(points, BUCKETS)
    reach = int(numpy.ceil(view.smoothing**2 * WIDEST_SMOOTHING * len(points)))
    return {
        "count": count,
        "steps": points["step"][chosen].tolist(),
        "times": points["time"][chosen].tolist(),
        "values": [*map(number, points["value"][chosen].tolist())],
        "smoothed": [*map(number, means_around(points, chosen, reach).tolist())] if reach else None,
    }


def csv_pieces(db: sqlite3.Connection | None, name: str, files: Mapping[str, Place]) -> Iterator[bytes]:
    """Every point. Pushed tags outrank those of files. Each piece may block."""
    yield "\ufefftag,step,time,value\r\n".encode()  # the mark tells Excel that it is UTF-8
    pushed = reads.series_of(db, name) if db else {}
    for tag, series in sorted(pushed.items()):
        chunks = reads.chunks(db, series) if db else ()
        yield from (_rows(tag, numpy.frombuffer(chunk, POINT).tolist()) for chunk in chunks)
    for path, place in files.items():
        read = read_new(Tail(Path(path)), place)
        yield from (_rows(tag, as_array(series).tolist()) for tag, series in read if tag not in pushed)


def _rows(tag: str, points: Iterable[tuple[int, float, float]]) -> bytes:
    cell = "'" + tag if tag.lstrip(" ").startswith(FORMULA_STARTS) else tag  # or a spreadsheet would run it
    text = io.StringIO()
    csv.writer(text).writerows((cell, step, moment, number(value)) for step, moment, value in points)
    return text.getvalue().encode(errors="replace")
