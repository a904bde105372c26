"""Which old runs leave memory for the shelf, and what is known of them there."""

from collections import Counter
from collections.abc import Iterable

from trainmon.model.run import base_name
from trainmon.model.run_status import RunListItem, RunRow
from trainmon.model.shelf import ShelvedRun
from trainmon.monitor.registry import Registry
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView

# Up to the first number of old runs all stay in memory, and so in /metrics. Of more, only the newest do.
MAX_OLD_RUNS, KEPT_OLD_RUNS = 1000, 200
MIN_SHELVED = 50  # Looking for fewer is not worth the time.
OLD_SECONDS = 86_400.0
AWAKE_SECONDS = 600.0


class Shelf:
    def __init__(self, registry: Registry) -> None:
        self.runs: dict[str, ShelvedRun] = {}
        self.items: dict[str, RunListItem] = {}
        self._registry = registry
        self._woken: dict[str, float] = {}

    def add(self, run: ShelvedRun, item: RunListItem) -> None:
        self.runs[run.name], self.items[run.name] = run, item
        self._registry.note_archived_in(run.name, run.homes)

    def remove(self, name: str, now: float) -> None:
        if self.runs.pop(name, None):
            del self.items[name]
            self._woken[name] = now

    @property
    def has_surplus(self) -> bool:
        return self._is_surplus(len(self._registry.runs))

    def _is_surplus(self, count: int) -> bool:
        return count >= KEPT_OLD_RUNS + MIN_SHELVED and count + len(self.runs) > MAX_OLD_RUNS

    def shelve(
        self, source: str, root: str, now: float, *, all_read: bool
    ) -> list[tuple[ShelvedRun, RunRow]]:
        """Take the surplus of old runs out of memory, as far as all their files lie below `root`.

        A pushed run is shown before its files have been read, so it stays until they are `all_read`.
        """
        runs = self._registry.runs
        self._woken = {name: time for name, time in self._woken.items() if now - time < AWAKE_SECONDS}
        old = sorted(
            (run for run in runs.values() if self._is_old(run, now)),
            key=lambda run: -(run.lifecycle.ended or 0),
        )
        if not self._is_surplus(len(old)):
            return []
        users = Counter(home for run in runs.values() for home in _homes(run))
        chosen = [
            run
            for run in old[KEPT_OLD_RUNS:]
            if all(users[home] == 1 for home in _homes(run))
            and all(file.startswith(root) for file in run.read)
            and (all_read or not run.pushers)
        ]
        # The history holds what only watching could tell. The others are nothing but their files.
        self._registry.evict([run for run in chosen if run.lifecycle.alertable], now)
        self._registry.drop([run for run in chosen if not run.lifecycle.alertable])
        shelved = []
        for run in chosen:
            view, files = RunView(run), {file: modified for file, (_, modified) in run.read.items()}
            shelved.append((ShelvedRun(run.name, source, (*_homes(run),), files), view.row()))
            self.add(shelved[-1][0], view.list_item())
        return shelved

    def _is_old(self, run: Run, now: float) -> bool:
        ended = run.lifecycle.ended
        if not (run.caught_up and run.read) or ended is None:
            return False
        if run.lifecycle.alertable and now - ended < max(OLD_SECONDS, run.options.keep_ended):
            return False
        alone = run.previous is None and base_name(run.name) == run.name
        quiet = all(now - modified > OLD_SECONDS for _, modified in run.read.values())
        return alone and quiet and run.name not in self._woken and run.name not in self.runs


def _homes(run: Run) -> Iterable[str]:
    claimed = (directory for each in run.pushers for directory in each.details.log_dirs)
    return {*claimed, *(home for home, _ in run.read.values())}
