"""What deleted runs have left in their directories. Their files stay, and must not make the runs again."""

import math
from typing import NamedTuple

from trainmon.model.logs import ConsoleText, LogChunk, LogUpdate

MAX_HOMES = 50_000


class Deletion(NamedTuple):
    """The history stores it."""

    since: float  # This and `until` are on the writer's clock.
    until: float  # The next run there began then, if there is one.
    time: float

    def covers(self, written: float, modified: float) -> bool:
        """A file that changes after the deletion is a new job's, or shows that the old one goes on."""
        return self.since <= written < self.until and (self.until < math.inf or modified <= self.time)


class Deleted:
    def __init__(self) -> None:
        self.by_home: dict[str, list[Deletion]] = {}  # A console log is a home too.

    def add(self, home: str, deletion: Deletion) -> None:
        self.by_home[home] = [*self.by_home.pop(home, ()), deletion]
        if len(self.by_home) > MAX_HOMES:
            del self.by_home[next(iter(self.by_home))]

    def covers(self, update: LogUpdate) -> bool:
        if isinstance(update, LogChunk):
            homes, written, modified = [update.place.home], update.job_time, update.modified
        elif isinstance(update, ConsoleText):
            homes, written, modified = update.homes, update.written, update.written
        else:
            return False
        return any(each.covers(written, modified) for home in homes for each in self.by_home.get(home, ()))
