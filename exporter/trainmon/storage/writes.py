"""What is written to the history, and what is removed from it. The history's own thread runs these."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import sub
from statistics import fmean
from typing import NamedTuple

import numpy

from trainmon.model.gpu import GpuReading, GpuSnapshot
from trainmon.model.point import Series
from trainmon.storage import shelf

POLLS_PER_ROW = 5
MEMORY_JUMP = 5.0  # A change of so many percent gets a row at once, since a crash may follow.
Row = tuple[object, ...]
Figures = tuple[float | None, float | None, float | None, float | None]


def figures_of(reading: GpuReading) -> Figures:
    """Return the temperature, the utilisation, the memory in percent, and the power."""
    memory = reading.memory_share and 100 * reading.memory_share
    return reading.temperature_celsius, reading.utilization_percent, memory, reading.power_watts


class GpuRows:
    def __init__(self) -> None:
        self._waiting: defaultdict[str, list[tuple[float, Figures]]] = defaultdict(list)
        self._written_memory: dict[str, float] = {}
        self._polls = 0

    def add(self, snapshot: GpuSnapshot, now: float) -> list[Row]:
        """Return the rows that are complete."""
        rows: list[Row] = []
        self._polls += 1
        for gpu, reading in snapshot.readings.items():
            figures = figures_of(reading)
            memory = figures[2] or 0.0
            jumped = abs(memory - self._written_memory.get(gpu.uuid, memory)) >= MEMORY_JUMP
            if jumped:
                rows += self._merge(gpu.uuid)
            self._waiting[gpu.uuid].append((now, figures))
            if jumped or self._polls % POLLS_PER_ROW == 1:
                rows += self._merge(gpu.uuid)
                self._written_memory[gpu.uuid] = memory
        return rows

    def _merge(self, uuid: str) -> list[Row]:
        """Make the waiting readings one row, with the maxima of temperature and memory and the means of the others."""
        if not (waiting := self._waiting.pop(uuid, None)):
            return []
        columns = zip(*(figures for _, figures in waiting), strict=True)
        known = ([each for each in column if each is not None] for column in columns)
        merged = zip((max, fmean, max, fmean), known, strict=True)
        return [(waiting[-1][0], uuid, *(merge(column) if column else None for merge, column in merged))]  # type: ignore[operator]


POINT = numpy.dtype([("step", "<i8"), ("time", "<f8"), ("value", "<f8")])
CHUNK_BYTES = 3072  # A chunk grows until it nearly fills a page.
GPU_DAYS = 14
DAY = 86_400


def save_run(
    db: sqlite3.Connection, name: str, now: float, live: bool, has_files: bool, record: bytes, brief: bytes
) -> None:
    query = "UPDATE runs SET updated = ?, live = ?, has_files = ?, record = ?, brief = ? WHERE id = ?"
    db.execute(query, (now, live, has_files, record, brief, _run_id(db, name, now)))


def save_notes(db: sqlite3.Connection, name: str, now: float, notes: bytes) -> None:
    db.execute("UPDATE runs SET notes = ?, updated = ? WHERE id = ?", (notes, now, _run_id(db, name, now)))


def save_pusher(
    db: sqlite3.Connection, name: str, now: float, rank: int, record: bytes, about: bytes | None
) -> None:
    db.execute(
        "INSERT INTO pushers VALUES (?, ?, ?, ?) ON CONFLICT (run, rank) "
        "DO UPDATE SET record = excluded.record, about = coalesce(excluded.about, about)",
        (_run_id(db, name, now), rank, record, about),
    )


def keep_pushers(db: sqlite3.Connection, name: str, now: float, ranks: set[int]) -> None:
    run = _run_id(db, name, now)
    stored = db.execute("SELECT run, rank FROM pushers WHERE run = ?", (run,)).fetchall()
    db.executemany(
        "DELETE FROM pushers WHERE run = ? AND rank = ?", (row for row in stored if row[1] not in ranks)
    )


def save_points(db: sqlite3.Connection, name: str, now: float, rank: int, batch: Iterable[Series]) -> None:
    run = _run_id(db, name, now)
    newest = "SELECT max(id) FROM chunks WHERE series = series.id"
    known = db.execute(f"SELECT tag, id, ({newest}) FROM series WHERE run = ? AND rank = ?", (run, rank))
    tails = {tag: (series, chunk) for tag, series, chunk in known}
    for series in batch:
        if series.tag not in tails:
            added = db.execute("INSERT INTO series VALUES (NULL, ?, ?, ?)", (run, series.tag, rank))
            tails[series.tag] = (added.lastrowid, None)
        owner, chunk = tails[series.tag]
        points = as_array(series).tobytes()
        tail = db.execute(
            "SELECT points FROM chunks WHERE id = ? AND length(points) < ?",
            (chunk, CHUNK_BYTES - len(points)),
        ).fetchone()
        if tail:
            db.execute("UPDATE chunks SET points = ? WHERE id = ?", (tail[0] + points, chunk))
        else:
            db.execute("INSERT INTO chunks VALUES (NULL, ?, ?)", (owner, points))


def drop_points(db: sqlite3.Connection, name: str, rank: int) -> None:
    db.execute(
        "DELETE FROM series WHERE rank = ? AND run = (SELECT id FROM runs WHERE name = ?)", (rank, name)
    )


def as_array(series: Series) -> numpy.ndarray:
    points = numpy.empty(len(series), POINT)
    points["step"], points["time"], points["value"] = series.steps, series.times, series.values
    return points


def save_gpus(db: sqlite3.Connection, rows: Sequence[tuple[object, ...]]) -> None:
    db.executemany("INSERT OR REPLACE INTO gpu_readings VALUES (?, ?, ?, ?, ?, ?)", rows)


def save_extra(db: sqlite3.Connection, name: str, value: bytes) -> None:
    db.execute("INSERT OR REPLACE INTO extras VALUES (?, ?)", (name, value))


def move_run(db: sqlite3.Connection, old: str, new: str, notes: bytes | None) -> None:
    """Rename a run. If the new name is taken, that run gets its points, and these notes of them both."""
    ids = dict(db.execute("SELECT name, id FROM runs WHERE name IN (?, ?)", (old, new)))
    if old in ids and new in ids:
        same_series = "FROM series a JOIN series b USING (tag, rank) WHERE a.run = ? AND b.run = ?"
        pairs = db.execute(f"SELECT b.id, a.id {same_series}", (ids[old], ids[new])).fetchall()
        db.executemany("UPDATE chunks SET series = ? WHERE series = ?", pairs)
        db.execute("UPDATE OR IGNORE series SET run = ? WHERE run = ?", (ids[new], ids[old]))
        db.execute("DELETE FROM runs WHERE id = ?", (ids[old],))
    else:
        db.execute("UPDATE runs SET name = ? WHERE name = ?", (new, old))
    db.execute("UPDATE runs SET notes = coalesce(?, notes) WHERE name = ?", (notes, new))


def delete_run(db: sqlite3.Connection, name: str) -> None:
    db.execute("DELETE FROM runs WHERE name = ?", (name,))


class Trim(NamedTuple):
    """What tidying has removed."""

    expired: int  # These runs were too old. The others, and the points, had no room.
    runs: int
    points: int


def tidy(
    db: sqlite3.Connection, now: float, days: float, max_bytes: int, tell: Callable[[Trim], None]
) -> None:
    """Past the size, remove the shelf, then runs that are over, the oldest first, and only then live runs' points."""
    expired = db.execute(
        "DELETE FROM runs WHERE record IS NOT NULL AND updated < ?", (now - days * DAY,)
    ).rowcount
    db.execute("DELETE FROM gpu_readings WHERE time < ?", (now - min(days, GPU_DAYS) * DAY,))
    runs = points = 0
    if _used_bytes(db) > max_bytes:
        before = _counts(db)
        for removal in (
            f"DELETE {shelf.OWN_ROWS}",
            "DELETE FROM runs WHERE id = (SELECT id FROM runs WHERE NOT live AND record IS NOT NULL ORDER BY updated)",
            "DELETE FROM chunks WHERE id IN (SELECT id FROM chunks ORDER BY id LIMIT (SELECT count(*) / 50 + 1 FROM chunks))",
            "DELETE FROM gpu_readings WHERE time < (SELECT min(time) + 3600 FROM gpu_readings)",
        ):
            while _used_bytes(db) > max_bytes and db.execute(removal).rowcount:
                pass
        runs, points = map(sub, before, _counts(db))
    db.commit()
    tell(Trim(expired, runs, points))
    db.executescript("PRAGMA incremental_vacuum")


def _counts(db: sqlite3.Connection) -> tuple[int, int]:
    runs, size = db.execute(
        "SELECT (SELECT count(*) FROM runs), total(length(points)) FROM chunks"
    ).fetchone()
    return runs, int(size) // POINT.itemsize


def _used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {each}").fetchone()[0] for each in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def _run_id(db: sqlite3.Connection, name: str, now: float) -> int:
    row = db.execute("SELECT id FROM runs WHERE name = ?", (name,)).fetchone()
    return int(
        row[0]
        if row
        else db.execute("INSERT INTO runs (name, updated) VALUES (?, ?)", (name, now)).lastrowid or 0
    )
