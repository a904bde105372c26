"""The history file: who may open it, and how."""

import fcntl
import os
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from trainmon.model.errors import SourceError
from trainmon.storage.migrations import FORMAT, migrate

FILE_NAME = "history.sqlite"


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
    pragmas = "auto_vacuum = INCREMENTAL", "journal_mode = WAL", "synchronous = NORMAL"
    for pragma in (*pragmas, f"journal_size_limit = {2**23}"):
        connection.execute(f"PRAGMA {pragma}")
    migrate(connection, found)
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def open_for_reading(path: Path) -> closing[sqlite3.Connection]:
    """A file of an earlier format is upgraded in memory, since it may be in use."""
    with ExitStack() as cleanup:
        connection = cleanup.enter_context(closing(_connect(path)))
        if (found := _version(connection)) >= FORMAT:
            cleanup.pop_all()
            return closing(connection)
        connection.backup(copy := sqlite3.connect(":memory:", check_same_thread=False))
    migrate(copy, found)
    return closing(copy)


def _connect(path: Path) -> sqlite3.Connection:
    # If there is no WAL file, SQLite makes one even to read, which a read-only directory does not allow.
    frozen = not (os.access(path.parent, os.W_OK) or path.with_name(f"{path.name}-wal").exists())
    address = f"{path.absolute().as_uri()}?mode=ro&immutable={frozen:d}"
    return sqlite3.connect(address, uri=True, check_same_thread=False)


def is_readable(path: Path) -> bool:
    with suppress(OSError, sqlite3.Error):
        return _format_of(path) in range(1, FORMAT + 1)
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
    with closing(_connect(path)) as connection:
        return _version(connection)


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
