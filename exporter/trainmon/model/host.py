"""Processes, memory and disks, as far as they belong to a run."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class ProcessRef:
    """A process that is said to belong to a run. A PID means nothing outside its namespace."""

    pid: int
    space: str = ""  # It names the boot and the PID namespace, if the process reported itself.
    alive_at: float = 0.0  # The process ran at this time, so one that started later has only reused the PID.


class Writers(NamedTuple):
    """The processes whose output goes into a file. Shells and filters such as `tee` are left out."""

    programs: tuple[ProcessRef, ...]  # These are the topmost of them, such as torchrun and not its ranks.
    pids: frozenset[int]


class ProbeTargets(NamedTuple):
    """What to look at for one live run."""

    processes: tuple[ProcessRef, ...]
    directories: tuple[str, ...]
    quiet: bool = False  # The run is silent, so its processes' activity must be measured.
    wants_setup: bool = False


class ProcessState(NamedTuple):
    status: str  # It is psutil's status, or "gone".
    cpu_seconds: float
    exit_status: int | None = None  # It is negative for a signal, and None unless the kernel reports it.
    user: str = ""
    last_output: bytes = b""  # Once it is gone, this is the end of its standard error, if that was a file.


class GpuSetup(NamedTuple):
    """What a job's processes show of its use of GPUs. Of another user's, only the names are read."""

    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    command: str = ""
    is_elsewhere: bool = False  # It works on another maker's card, in a container or on another host.
    has_cuda_open: bool | None = None
    has_cpu_build: bool = False
    has_ranks: bool = False  # A launcher such as torchrun has started it.


class TreeUsage(NamedTuple):
    """A run's processes with all their descendants. A field that we may not read is None."""

    time: float
    pids: frozenset[int]
    memory_bytes: int | None  # It is the proportional set size, so a shared page counts once.
    read_bytes: int | None
    written_bytes: int | None
    available_bytes: int  # The run may still take this much, within its cgroup.
    uses_gpu: bool | None = None  # One of them has NVIDIA's device open.
    cpu_seconds: float = 0.0
    blocked: int = 0  # This many wait for storage.


class Activity(NamedTuple):
    bytes_per_second: float
    cores: float  # They have used so many, or waited for them.


class Space(NamedTuple):
    free: int
    size: int


@dataclass(frozen=True)
class HostReading:
    memory: Space
    shared_memory: Space | None
    processes: dict[ProcessRef, ProcessState] = field(default_factory=dict)  # Hidden processes are absent.
    # This and the next three are keyed by run. A run is here only in a poll that has measured it again.
    trees: dict[str, TreeUsage] = field(default_factory=dict)
    activity: dict[str, Activity] = field(default_factory=dict)  # Only silent runs are measured.
    # These come more often than `trees`, but are only good for a trend.
    estimates: dict[str, TreeUsage] = field(default_factory=dict)
    setups: dict[str, GpuSetup] = field(default_factory=dict)  # See `ProbeTargets.wants_setup`.


@dataclass(frozen=True)
class DiskReading:
    by_run: dict[str, Space]  # Each run has the fullest disk that it writes to.
