"""What is read from the history. Each of these blocks."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from trainmon.model.lazy import Array, numpy
from trainmon.model.logs import RunFiles
from trainmon.model.point import Series
from trainmon.model.ranking import recent, standing_of
from trainmon.model.run_status import Notes, RunListItem, RunRow
from trainmon.monitor.options import Options
from trainmon.monitor.run.resources import Span
from trainmon.monitor.run.view import RunView
from trainmon.storage.records import Stored, build_run, decode, encode
from trainmon.storage.writes import POINT

Brief = TypeVar("Brief", bound=RunListItem)

MAX_TRIALS = 2000  # `trainmon status` looks through so many runs for a sweep's best trial.
MAX_BRIEFS = 100_000
MAX_GPU_POINTS = 600
WARM_UP_POINTS, MAX_WARM_UP_POINTS = 10_000, 100_000


class Listed(NamedTuple):
    id: str
    name: str
    has_record: bool
    is_current: bool  # It is live or has just ended, or its files are about to be read again.
    skipped_under: str | None
    files: RunFiles


def all_runs(db: sqlite3.Connection, since: float) -> list[Listed]:
    """The latest comes first. A run has just ended if that was after `since`."""
    columns = "key, name, record IS NOT NULL, live OR has_files OR updated > ?, skipped_under, files"
    rows = db.execute(f"SELECT {columns} FROM runs WHERE name != '' ORDER BY id DESC", (since,))
    return [
        Listed._make((*row, decode(files, type=RunFiles) if files else RunFiles())) for *row, files in rows
    ]


def stored_runs(db: sqlite3.Connection, keys: Iterable[str]) -> list[Stored]:
    query = "SELECT id, key, name, record FROM runs WHERE key = ? AND record IS NOT NULL"
    return [
        Stored(
            key,
            name,
            record,
            db.execute("SELECT record, about FROM pushers WHERE run = ?", (row,)).fetchall(),
        )
        for each in keys
        for row, key, name, record in db.execute(query, (each,)).fetchall()
    ]


def ids_by_name(db: sqlite3.Connection) -> dict[str, str]:
    """Each name has the run that changed last."""
    return dict(db.execute("SELECT name, key FROM runs WHERE length(record) AND name != '' ORDER BY updated"))


def recent_ids(db: sqlite3.Connection) -> list[str]:
    """Return the runs that changed last, and the winners of their sweeps."""
    return recent([*map(standing_of, Briefs(RunRow, Options()).latest(db, MAX_TRIALS))])


class Briefs(Generic[Brief]):
    """The stored runs in brief, for lists that are asked for every few seconds. Only changed ones are read again."""

    def __init__(self, kind: type[Brief], options: Options) -> None:
        self._kind, self._options = kind, options
        self._known: dict[tuple[str, str, float], Brief] = {}

    def latest(self, db: sqlite3.Connection, limit: int = MAX_BRIEFS) -> list[Brief]:
        query = "SELECT key, name, updated FROM runs WHERE length(brief) ORDER BY updated DESC LIMIT ?"
        with db:
            db.execute("BEGIN")  # No run is deleted between the two queries.
            rows = db.execute(query, (limit,)).fetchall()
            known = self._known = {row: self._known.get(row) or self._read(db, *row[:2]) for row in rows}
        return [*known.values()]

    def _read(self, db: sqlite3.Connection, key: str, name: str) -> Brief:
        brief = decode(
            db.execute("SELECT brief FROM runs WHERE key = ?", (key,)).fetchone()[0], type=self._kind
        )
        for stored in stored_runs(db, [key]) if brief.health is None else ():  # Release 0.1.0 stored less.
            brief = decode(encode(RunView(build_run(stored, self._options, 0.0)).row()), type=self._kind)
        return replace(brief, id=key, name=name)


def notes(db: sqlite3.Connection) -> dict[str, Notes]:
    rows = db.execute("SELECT key, notes FROM runs WHERE notes IS NOT NULL")
    return {key: decode(each, type=Notes) for key, each in rows}


def extra(db: sqlite3.Connection, name: str, kind: Any) -> Any:
    row = db.execute("SELECT value FROM extras WHERE name = ?", (name,)).fetchone()
    return decode(row[0], type=kind) if row else None


def series_of(db: sqlite3.Connection, key: str) -> dict[str, int]:
    """Return each tag's series, from the lowest rank that logs it."""
    query = "SELECT tag, series.id FROM series JOIN runs ON run = runs.id WHERE key = ? ORDER BY rank DESC"
    return dict(db.execute(query, (key,)))


def chunks(db: sqlite3.Connection, series: int) -> Iterator[bytes]:
    return (
        points
        for (points,) in db.execute("SELECT points FROM chunks WHERE series = ? ORDER BY id", (series,))
    )


def points(db: sqlite3.Connection, key: str, tag: str) -> Array:
    series = series_of(db, key).get(tag)
    return numpy.frombuffer(b"" if series is None else b"".join(chunks(db, series)), POINT)


def latest_points(
    db: sqlite3.Connection, key: str, tags: list[str], since: float, onset: int | None
) -> dict[str, Series]:
    """Return enough of the points since a time to show a detector the run's level before the step `onset`."""
    batch = {}
    for tag in tags:
        found = points(db, key, tag)[-MAX_WARM_UP_POINTS:]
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


def gpu_hours(db: sqlite3.Connection, since: float) -> list[dict[str, Any]]:
    """The user who has held the GPUs longest comes first."""
    rows = db.execute(
        "SELECT user, total(seconds * (activity = 'busy')) / 3600, total(seconds * (activity = 'idle')) / 3600 "
        "FROM gpu_time WHERE until > ? GROUP BY user ORDER BY total(seconds) DESC",
        (since,),
    )
    return [{"user": user, "busy_hours": busy, "idle_hours": idle} for user, busy, idle in rows]
