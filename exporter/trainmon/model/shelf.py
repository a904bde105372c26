"""Old runs that are kept out of memory.

A log directory may hold many thousands of runs that ended long before trainmon saw them. Past the newest, only a
line of each is kept, with the times of its files. It is a cache: when the run is opened or a file changes, the run
is woken, which means that its files are read as if for the first time.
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
