"""What is read from the history. Each of these blocks."""

import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
from msgspec.msgpack import decode

from trainmon.model.push_protocol import RunMetadata
from trainmon.monitor.run.view import RunListItem
from trainmon.storage.records import PusherRecord, RunRecord
from trainmon.storage.writes import POINT

MAX_GPU_POINTS = 600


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


def current_runs(db: sqlite3.Connection, since: float) -> list[Stored]:
    """Those that are live or have just ended, and those whose files are about to be read again."""
    names = db.execute("SELECT name FROM runs WHERE live OR has_files OR updated > ?", (since,)).fetchall()
    return [stored for (name,) in names if (stored := stored_run(db, name))]


def briefs(db: sqlite3.Connection, most: int) -> list[RunListItem]:
    rows = db.execute("SELECT brief FROM runs WHERE brief IS NOT NULL ORDER BY updated DESC LIMIT ?", (most,))
    return [decode(brief, type=RunListItem) for (brief,) in rows]


def notes(db: sqlite3.Connection) -> dict[str, RunMetadata]:
    rows = db.execute("SELECT name, notes FROM runs WHERE notes IS NOT NULL")
    return {name: decode(each, type=RunMetadata) for name, each in rows}


def extra(db: sqlite3.Connection, name: str, kind: Any) -> Any:
    row = db.execute("SELECT value FROM extras WHERE name = ?", (name,)).fetchone()
    return decode(row[0], type=kind) if row else None


def series_of(db: sqlite3.Connection, name: str) -> dict[str, int]:
    """By tag, each from the lowest rank that logs it."""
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


def gpu_readings(db: sqlite3.Connection, start: float, end: float) -> list[tuple[Any, ...]]:
    """UUID, time, temperature, utilisation, memory and power. Thinning keeps the highs of heat and memory."""
    width = max(1.0, (end - start) / MAX_GPU_POINTS)
    query = (
        "SELECT uuid, max(time), max(temperature), avg(utilization), max(memory_percent), avg(power) FROM gpu_readings "
        "WHERE time BETWEEN ? AND ? GROUP BY CAST(time / ? AS INTEGER), uuid ORDER BY 2"
    )
    return db.execute(query, (start, end, width)).fetchall()
