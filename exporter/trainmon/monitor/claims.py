"""Which runs write into which directories, and since when."""

from collections.abc import Collection
from typing import NamedTuple

from trainmon.monitor.run.run import Run


class Claim(NamedTuple):
    since: float  # This is on the writer's clock. What was written before is an earlier job's.
    run: Run


class Claims:
    def __init__(self) -> None:
        self._by_directory: dict[str, list[Claim]] = {}
        # This caches the directories that a relative home may be.
        self._directories: dict[str, list[str]] = {}

    def on(self, home: str) -> list[Claim]:
        if home.startswith("/"):
            return self._by_directory.get(home, [])
        # Under compose the home may be relative to a directory that we cannot know.
        if home not in self._directories:
            self._directories[home] = [each for each in self._by_directory if is_home(each, home)]
        return [claim for each in self._directories[home] for claim in self._by_directory.get(each, ())]

    def holds(self, home: str, run: Run) -> bool:
        return any(claim.run is run for claim in self.on(home))

    def of(self, run: Run) -> dict[str, float]:
        """Return each directory of a run, and since when it has had it."""
        directories = self._by_directory.items()
        own = ((each.since, path) for path, claims in directories for each in claims if each.run is run)
        return {path: since for since, path in sorted(own, reverse=True)}

    def add(self, directory: str, run: Run, since: float) -> bool:
        """Return whether the directory has changed hands."""
        if directory not in self._by_directory:
            self._directories.clear()
        claims = self._by_directory.setdefault(directory, [])
        holder = max(
            (each for each in claims if each.since <= since), key=lambda each: each.since, default=None
        )
        if Claim(since, run) in claims or (holder and holder.run is run):
            return False
        claims.insert(0, Claim(since, run))
        return True

    def remove(self, directory: str, run: Run) -> None:
        claims = self._by_directory.get(directory, [])
        claims[:] = [each for each in claims if each.run is not run]

    def transfer(self, run: Run, successor: Run) -> None:
        for claims in self._by_directory.values():
            claims[:] = [Claim(each.since, successor) if each.run is run else each for each in claims]

    def release(self, runs: Collection[Run]) -> None:
        kept = (
            (path, [each for each in claims if each.run not in runs])
            for path, claims in self._by_directory.items()
        )
        self._by_directory = {path: claims for path, claims in kept if claims}


def is_home(directory: str, home: str) -> bool:
    return directory == home or (not home.startswith("/") and directory.endswith("/" + home))
