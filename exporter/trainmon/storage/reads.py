"""What is read from the history. Each of these blocks."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
from msgspec.msgpack import decode

from trainmon.model.point import Series
from trainmon.model.push_protocol import RunMetadata
from trainmon.model.run_status import Notes
from trainmon.monitor.run.resources import Span
from trainmon.storage import shelf
from trainmon.storage.records import PusherRecord, RunRecord
from trainmon.storage.writes import POINT

MAX_GPU_POINTS = 600
WARM_UP_POINTS, MAX_WARM_UP_POINTS = 10_000, 100_000


class Stored(NamedTuple):
    name: str
    record: RunRecord
    pushers: list[PusherRecord]


def stored_run(db: sqlite3.Connection, name: str) -> Stored | None:
    row = db.execute("SELECT id, record FROM runs WHERE name = ? AND record IS NOT NULL", (name,)).fetchone()
    if row is None:
        return None
    pushers = []
    for record, about in db.execute("SELECT record, about FROM pushers WHERE run = ?", (row[0],)):
        pushers.append(pusher := decode(record, type=PusherRecord))
        pusher.details = replace(pusher.details, about=decode(about, type=RunMetadata) if about else None)
    return Stored(name, decode(row[1], type=RunRecord), pushers)


def stored_runs(db: sqlite3.Connection, names: Iterable[str]) -> list[Stored]:
    return [stored for name in names if (stored := stored_run(db, name))]


def names(db: sqlite3.Connection) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM runs")}


def current_names(db: sqlite3.Connection, since: float) -> list[str]:
    """Return the runs that are live or have just ended, and those whose files are about to be read again."""
    current = "SELECT name FROM runs WHERE live OR has_files OR updated > ?"
    return [name for (name,) in db.execute(f"{current} EXCEPT {shelf.NAMES}", (since,))]


def latest_runs(db: sqlite3.Connection, limit: int) -> list[tuple[str, float]]:
    """Return the names of the runs that changed last, and when they did."""
    query = "SELECT name, updated FROM runs WHERE length(record) ORDER BY updated DESC LIMIT ?"
    return db.execute(query, (limit,)).fetchall()


def brief(db: sqlite3.Connection, name: str) -> bytes | None:
    row = db.execute("SELECT brief FROM runs WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def notes(db: sqlite3.Connection) -> dict[str, Notes]:
    rows = db.execute("SELECT name, notes FROM runs WHERE notes IS NOT NULL")
    return {name: decode(each, type=Notes) for name, each in rows}


def extra(db: sqlite3.Connection, name: str, kind: Any) -> Any:
    row = db.execute("SELECT value FROM extras WHERE name = ?", (name,)).fetchone()
    return decode(row[0], type=kind) if row else None


def series_of(db: sqlite3.Connection, name: str) -> dict[str, int]:
    """Return each tag's series, from the lowest rank that logs it."""
    query = "SELECT tag, series.id FROM series JOIN runs ON run = runs.id WHERE name = ? ORDER BY rank DESC"
    return dict(db.execute(query, (name,)))


def chunks(db: sqlite3.Connection, series: int) -> Iterator[bytes]:
    return (
        points
        for (points,) in db.execute("SELECT points FROM chunks WHERE series = ? ORDER BY id", (series,))
    )


def points(db: sqlite3.Connection, name: str, tag: str) -> numpy.ndarray:
    series = series_of(db, name).get(tag)
    return numpy.frombuffer(b"" if series is None else b"".join(chunks(db, series)), POINT)


def latest_points(
    db: sqlite3.Connection, name: str, tags: list[str], since: float, onset: int | None
) -> dict[str, Series]:
    """Return enough of the points since a time to show a detector the run's level before the step `onset`."""
    batch = {}
    for tag in tags:
        found = points(db, name, tag)[-MAX_WARM_UP_POINTS:]
        found = found[found["time"] >= since]
        troubled = 0 if onset is None else int((found["step"] >= onset).sum())
        if len(found := found[-WARM_UP_POINTS - troubled :]):
            batch[tag] = Series(tag, *(found[column].tolist() for column in ("step", "time", "value")))
    return batch


def gpu_readings(db: sqlite3.Connection, spans: Sequence[Span]) -> list[tuple[Any, ...]]:
    """Return UUID, time, temperature, utilisation, memory and power. A span with no UUID is of all GPUs."""
    width = max(1.0, (max(each.end for each in spans) - min(each.start for each in spans)) / MAX_GPU_POINTS)
    query = (
        "SELECT uuid, max(time), max(temperature), avg(utilization), max(memory_percent), avg(power) FROM gpu_readings "
        "WHERE ? IN (uuid, '') AND time BETWEEN ? AND ? GROUP BY CAST(time / ? AS INTEGER), uuid"
    )
    rows = {
        row[:2]: row for each in spans for row in db.execute(query, (each.uuid, each.start, each.end, width))
    }
    return sorted(rows.values(), key=lambda row: row[1])
