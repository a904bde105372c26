"""The history file: its format, and who may open it."""

import fcntl
import os
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from trainmon.model.errors import SourceError

FILE_NAME = "history.sqlite"
# Each script upgrades a file by one format. Released ones are never edited.
MIGRATIONS = (
    """
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, updated REAL NOT NULL,
        live INTEGER NOT NULL DEFAULT 0, has_files INTEGER NOT NULL DEFAULT 0, record BLOB, brief BLOB, notes BLOB
    );
    CREATE TABLE pushers (
        run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, rank INTEGER NOT NULL, record BLOB NOT NULL, about BLOB,
        PRIMARY KEY (run, rank)
    );
    CREATE TABLE series (
        id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
        tag TEXT NOT NULL, rank INTEGER NOT NULL, UNIQUE (run, tag, rank)
    );
    CREATE TABLE chunks (
        id INTEGER PRIMARY KEY, series INTEGER NOT NULL REFERENCES series ON DELETE CASCADE, points BLOB NOT NULL
    );
    CREATE INDEX chunks_of_series ON chunks (series);
    CREATE TABLE gpu_readings (
        time REAL NOT NULL, uuid TEXT NOT NULL, temperature REAL, utilization REAL, memory_percent REAL, power REAL,
        PRIMARY KEY (time, uuid)
    ) WITHOUT ROWID;
    CREATE TABLE extras (name TEXT PRIMARY KEY, value BLOB NOT NULL);
    """,
)
FORMAT = len(MIGRATIONS)


class Refused(SourceError):
    """The file is locked or too new. Running without it would hide that."""


def open_for_writing(path: Path, cleanup: ExitStack) -> sqlite3.Connection:
    """Lock, open and migrate the file. Raise OSError or sqlite3.Error if the disk fails."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    lock = cleanup.enter_context(path.with_suffix(".lock").open("a"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refused(
            f"{path} is in use by another trainmon. Stop that one, or choose another --data-dir."
        ) from None
    found = _format_of(path)
    if found > FORMAT:
        raise Refused(
            f"{path} has format {found}, and this trainmon knows up to {FORMAT}. Upgrade it, or choose another --data-dir."
        )
    path.touch(mode=0o600)  # It holds settings and log lines.
    connection = cleanup.enter_context(closing(sqlite3.connect(path)))
    # NORMAL survives a kill; a power cut may cost the last moments, and never the file.
    pragmas = "auto_vacuum = INCREMENTAL", "journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"
    for pragma in (*pragmas, f"journal_size_limit = {2**23}"):
        connection.execute(f"PRAGMA {pragma}")
    for number, script in enumerate(MIGRATIONS[found:], found + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
    return connection


def open_for_reading(path: Path) -> closing[sqlite3.Connection]:
    # If there is no WAL file, SQLite makes one even to read, which a read-only directory does not allow.
    frozen = not (os.access(path.parent, os.W_OK) or path.with_name(f"{path.name}-wal").exists())
    address = f"{path.absolute().as_uri()}?mode=ro&immutable={frozen:d}"
    return closing(sqlite3.connect(address, uri=True, check_same_thread=False))


def is_readable(path: Path) -> bool:
    with suppress(OSError, sqlite3.Error):
        return _format_of(path) == FORMAT
    return False


def is_damage(error: Exception) -> bool:
    return type(error) is sqlite3.DatabaseError  # SQLite's other errors have subclasses.


def quarantine(path: Path) -> Path:
    """Rename a damaged file and keep it, since `sqlite3 FILE .recover` may save most of it."""
    kept = path.with_name(f"{path.stem}-damaged-{time.time():.0f}{path.suffix}")
    for ending in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.rename(f"{path}{ending}", f"{kept}{ending}")
    return kept


def _format_of(path: Path) -> int:
    if not path.exists():
        return 0
    with open_for_reading(path) as connection:
        return int(connection.execute("PRAGMA user_version").fetchone()[0])
