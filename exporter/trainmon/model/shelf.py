"""Old runs that are kept out of memory.

A log directory may hold many thousands of runs that ended long ago. Past the newest, only a line of each is kept,
with the times of its files. It is a cache: when the run is opened or a file changes, the run is woken, which means
that its files are read as at a start. What trainmon saw of it while it trained comes back from the history.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ShelvedRun:
    name: str
    source: str  # This is the watched directory.
    homes: tuple[str, ...]
    files: dict[str, float]  # Each had been modified at that time when it was read.


@dataclass(frozen=True)
class Woken:
    """The run's files have been read again, or are gone."""

    name: str
