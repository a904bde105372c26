"""The shelf in the history, so that the next start need not read old runs again. It is only a cache."""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from msgspec import DecodeError
from msgspec.msgpack import decode, encode

from trainmon.model.run_status import RunListItem, RunRow
from trainmon.model.shelf import ShelvedRun

PREFIX = "shelf:"
OWN_ROWS = f"FROM extras WHERE name GLOB '{PREFIX}*'"
NAMES = f"SELECT substr(name, {len(PREFIX) + 1}) {OWN_ROWS}"


@dataclass
class Entry:
    settings: str  # Under other settings or in another release, the same files may come to something else.
    run: ShelvedRun
    row: RunListItem


@dataclass
class WholeEntry:
    row: RunRow


def save(db: sqlite3.Connection, settings: str, shelved: Iterable[tuple[ShelvedRun, RunRow]]) -> None:
    rows = []
    for run, row in shelved:
        with suppress(UnicodeEncodeError):  # A run whose file has such a name is read at each start.
            rows.append((PREFIX + run.name, encode(Entry(settings, run, row))))
    db.executemany("INSERT OR REPLACE INTO extras VALUES (?, ?)", rows)


def discard(db: sqlite3.Connection, names: Iterable[str]) -> None:
    db.executemany("DELETE FROM extras WHERE name = ?", ((PREFIX + name,) for name in names))


def entries(db: sqlite3.Connection, settings: str) -> tuple[list[Entry], list[str]]:
    """Return those that hold under these settings, and the names of the others."""
    valid, outdated = [], []
    for name, value in db.execute(f"SELECT name, value {OWN_ROWS}"):
        with suppress(DecodeError):
            if (entry := decode(value, type=Entry)).settings == settings:
                valid.append(entry)
                continue
        outdated.append(name.removeprefix(PREFIX))
    return valid, outdated


def rows(db: sqlite3.Connection) -> dict[str, RunRow]:
    found = (decode(value, type=WholeEntry).row for (value,) in db.execute(f"SELECT value {OWN_ROWS}"))
    return {row.name: row for row in found}
