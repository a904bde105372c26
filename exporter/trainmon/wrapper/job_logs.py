"""Which log directories a job writes, by the process in a file's name or by who holds the file open."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePosixPath

import psutil

from trainmon.sources.logs.formats import is_log
from trainmon.sources.logs.layout import KERAS_SIDES, local_writer
from trainmon.sources.logs.tree import CHECKPOINT, SKIPPED

MAX_ENTRIES = 20_000  # of a search; a working directory may hold a data set
MAX_IN_A_FOLDER = 1000
CLOCK_SLACK = 2.0


class JobLogs:
    def __init__(self, named: Iterable[str], output_dir: str | None) -> None:
        """`named` are words of the command that may be directories. Call it just before the launch."""
        self._roots = [*named, "."]
        self._output_dir = output_dir and os.path.realpath(output_dir)
        self._since = time.time() - CLOCK_SLACK
        self._pids: set[int] = set()

    def find(self, processes: Iterable[psutil.Process], job_pid: int) -> list[str]:
        """No directory in the answer lies inside another."""
        files = []
        self._pids.add(job_pid)  # which may be gone already
        for process in processes:
            self._pids.add(process.pid)
            files += _written_by(process)
        roots = dict.fromkeys(os.path.realpath(root) for root in self._roots if os.path.isdir(root))
        for root in roots:
            files += [entry.path for entry in islice(_entries(root), MAX_ENTRIES) if self._is_ours(entry)]
        homes = {self._home(PurePosixPath(file).parent) for file in files}
        return sorted(str(home) for home in homes if homes.isdisjoint(home.parents))

    def _is_ours(self, entry: os.DirEntry[str]) -> bool:
        if not is_log(entry.name):
            return False
        if writer := local_writer(entry.name):
            return writer.pid in self._pids and writer.alive_at >= self._since
        with contextlib.suppress(OSError):  # the trainers' JSON logs name no process
            return os.path.dirname(entry.path) == self._output_dir and entry.stat().st_mtime >= self._since
        return False

    def _home(self, folder: PurePosixPath) -> PurePosixPath:
        if self._output_dir and folder.is_relative_to(self._output_dir):
            return PurePosixPath(self._output_dir) if folder.parent.name == "runs" else folder
        return folder.parent if folder.name in KERAS_SIDES else folder


def _written_by(process: psutil.Process) -> list[str]:
    with contextlib.suppress(psutil.Error):
        files = process.open_files()
        return [
            each.path
            for each in files
            if is_log(os.path.basename(each.path)) and getattr(each, "mode", "") != "r"
        ]
    return []


def _entries(root: str) -> Iterator[os.DirEntry[str]]:
    """The nearest first."""
    folders = deque([root])
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in islice(entries, MAX_IN_A_FOLDER):
                yield entry
                if entry.is_dir(follow_symlinks=False) and not (
                    SKIPPED.fullmatch(entry.name) or CHECKPOINT.fullmatch(entry.name)
                ):
                    folders.append(entry.path)
