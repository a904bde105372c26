"""Following console logs."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainmon.model.errors import SourceError
from trainmon.model.logs import LogChunk, RunLocation, Unreadable
from trainmon.model.run import run_name
from trainmon.sources.host.jobs import OutputWriters
from trainmon.sources.logs.formats import CONSOLE
from trainmon.sources.logs.tail import Tail


class ConsoleTail:
    """A console log as the monitor takes it: its text, any points in it, and who writes it."""

    def __init__(
        self, path: Path, shown_as: str, run: str, writers: OutputWriters | None, *, named: bool = False
    ) -> None:
        """With no `writers`, it is read only once. A log that the user has `named` is a run even without metrics."""
        self.tail, self._writers, self._named = Tail(path, CONSOLE, final=not writers), writers, named
        self.location = RunLocation("", run, run + path.suffix, shown_as, path.name)

    def read(self, modified: float) -> Iterator[LogChunk]:
        file = str(self.tail.path)
        for content, written, offset, part, grown, at_end in self.tail.read():
            writers = self._writers.of(file) if self._writers and at_end else None
            yield LogChunk(
                self.location,
                file,
                content,
                written,
                max([modified, *(each.times[-1] for each in content.series[:1])]),
                offset=offset,
                part=part,
                grown=grown,
                at_end=at_end,
                named=self._named,
                writers=writers,
                user=self.tail.user,
            )


class ConsoleGlobs:
    """The logs that `--log` names. One that lies beside no run is a run of its own."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
        self._tails: dict[str, ConsoleTail] = {}
        self._seen: dict[str, tuple[int, float]] = {}
        self._writers = OutputWriters()
        self._unreadable: dict[str, str] = {}  # Each path has its reason.

    def poll(self) -> Iterator[LogChunk | Unreadable]:
        found = {path: each for each in self._patterns for path in (each, *glob.glob(each, recursive=True))}
        files = {path: pattern for path, pattern in found.items() if os.path.isfile(path)}
        self._tails = {
            path: self._tails.get(path) or self._tail(path, pattern) for path, pattern in files.items()
        }
        self._seen = {path: state for path, state in self._seen.items() if path in files}
        faults = {}
        for path, tail in self._tails.items():
            try:
                status = os.stat(path)
                if self._seen.get(path) != (status.st_size, status.st_mtime):
                    yield from tail.read(status.st_mtime)
                    self._seen[path] = (status.st_size, status.st_mtime)
            except FileNotFoundError:
                continue
            except OSError as error:
                faults[path] = error.strerror or str(error)
        if faults != self._unreadable:
            self._unreadable = faults
            yield Unreadable("", faults)
        if faults and len(faults) == len(files):
            path, reason = next(iter(faults.items()))
            raise SourceError(f"cannot read {path}: {reason}")

    def _tail(self, path: str, pattern: str) -> ConsoleTail:
        """Name a log by its path below the fixed part of the pattern, so that `*/train.log` gives distinct names."""
        fixed = next(parent for parent in Path(pattern).parents if not glob.has_magic(str(parent)))
        relative = Path(path).relative_to(fixed) if fixed in Path(path).parents else Path(Path(path).name)
        name = run_name(str(relative.with_suffix("")))
        return ConsoleTail(Path(path), os.path.realpath(path), name, self._writers, named=True)
