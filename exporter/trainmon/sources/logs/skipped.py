"""The files of archived runs, which a watched directory does not read while they stay as they are."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from trainmon.model.logs import RunFiles
from trainmon.sources.logs.tree import FileState


class SkippedFiles:
    """Its paths are relative to the directory. Only `orders` may be used from another thread."""

    def __init__(self, prefix: str, run_path: PurePosixPath) -> None:
        # Each order is a run's files, and whether to skip them or to read them again.
        self.orders: deque[tuple[RunFiles, bool]] = deque()
        self.files: dict[str, RunFiles] = {}
        self._prefix, self._run_path = prefix, run_path
        self._by_path: dict[str, RunFiles] = {}

    def update(
        self, changed: Iterable[str], states: Mapping[str, FileState]
    ) -> tuple[list[str], list[RunFiles]]:
        """Return the files that are skipped from now on, and the runs that must be read again from their start."""
        closed, doubtful, wanted = list[str](), list[RunFiles](), list[RunFiles]()
        for run, skip in (self.orders.popleft() for _ in range(len(self.orders))):
            if skip:
                self.files |= dict.fromkeys(self.files_of(run), run)
                self._by_path |= dict.fromkeys(run.run_paths, run)
                closed += self.files_of(run)
            (doubtful if skip else wanted).append(run)
        for file in changed if self.files else ():
            if file in self.files:
                doubtful.append(self.files[file])
            # A new file may continue a run or replace it, and only that run's files can tell.
            elif file in states:
                wanted += self._around(file)
        for run in doubtful:
            now = [states[file].modified if file in states else None for file in self.files_of(run)]
            if now != [*run.modified.values()]:
                wanted.append(run)
        return closed, [*filter(self._release, wanted)]

    def files_of(self, run: RunFiles) -> list[str]:
        return [path.removeprefix(self._prefix) for path in run.modified]

    def _around(self, file: str) -> Iterator[RunFiles]:
        path = self._run_path / file
        run_paths = (os.path.splitext(path)[0], *map(str, path.parents))
        return filter(None, map(self._by_path.get, run_paths))

    def _release(self, run: RunFiles) -> bool:
        for run_path in run.run_paths:
            self._by_path.pop(run_path, None)
        return bool([file for file in self.files_of(run) if self.files.pop(file, None)])
