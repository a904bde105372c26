"""Following console logs."""

import glob
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainmon.model.errors import SourceError
from trainmon.model.logs import ConsoleText
from trainmon.model.run import run_name

BLOCK_BYTES = 2**16  # the event loop diagnoses one block at a time
# A job's end is at the end of its log, so of a log that is there already only this much is read.
BACKLOG_BYTES = 2**20
MARK_BYTES = 64


def is_console(name: str) -> bool:
    return name.endswith((".log", ".out")) and not name.startswith(".") and "vdlrecords" not in name


class ConsoleTail:
    def __init__(self, path: Path, shown_as: str, run: str = "") -> None:
        self._path, self._shown_as, self._run = path, shown_as, run
        self._offset: int | None = None
        self._mark = b""

    def read(self) -> Iterator[ConsoleText]:
        with self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            known = self._offset is not None
            offset = self._offset or 0
            anew = (
                not known or os.pread(file.fileno(), len(self._mark), offset - len(self._mark)) != self._mark
            )
            if anew:
                offset, self._mark = max(0, status.st_size - BACKLOG_BYTES), b""
            self._offset = offset
            written = time.time() if known else min(time.time(), status.st_mtime)
            while offset < status.st_size and (data := os.pread(file.fileno(), BLOCK_BYTES, offset)):
                self._offset = offset = offset + len(data)
                self._mark = (self._mark + data[-MARK_BYTES:])[-MARK_BYTES:]
                yield ConsoleText(self._shown_as, data, written, anew, self._run, offset - len(data))
                anew = False


class ConsoleGlobs:
    """The logs that `--log` names. One that lies beside no run is a run of its own."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
        self._tails: dict[str, ConsoleTail] = {}
        self._seen: dict[str, tuple[int, float]] = {}

    def poll(self) -> Iterator[ConsoleText]:
        found = {path: each for each in self._patterns for path in (each, *glob.glob(each, recursive=True))}
        files = {path: pattern for path, pattern in found.items() if os.path.isfile(path)}
        self._tails = {path: self._tails.get(path) or _tail(path, pattern) for path, pattern in files.items()}
        self._seen = {path: state for path, state in self._seen.items() if path in files}
        faults = []
        for path, tail in self._tails.items():
            try:
                status = os.stat(path)
                if self._seen.get(path) != (status.st_size, status.st_mtime):
                    yield from tail.read()
                    self._seen[path] = (status.st_size, status.st_mtime)
            except FileNotFoundError:
                continue
            except OSError as error:
                faults.append(f"{path}: {error.strerror}")
        if faults and len(faults) == len(files):
            raise SourceError(f"cannot read {faults[0]}")


def _tail(path: str, pattern: str) -> ConsoleTail:
    """Named by its path below the fixed part of the pattern, so that `*/train.log` gives distinct names."""
    fixed = next(parent for parent in Path(pattern).parents if not glob.has_magic(str(parent)))
    relative = Path(path).relative_to(fixed) if fixed in Path(path).parents else Path(Path(path).name)
    return ConsoleTail(Path(path), os.path.realpath(path), run_name(str(relative.with_suffix(""))))
