"""The files into which a shell script redirects its programs.

A script collects their exit statuses itself, so only these files can tell of a crash that it has passed over.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Iterable

import psutil

from trainmon.wrapper.console import RECENT_BYTES, Console
from trainmon.wrapper.outcome import is_shell
from trainmon.wrapper.output_file import OutputFile, has_other_writers, identity, is_appended_to, output_paths

MAX_PROGRAMS = 16


class Redirects:
    def __init__(self, read_already: Collection[tuple[int, int]]) -> None:
        """`read_already` identifies the files of the command's own output."""
        self._read_already = read_already
        # Each program's files have the offsets at which its output begins.
        self._programs: dict[tuple[str, ...], dict[str, int]] = {}

    def look(self, processes: Iterable[psutil.Process]) -> None:
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                links = {os.readlink(each): each for each in output_paths(process.pid) if self._is_new(each)}
                if links and tuple(links) not in self._programs and _is_started_by_a_script(process):
                    self._programs[tuple(links)] = {
                        file: os.stat(link).st_size if is_appended_to(link) else 0
                        for file, link in links.items()
                        if not has_other_writers(os.stat(link))
                    }
        for files in list(self._programs)[:-MAX_PROGRAMS]:
            del self._programs[files]

    def last_training(self, *, or_any: bool) -> Console | None:
        """Return the last output that has a loss curve. With `or_any`, the last of all does if none has."""
        latest = None
        for starts in sorted(self._programs.copy().values(), key=_written_at, reverse=True):
            console = _end_of(starts)
            if console.take_metrics(last=True).series:
                return console
            latest = latest or console
        return latest if or_any else None

    def _is_new(self, link: str) -> bool:
        file = os.stat(link)
        return stat.S_ISREG(file.st_mode) and identity(file) not in self._read_already


def _is_started_by_a_script(process: psutil.Process) -> bool:
    """A program's own helpers keep logs too, and it knows best whether their errors matter."""
    parent = process.ppid()
    return parent == os.getpid() or is_shell(psutil.Process(parent).cmdline() or [""])


def _written_at(files: Iterable[str]) -> float:
    with contextlib.suppress(OSError):
        return max(map(os.path.getmtime, files), default=0.0)
    return 0.0


def _end_of(starts: dict[str, int]) -> Console:
    console = Console()
    for path, start in starts.items():
        with contextlib.suppress(OSError):
            file = OutputFile(path)
            console.feed(file.read(max(start, file.size() - RECENT_BYTES), RECENT_BYTES))
    return console
