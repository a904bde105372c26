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
        self.ask: Callable[[], Iterable[ShelvedRun]] = tuple
        self.by_file: dict[str, ShelvedRun] = {}
        self.prefix = root.rstrip("/") + "/"
        self._by_name: dict[str, ShelvedRun] = {}
        self._by_home: dict[str, ShelvedRun] = {}
        self._unchecked: list[ShelvedRun] = []
        self._waking: list[ShelvedRun] = []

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

    def wake_for(self, update: LogUpdate) -> set[str]:
        """A new file may belong to a shelved run. Return that run's files, which must be read first."""
        homes = [update.place.home] if isinstance(update, LogChunk) else []
        homes += update.homes if isinstance(update, ConsoleText) else []
        return self._wake([self._by_home[home].name for home in homes if home in self._by_home])

    def report_woken(self, pending: set[str]) -> Iterator[Woken]:
        waking, self._waking = self._waking, []
        for run in waking:
            if pending.isdisjoint(self._files_of(run)):
                yield Woken(run.name)
            else:
                self._waking.append(run)

    def _wake(self, names: Iterable[str]) -> set[str]:
        files = set()
        for run in filter(None, (self._by_name.pop(name, None) for name in names)):
            self._waking.append(run)
            for home in run.homes:
                self._by_home.pop(home, None)
            for file in self._files_of(run):
                self.by_file.pop(file, None)
                files.add(file)
        return files

    def _files_of(self, run: ShelvedRun) -> list[str]:
        return [path.removeprefix(self.prefix) for path in run.files]
