"""The histories that `trainmon run` writes when it watches alone, each in a folder of its own.

No two processes share a file, so any number may run, and an exporter may start at any time. The exporter copies
each history into its own once the writer has let go of it, and then deletes the folder.
"""

import fcntl
import shutil
import sqlite3
import time
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from trainmon.model.run import base_name
from trainmon.model.run_status import Notes
from trainmon.storage import reads
from trainmon.storage.database import FILE_NAME, is_readable, open_for_reading, open_for_writing
from trainmon.storage.history import FAULTS
from trainmon.storage.records import Stored
from trainmon.storage.writes import DAY, save_gpus

FOLDER = "lone-runs"
ADDRESS = "address"
# An exporter that sends to chats keeps what it has told them, and what they have yet to take, under these names.
ANNOUNCED, WAITING = "announced", "waiting"


def folder_name() -> str:
    """The names sort by age, also within one second, since their order numbers the runs that share a name."""
    return f"{time.time():.6f}-{uuid.uuid4().hex[:8]}"


def new_folder(data_dir: Path, days: float, name: str) -> Path:
    """Also remove the old ones, since an exporter may never come."""
    with suppress(OSError):  # The history reports a directory that cannot be written.
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in released(data_dir):
            if path.stat().st_mtime < time.time() - days * DAY:
                discard(path)
    return data_dir / FOLDER / name


def leave_address(folder: Path, url: str) -> None:
    """Tell `trainmon status` where to ask, since a run that is watched alone has a port of its own."""
    with suppress(OSError):
        (folder / ADDRESS).write_text(url)


def address_of(history: Path) -> str | None:
    with suppress(OSError):
        return (history.parent / ADDRESS).read_text()
    return None


def histories(data_dir: Path) -> list[Path]:
    """Return all of them, the oldest first."""
    return sorted((data_dir / FOLDER).glob(f"*/{FILE_NAME}"))


def is_in_use(history: Path) -> bool:
    try:
        with history.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def released(data_dir: Path) -> list[Path]:
    return [path for path in histories(data_dir) if not is_in_use(path) and is_readable(path)]


def names_beside(folder: Path) -> Counter[str]:
    """Count the runs of each name in the other histories. The next exporter will number them before this one's."""
    data_dir, counts = folder.parent.parent, Counter[str]()
    for path in {data_dir / FILE_NAME, *histories(data_dir)} - {folder / FILE_NAME}:
        with suppress(*FAULTS), open_for_reading(path) as db:
            counts.update(map(base_name, reads.ids_by_name(db)))
    return counts


def runs_in(path: Path) -> tuple[list[Stored], dict[str, Notes], bool]:
    """Return its runs and their notes, and whether their messages were sent. An earlier format is upgraded first."""
    with ExitStack() as cleanup:
        db = open_for_writing(path, cleanup)
        waiting = reads.extra(db, WAITING, dict[str, list[object]]) or {}
        announced = reads.extra(db, ANNOUNCED, list[object]) is not None and not any(waiting.values())
        return reads.stored_runs(db, [each.id for each in reads.all_runs(db, 0)]), reads.notes(db), announced


def copy_points(db: sqlite3.Connection, path: Path, old: str, new: str) -> None:
    """Add a run's points to the run `new`, which has been saved."""
    (run,) = db.execute("SELECT id FROM runs WHERE key = ?", (new,)).fetchone()
    with open_for_reading(path) as source:
        query = "SELECT series.id, tag, rank FROM series JOIN runs ON run = runs.id WHERE key = ?"
        for series, tag, rank in source.execute(query, (old,)):
            copy = db.execute("INSERT INTO series VALUES (NULL, ?, ?, ?)", (run, tag, rank)).lastrowid
            chunks = ((copy, points) for points in reads.chunks(source, series))
            db.executemany("INSERT INTO chunks VALUES (NULL, ?, ?)", chunks)


def copy_gpu_readings(db: sqlite3.Connection, path: Path) -> None:
    with open_for_reading(path) as source:
        save_gpus(db, source.execute("SELECT * FROM gpu_readings").fetchall())


def discard(path: Path) -> None:
    shutil.rmtree(path.parent, ignore_errors=True)
