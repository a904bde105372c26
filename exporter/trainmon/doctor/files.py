"""The directories and logs that the settings name."""

import contextlib
import glob
import os
import time
from collections.abc import Iterator
from pathlib import Path

from trainmon.doctor.verdict import Verdict
from trainmon.model.errors import SourceError
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.settings.options import Settings
from trainmon.sources.gpu.hpc_jobs import poll_jobs
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.logs.formats import is_log
from trainmon.sources.logs.tree import Tree

MAX_LISTED = 10
READING_SECONDS = 3.0
ACCESS_FIX = "let this user read it, or run trainmon as its owner (TRAINMON_USER under compose)"


def check_files(settings: Settings) -> Iterator[Verdict]:
    if not settings.logdir:
        yield Verdict("note", "no log directory is watched, so runs must push; name one with --logdir")
    for root in settings.logdir:
        yield from _log_directory(root)
    for pattern in settings.log:
        path = os.path.expanduser(pattern)
        found = set(filter(os.path.isfile, (path, *glob.glob(path, recursive=True))))
        if unreadable := sorted(each for each in found if not os.access(each, os.R_OK)):
            yield Verdict("problem", f"cannot read {unreadable[0]}; {ACCESS_FIX}")
        else:
            yield Verdict("ok" if found else "note", f"files that match --log {pattern}: {len(found)}")
    yield _data_directory(settings.data_dir.absolute())
    if jobs := settings.hpc_job_mapping_dir:
        yield Verdict("ok", f"job files in {jobs}: {len(next(poll_jobs(jobs)))}")


def _log_directory(root: Path) -> Iterator[Verdict]:
    tree = Tree(str(root))
    try:
        tree.scan(time.time())
    except FileNotFoundError:
        yield Verdict("problem", f"{root} does not exist; correct --logdir, or create it")
        return
    except OSError as error:
        yield Verdict("problem", f"cannot read {root}: {error.strerror}; {ACCESS_FIX}")
        return
    unreadable = sorted(
        {*tree.unreadable, *(file for file in tree.files if not os.access(root / file, os.R_OK))}
    )
    if unreadable:
        yield Verdict(
            "problem", f"a part of {root} cannot be read; {ACCESS_FIX}", tuple(unreadable[:MAX_LISTED])
        )
    if times := [state.modified for file, state in tree.files.items() if is_log(os.path.basename(file))]:
        newest = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(times)))
        yield Verdict("ok", f"log files in {root}: {len(times)}, last written {newest}")
    if runs := _newest_runs(root):
        yield Verdict("ok", f"the newest runs in {root}", runs)
    elif not (times or unreadable):
        yield Verdict("note", f"{root} holds no training logs yet; is it where the trainer writes?")


def _newest_runs(root: Path) -> tuple[str, ...]:
    """Say where the loss of each comes from."""
    monitor = Monitor(Options(), time.time())
    with contextlib.suppress(SourceError):  # What cannot be read has been named.
        for update in LogDirectory(root).poll(READING_SECONDS):
            monitor.ingest_logs(update, time.time())
    runs = sorted(monitor.views(), key=lambda run: -(run.last_progress or 0))[:MAX_LISTED]
    notes = ((run.name, run.loss_note) for run in runs)
    return tuple(f"{name}: {note.en if note else 'Several tags could be the loss.'}" for name, note in notes)


def _data_directory(path: Path) -> Verdict:
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK):
        return Verdict("ok", f"trainmon can keep its own files in {path}")
    return Verdict("problem", f"cannot write in {path}; choose another directory with --data-dir")
