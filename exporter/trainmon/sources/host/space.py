"""Free space: on the disks that runs write to, and in memory."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath

import psutil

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
    """Free space where runs write. It is a separate source, since a dead mount blocks the caller."""

    def __init__(self, wanted: Callable[[], Mapping[str, ProbeTargets]]) -> None:
        self._wanted = wanted

    def poll(self) -> Iterator[DiskReading]:
        spaces = {
            run: list(filter(None, map(space_at, each.directories))) for run, each in self._wanted().items()
        }
        yield DiskReading({run: min(found) for run, found in spaces.items() if found})


CGROUPS = Path("/sys/fs/cgroup")
# Each cgroup version has a subdirectory, a limit file, a usage file and a prefix in memory.stat.
VERSIONS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def host_memory() -> Space:
    memory = psutil.virtual_memory()
    return Space(memory.available, memory.total)


def within_cgroup(host: Space, cgroup: str = "/", root: Path = CGROUPS) -> Space:
    """Apply the tightest limit of `cgroup` and its ancestors. In a container, "/" is the container."""
    path = PurePosixPath(cgroup.lstrip("/"))
    spaces = [host]
    for level in (path, *path.parents):
        for subdirectory, limit_file, usage_file, prefix in VERSIONS:
            directory = root / subdirectory / level
            try:
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                counters = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # The host has the other cgroup version, or the limit is "max".
                continue
            cache = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
            spaces.append(Space(max(0, limit - usage + cache), limit))
    return Space(min(space.free for space in spaces), min(space.size for space in spaces))


def cgroup_of(pid: int) -> str:
    try:
        rows = [line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
    except OSError:
        return "/"
    by_controllers = {controllers: path for _, controllers, path in rows}
    return by_controllers.get("memory") or by_controllers.get("", "/")
