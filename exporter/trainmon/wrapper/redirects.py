"""The files into which a shell script redirects its programs.

A script collects their exit statuses itself, so only these files can tell of a crash that it has passed over.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import psutil

from trainmon.wrapper.console import RECENT_BYTES, Console
from trainmon.wrapper.outcome import is_error_of, is_shell
from trainmon.wrapper.reader import OutputFile, has_other_writers, identity, is_appended_to, output_paths

MAX_PROGRAMS = 32


class Program(NamedTuple):
    command: tuple[str, ...]
    files: tuple[str, ...]


class Launch(NamedTuple):
    pid: int
    started: float
    offsets: dict[str, int]  # Its output begins there in each file.


class Redirects:
    def __init__(self, read_already: Collection[tuple[int, int]]) -> None:
        """`read_already` identifies the files of the command's own output."""
        self._read_already = read_already
        # They are in the order in which they were seen. A retry takes the place of the try before it.
        self._launches: dict[Program, Launch] = {}

    def look(self, processes: Iterable[psutil.Process]) -> None:
        launches = dict(self._launches)  # Another thread reads it.
        for process in sorted(processes, key=lambda each: each.pid):
            with contextlib.suppress(psutil.Error, OSError):
                if not (_is_python(command := process.cmdline()) and _is_started_by_a_script(process)):
                    continue
                links = {os.readlink(each): each for each in output_paths(process.pid) if self._is_new(each)}
                program, started = Program((*command,), (*links,)), process.create_time()
                if program not in launches or launches[program].started < started:
                    launches.pop(program, None)
                    launches[program] = Launch(process.pid, started, _offsets(links))
        self._launches = dict([*launches.items()][-MAX_PROGRAMS:])

    def last_training(self, *, or_last_program: bool) -> Console | None:
        """Return the last output that has a loss curve, unless its last error is another program's."""
        launches = [*self._launches.items()]
        for program, launch in sorted(launches, key=lambda each: _written_at(each[1].offsets), reverse=True):
            console = _end_of(launch.offsets)
            if console.take_metrics(last=True).series:
                return console if is_error_of(program.command, console.recent()) else None
        if not (or_last_program and launches):
            return None
        program, launch = launches[-1]
        console = _end_of(launch.offsets)
        return console if is_error_of(program.command, console.recent()) else None

    def _is_new(self, link: str) -> bool:
        file = os.stat(link)
        return stat.S_ISREG(file.st_mode) and identity(file) not in self._read_already


def _is_python(command: Sequence[str]) -> bool:
    """A launcher such as `uv run` or `timeout` counts too."""
    return not is_shell(command or ["sh"]) and any(
        os.path.basename(word).startswith("python") or word.endswith(".py") for word in command
    )


def _offsets(links: dict[str, str]) -> dict[str, int]:
    return {
        file: os.stat(link).st_size if is_appended_to(link) else 0
        for file, link in links.items()
        if not has_other_writers(os.stat(link))
    }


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
