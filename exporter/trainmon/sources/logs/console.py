"""Following console logs."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainmon.model.errors import SourceError
from trainmon.model.logs import ConsoleText, LogChunk, RunLocation
from trainmon.model.run import run_name
from trainmon.sources.logs.formats import CONSOLE
from trainmon.sources.logs.tail import Tail


class ConsoleTail:
    """A console log as the monitor takes it: its text, and any points in it."""

    def __init__(
        self, path: Path, shown_as: str, run: str, *, named: bool = False, final: bool = False
    ) -> None:
        """A log that the user has `named` is a run even if it holds no metrics."""
        self._tail, self._named = Tail(path, CONSOLE, final=final), named
        self.place = RunLocation("", run, run, shown_as, path.name)
        self.has_points = False

    def read(self) -> Iterator[ConsoleText]:
        place, file = self.place, str(self._tail.path)
        for content, written, offset, grown, at_end in self._tail.read():
            anew, points = content.anew, None
            self.has_points &= not anew
            if content.step is not None:
                content.anew, self.has_points = not self.has_points, True
                modified = content.series[0].times[-1] if content.series else written
                points = LogChunk(
                    place, file, content, written, modified, grown=grown and not anew, at_end=at_end
                )
            yield ConsoleText(
                place.home,
                content.output,
                written,
                anew,
                place.run,
                offset,
                grown,
                points,
                at_end,
                self._named,
            )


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
    """Name a log by its path below the fixed part of the pattern, so that `*/train.log` gives distinct names."""
    fixed = next(parent for parent in Path(pattern).parents if not glob.has_magic(str(parent)))
    relative = Path(path).relative_to(fixed) if fixed in Path(path).parents else Path(Path(path).name)
    return ConsoleTail(
        Path(path), os.path.realpath(path), run_name(str(relative.with_suffix(""))), named=True
    )
