"""Processes, memory and disks, as far as they belong to a run."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class ProcessRef:
    """A process that is said to belong to a run. A PID means nothing outside its namespace."""

    pid: int
    space: str = ""  # the boot and the PID namespace, if the process told us itself
    alive_at: float = 0.0  # a time at which it ran; one that started later has only inherited the PID


class Writers(NamedTuple):
    """The processes whose output goes into a file. Shells and filters such as `tee` are left out."""

    programs: tuple[ProcessRef, ...]  # No other of them has started these.
    pids: frozenset[int]


class ProbeTargets(NamedTuple):
    """What to look at for one live run."""

    processes: tuple[ProcessRef, ...]
    directories: tuple[str, ...]
    quiet: bool = False  # whether its processes are at work is about to matter
    wants_setup: bool = False


class ProcessState(NamedTuple):
    status: str  # psutil's word, or "gone"
    cpu_seconds: float
    exit_status: int | None = None  # negative for a signal; known only where the kernel tells
    user: str = ""
    last_output: bytes = b""  # the end of its standard error, once it is gone, if that was a file


class GpuSetup(NamedTuple):
    """What a job's processes show of its use of GPUs. Of another user's, only the names are read."""

    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    command: str = ""
    is_elsewhere: bool = False  # its work is on another maker's card, in a container or on another host
    has_cuda_open: bool | None = None
    has_cpu_build: bool = False
    has_ranks: bool = False  # a launcher such as torchrun has started it


class TreeUsage(NamedTuple):
    """A run's processes with all their descendants. None is what we may not read."""

    time: float
    pids: frozenset[int]
    memory_bytes: int | None  # proportional set size: a shared page counts once
    read_bytes: int | None
    written_bytes: int | None
    available_bytes: int  # what the run may still take, within its cgroup
    uses_gpu: bool | None = None  # whether one of them has NVIDIA's device open
    cpu_seconds: float = 0.0
    blocked: int = 0  # how many wait for storage


class Activity(NamedTuple):
    bytes_per_second: float
    cores: float


class Space(NamedTuple):
    free: int
    size: int


@dataclass(frozen=True)
class HostReading:
    memory: Space
    shared_memory: Space | None
    processes: dict[ProcessRef, ProcessState] = field(default_factory=dict)  # only those we can see
    trees: dict[str, TreeUsage] = field(default_factory=dict)  # by run, when they were measured again
    activity: dict[str, Activity] = field(default_factory=dict)  # of quiet runs
    estimates: dict[str, TreeUsage] = field(default_factory=dict)  # often, and only good for a trend
    setups: dict[str, GpuSetup] = field(default_factory=dict)  # of the runs that want one


@dataclass(frozen=True)
class DiskReading:
    by_run: dict[str, Space]  # the fullest disk that the run writes to
