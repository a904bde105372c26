"""The stored runs in brief, for lists and tables that are asked for every few seconds."""

import sqlite3
from dataclasses import replace
from typing import Generic, TypeVar

from msgspec.msgpack import decode, encode

from trainmon.model.run_status import RunListItem
from trainmon.monitor.options import Options
from trainmon.monitor.run.view import RunView
from trainmon.storage import reads
from trainmon.storage.recorder import build_run

Brief = TypeVar("Brief", bound=RunListItem)

MAX_RUNS = 20_000


class Briefs(Generic[Brief]):
    """Only the runs that have changed are read again."""

    def __init__(self, kind: type[Brief], options: Options) -> None:
        self._kind, self._options = kind, options
        self._known: dict[tuple[str, float], Brief | None] = {}

    def latest(self, db: sqlite3.Connection) -> list[Brief]:
        keys = reads.latest_runs(db, MAX_RUNS)
        known = self._known = {key: self._known.get(key) or self._read(db, key[0]) for key in keys}
        return [*filter(None, known.values())]

    def _read(self, db: sqlite3.Connection, name: str) -> Brief | None:
        if (stored := reads.brief(db, name)) is None:
            return None
        brief = decode(stored, type=self._kind)
        if brief.health is None and (run := reads.stored_run(db, name)):  # Release 0.1.0 stored less.
            brief = decode(encode(RunView(build_run(run, self._options)).row()), type=self._kind)
        return replace(brief, name=name)
