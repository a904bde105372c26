"""Free space where runs write. It is a separate source, since a dead mount blocks the caller."""

import os
from collections.abc import Callable, Iterator, Mapping

from trainmon.model.host import DiskReading, ProbeTargets, Space


def space_at(path: str) -> Space | None:
    try:
        status = os.statvfs(path)
    except (OSError, ValueError):
        return None
    # Object stores and some other mounts report no size, and then their 0 is not a full disk.
    return (
        Space(status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize)
        if status.f_blocks
        else None
    )


class DiskSource:
    def __init__(self, wanted: Callable[[], Mapping[str, ProbeTargets]]) -> None:
        self._wanted = wanted

    def poll(self) -> Iterator[DiskReading]:
        spaces = {
            run: list(filter(None, map(space_at, each.directories))) for run, each in self._wanted().items()
        }
        yield DiskReading({run: min(found) for run, found in spaces.items() if found})
