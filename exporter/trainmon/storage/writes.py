"""What is written to the history, and what is removed from it. The history's own thread runs these."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import sub
from statistics import fmean
from typing import NamedTuple

from msgspec.msgpack import encode

from trainmon.model.gpu import GpuReading, GpuSnapshot
from trainmon.model.lazy import Array, numpy
from trainmon.model.point import Series
from trainmon.model.run_status import Notes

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

    def rest(self) -> list[Row]:
        return [row for uuid in [*self._waiting] for row in self._merge(uuid)]

    def _merge(self, uuid: str) -> list[Row]:
        """Make the waiting readings one row, with the maxima of temperature and memory and the means of the others."""
        if not (waiting := self._waiting.pop(uuid, None)):
            return []
        columns = zip(*(figures for _, figures in waiting), strict=True)
        known = ([each for each in column if each is not None] for column in columns)
        merged = zip((max, fmean, max, fmean), known, strict=True)
        return [(waiting[-1][0], uuid, *(merge(column) if column else None for merge, column in merged))]  # type: ignore[operator]


POINT = [("step", "<i8"), ("time", "<f8"), ("value", "<f8")]
POINT_BYTES = 24
CHUNK_BYTES = 3072  # A chunk grows until it nearly fills a page.
GPU_DAYS = 14
GPU_TIME_SECONDS = 300  # The users' time on the GPUs is summed over stretches of this length.
DAY = 86_400


class RunColumns(NamedTuple):
    name: str
    updated: float
    live: bool
    has_files: bool  # Its logs will be read again, so it is restored at every start, and does not expire.
    skipped_under: str | None  # With these settings, its logs need not be read while they keep their times.
    files: bytes
    brief: bytes
    record: bytes


def save_run(db: sqlite3.Connection, key: str, columns: RunColumns) -> None:
    assignments = ", ".join(f"{name} = ?" for name in columns._fields)
    db.execute(f"UPDATE runs SET {assignments} WHERE id = ?", (*columns, _row_of(db, key)))


def rename_run(db: sqlite3.Connection, key: str, name: str) -> None:
    db.execute("UPDATE runs SET name = ? WHERE key = ?", (name, key))


def save_notes(db: sqlite3.Connection, key: str, notes: Notes) -> None:
    is_typed = bool(notes.title or notes.tags or notes.description)
    db.execute(
        "UPDATE runs SET notes = ?, has_typed_notes = ? WHERE id = ?",
        (encode(notes), is_typed, _row_of(db, key)),
    )


def save_pusher(db: sqlite3.Connection, key: str, rank: int, record: bytes, about: bytes | None) -> None:
    db.execute(
        "INSERT INTO pushers VALUES (?, ?, ?, ?) ON CONFLICT (run, rank) "
        "DO UPDATE SET record = excluded.record, about = coalesce(excluded.about, about)",
        (_row_of(db, key), rank, record, about),
    )


def keep_pushers(db: sqlite3.Connection, key: str, ranks: set[int]) -> None:
    run = _row_of(db, key)
    stored = db.execute("SELECT run, rank FROM pushers WHERE run = ?", (run,)).fetchall()
    db.executemany(
        "DELETE FROM pushers WHERE run = ? AND rank = ?", (row for row in stored if row[1] not in ranks)
    )


def save_points(db: sqlite3.Connection, key: str, rank: int, batch: Iterable[Series]) -> None:
    run = _row_of(db, key)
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


def drop_points(db: sqlite3.Connection, key: str, rank: int) -> None:
    db.execute("DELETE FROM series WHERE rank = ? AND run = (SELECT id FROM runs WHERE key = ?)", (rank, key))


def as_array(series: Series) -> Array:
    points = numpy.empty(len(series), POINT)
    points["step"], points["time"], points["value"] = series.steps, series.times, series.values
    return points


def save_gpus(db: sqlite3.Connection, rows: Sequence[tuple[object, ...]]) -> None:
    db.executemany("INSERT OR REPLACE INTO gpu_readings VALUES (?, ?, ?, ?, ?, ?)", rows)


def add_gpu_time(db: sqlite3.Connection, now: float, rows: Sequence[tuple[str, str, float]]) -> None:
    """Each row is a user, an activity and its seconds."""
    db.executemany(
        "INSERT INTO gpu_time VALUES (?, ?, ?, ?) ON CONFLICT (until, user, activity) "
        "DO UPDATE SET seconds = seconds + excluded.seconds",
        (((now // GPU_TIME_SECONDS + 1) * GPU_TIME_SECONDS, *row) for row in rows),
    )


def save_extra(db: sqlite3.Connection, name: str, value: bytes) -> None:
    db.execute("INSERT OR REPLACE INTO extras VALUES (?, ?)", (name, value))


def delete_run(db: sqlite3.Connection, key: str, heir: str | None = None) -> None:
    """The run with the id `heir` gets the deleted run's points."""
    if heir:
        rows = _row_of(db, key), _row_of(db, heir)
        same_series = "FROM series a JOIN series b USING (tag, rank) WHERE a.run = ? AND b.run = ?"
        pairs = db.execute(f"SELECT b.id, a.id {same_series}", rows).fetchall()
        db.executemany("UPDATE chunks SET series = ? WHERE series = ?", pairs)
        db.execute("UPDATE OR IGNORE series SET run = ? WHERE run = ?", rows[::-1])
    db.execute("DELETE FROM runs WHERE key = ?", (key,))


class Trim(NamedTuple):
    """What tidying has removed."""

    expired: int  # These runs were too old. The others, and the points, had no room.
    runs: int
    points: int


def tidy(
    db: sqlite3.Connection, now: float, days: float, max_bytes: int, tell: Callable[[Trim], None]
) -> None:
    """Past the size, remove runs that are over, the oldest first, and then points. A run with typed notes stays."""
    expired = db.execute(
        "DELETE FROM runs WHERE NOT (has_typed_notes OR has_files) AND updated < ?", (now - days * DAY,)
    ).rowcount
    db.execute("DELETE FROM gpu_readings WHERE time < ?", (now - min(days, GPU_DAYS) * DAY,))
    db.execute("DELETE FROM gpu_time WHERE until < ?", (now - days * DAY,))
    runs = points = 0
    if _used_bytes(db) > max_bytes:
        before = _counts(db)
        for removal in (
            "DELETE FROM runs WHERE id = (SELECT id FROM runs WHERE NOT (live OR has_typed_notes) AND record IS NOT NULL"
            " ORDER BY skipped_under IS NOT NULL, updated)",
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
    return runs, int(size) // POINT_BYTES


def _used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {each}").fetchone()[0] for each in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def _row_of(db: sqlite3.Connection, key: str) -> int:
    """A run's points may be written though the run itself was not, as after a full disk."""
    db.execute("INSERT OR IGNORE INTO runs (key, name, updated) VALUES (?, '', ?)", (key, time.time()))
    return int(db.execute("SELECT id FROM runs WHERE key = ?", (key,)).fetchone()[0])
