"""How much memory is left, within a cgroup's limit."""

from pathlib import Path, PurePosixPath

import psutil

from trainmon.model.host import Space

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
