"""A watched directory's side of the shelf: which files are not read, and when that ends."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from trainmon.model.logs import ConsoleText, LogChunk, LogUpdate
from trainmon.model.shelf import ShelvedRun, Woken
from trainmon.sources.logs.tree import FileState


class ShelvedFiles:
    """Its paths are relative to the directory. Only `wanted` may be used from another thread."""

    def __init__(self, root: str) -> None:
        self.wanted: deque[str] = deque()  # These runs are to be woken.
        # It blocks until all updates so far have been applied, and returns the runs that were then shelved.
        # It is told whether every file has been read.
        self.ask: Callable[[bool], Iterable[ShelvedRun]] = lambda _: ()
        self.by_file: dict[str, ShelvedRun] = {}
        self.prefix = root.rstrip("/") + "/"
        self._by_name: dict[str, ShelvedRun] = {}
        self._by_home: dict[str, ShelvedRun] = {}
        self._unchecked: list[ShelvedRun] = []
        self._waking: dict[str, ShelvedRun] = {}
        self._held: dict[str, set[str]] = {}  # Keyed by the name of a waking run.

    def add(self, runs: Iterable[ShelvedRun]) -> list[str]:
        """Return their files."""
        files = []
        for run in runs:
            self._by_name[run.name] = run
            self._by_home |= dict.fromkeys(run.homes, run)
            self.by_file |= dict.fromkeys(self._files_of(run), run)
            self._unchecked.append(run)
            files += self._files_of(run)
        return files

    def wake_changed(self, changed: Iterable[str], states: Mapping[str, FileState]) -> set[str]:
        """Return the files to read again: of the runs that are wanted, and of those that have changed."""
        doubtful, self._unchecked = [*self._unchecked, *filter(None, map(self.by_file.get, changed))], []
        names = [self.wanted.popleft() for _ in range(len(self.wanted))]
        for run in doubtful:
            now = [states[file].modified if file in states else None for file in self._files_of(run)]
            if now != [*run.files.values()]:
                names.append(run.name)
        return self._wake(names)

    def run_ahead_of(self, update: LogUpdate, file: str) -> ShelvedRun | None:
        """A new file may go on with a run on the shelf, or replace it. Only that run's own files can tell which."""
        homes = [update.place.home] if isinstance(update, LogChunk) else []
        homes += update.homes if isinstance(update, ConsoleText) else []
        runs = [*filter(None, map(self._by_home.get, homes))]
        return None if any(self.prefix + file in run.files for run in runs) else next(iter(runs), None)

    def hold(self, files: Iterable[str], run: ShelvedRun) -> set[str]:
        """Keep these files back until the run is awake. Return those of its own that are yet to be queued."""
        self._held.setdefault(run.name, set()).update(files)
        return self._wake([run.name])

    def finish_waking(self, pending: set[str]) -> Iterator[tuple[Woken, set[str]]]:
        """Yield each run whose files have been read, with the files that were held for it."""
        for run in [run for run in self._waking.values() if pending.isdisjoint(self._files_of(run))]:
            del self._waking[run.name]
            for home in run.homes:
                self._by_home.pop(home, None)
            yield Woken(run.name), self._held.pop(run.name, set())

    def _wake(self, names: Iterable[str]) -> set[str]:
        files = set()
        for run in filter(None, (self._by_name.pop(name, None) for name in names)):
            self._waking[run.name] = run
            for file in self._files_of(run):
                self.by_file.pop(file, None)
                files.add(file)
        return files

    def _files_of(self, run: ShelvedRun) -> list[str]:
        return [path.removeprefix(self.prefix) for path in run.files]
