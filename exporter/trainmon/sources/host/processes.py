"""The processes of live runs."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from mmap import PAGESIZE
from pathlib import Path
from typing import NamedTuple

import psutil

from trainmon.model.host import (
    Activity,
    HostReading,
    ProbeTargets,
    ProcessRef,
    ProcessState,
    Space,
    TreeUsage,
)
from trainmon.sources.host.gpu_setup import CUDA_DEVICE, gpu_setup
from trainmon.sources.host.jobs import Process, command_of, family_of, open_devices, output_files
from trainmon.sources.host.namespace import pid_space, sees_host_pids
from trainmon.sources.host.space import cgroup_of, host_memory, space_at, within_cgroup

# Counting a process's pages holds a lock that the process needs to allocate, so the longer a count
# takes, the rarer it is made.
SECONDS_PER_POLL = 0.003
ACTIVITY_POLLS = 10
ESTIMATE_POLLS = 4
MAX_MEASURE_GAP = 300.0
START_TIME_SLACK = 2.0  # File names and /proc round times to the second.
LAST_OUTPUT_BYTES = 2**16
GONE = ProcessState("gone", 0.0)


class Work(NamedTuple):
    read: int
    written: int
    cpu_seconds: float
    # We may not see the traffic of processes that are another user's, or behind AppArmor.
    is_hidden: bool = False


class ActivityMeter:
    """How busy some processes were over the last few measurements."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int, float]] = deque(maxlen=ACTIVITY_POLLS)

    def measure(self, pids: frozenset[int]) -> Activity | None:
        work = _work(pids)
        # On an overloaded host, a job that computes without pause gets only a sliver of a core.
        busy_seconds = work.cpu_seconds + sum(map(_seconds_in_run_queue, pids))
        self._samples.append((time.monotonic(), work.read + work.written, busy_seconds))
        if len(self._samples) < 2:
            return None
        seconds, moved, busy = (
            last - first for first, last in zip(self._samples[0], self._samples[-1], strict=True)
        )
        return Activity(moved / seconds, busy / seconds)


class ProcessSource:
    def __init__(
        self,
        wanted: Callable[[], Mapping[str, ProbeTargets]],
        interval: float = 3.0,
        *,
        own_container: bool = False,
    ) -> None:
        """With `own_container`, the memory limit and /dev/shm that we see are not the trainers'."""
        self._wanted = wanted
        self._interval = interval
        self._own_container = own_container
        self._space = pid_space()
        self._found: dict[ProcessRef, Process | None] = {}
        # Each run maps to its last measurement, and to each process's private bytes at that time.
        self._counted: dict[str, tuple[TreeUsage, dict[int, int]]] = {}
        self._polls = 0
        self._meters: dict[str, ActivityMeter] = {}
        self._measure_at = 0.0

    def poll(self) -> Iterator[HostReading]:
        wanted = self._wanted()
        refs = {ref for each in wanted.values() for ref in each.processes}
        self._found = {ref: self._found[ref] if ref in self._found else self._find(ref) for ref in refs}
        states = {
            ref: _state(process) if process else GONE
            for ref, process in self._found.items()
            if process or ref.space == self._space
        }
        host = host_memory()
        alive = {
            run: pids
            for run, each in wanted.items()
            if (pids := [ref.pid for ref in each.processes if states.get(ref, GONE).status != "gone"])
        }
        trees = self._measure(alive, host) if alive and time.monotonic() >= self._measure_at else {}
        activity = self._activity({run: roots for run, roots in alive.items() if wanted[run].quiet})
        self._polls += 1
        due = alive.keys() & self._counted if self._polls % ESTIMATE_POLLS == 0 else ()
        estimates = {run: _estimate(*self._counted[run]) for run in due}
        setups = {run: gpu_setup(roots) for run, roots in alive.items() if wanted[run].wants_setup}
        memory, shared = (host, None) if self._own_container else (within_cgroup(host), space_at("/dev/shm"))
        yield HostReading(memory, shared, states, trees, activity, estimates, setups)

    def _activity(self, roots_by_run: Mapping[str, list[int]]) -> dict[str, Activity]:
        self._meters = {run: self._meters.get(run) or ActivityMeter() for run in roots_by_run}
        found = {}
        for run, meter in self._meters.items():
            pids = self._counted[run][0].pids if run in self._counted else frozenset()
            if activity := meter.measure(pids.union(roots_by_run[run])):
                found[run] = activity
        return found

    def _find(self, ref: ProcessRef) -> Process | None:
        if ref.space and ref.space != self._space:
            return None
        with contextlib.suppress(psutil.Error):
            process = Process(ref.pid)
            old_enough = process.started <= ref.alive_at + START_TIME_SLACK
            process.error_files = output_files(ref.pid, [2])
            if ref.space:
                return process if old_enough or not ref.alive_at else None
            # This PID comes only from a file's name, and its writer may have been in another namespace.
            same_pids = sees_host_pids() or not self._own_container
            if old_enough and same_pids and ref.pid != os.getpid() and _is_python(process.info):
                return process
        return None

    def _measure(self, roots_by_run: Mapping[str, list[int]], host: Space) -> dict[str, TreeUsage]:
        start = time.monotonic()
        trees = {
            run: _usage(frozenset(family_of(roots)), within_cgroup(host, cgroup_of(roots[0])).free)
            for run, roots in roots_by_run.items()
        }
        self._counted = {run: (tree, _own_bytes(tree.pids)) for run, tree in trees.items()}
        self._measure_at = start + min(
            MAX_MEASURE_GAP, (time.monotonic() - start) / SECONDS_PER_POLL * self._interval
        )
        return trees


def _own_bytes(pids: Iterable[int]) -> dict[int, int]:
    """Read each process's resident memory that no file backs. A kernel counter makes this cheap."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_bytes().split()
            found[pid] = (int(resident) - int(shared)) * PAGESIZE
    return found


def _estimate(counted: TreeUsage, then: Mapping[int, int]) -> TreeUsage:
    """Add the processes' growth to the last measurement, so that a leak shows before the next one."""
    growth = sum(size - then[pid] for pid, size in _own_bytes(then).items())
    memory = counted.memory_bytes and counted.memory_bytes + growth
    return counted._replace(
        time=time.time(), memory_bytes=memory, available_bytes=max(0, counted.available_bytes - growth)
    )


def is_running(ref: ProcessRef) -> bool:
    """A PID that comes only from a file's name may be of another namespace, so it must be a Python's."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(ref.pid)
        is_same = process.create_time() <= ref.alive_at + START_TIME_SLACK
        return is_same and process.status() != psutil.STATUS_ZOMBIE and bool(ref.space or _is_python(process))
    return False


def _is_python(process: psutil.Process) -> bool:
    try:
        return "python" in os.path.basename(process.exe())
    except psutil.AccessDenied:  # It is another user's, whose command line is all that shows.
        return "python" in os.path.basename("".join(process.cmdline()[:1]))


def _state(process: Process) -> ProcessState:
    while not process.has_exited():
        with contextlib.suppress(psutil.NoSuchProcess), process.info.oneshot():
            return ProcessState(process.info.status(), sum(process.info.cpu_times()[:2]), user=process.user)
    return GONE._replace(exit_status=process.status, user=process.user, last_output=_last_output(process))


def _last_output(process: Process) -> bytes:
    """Read the end of its standard error. An abort raises no exception, so a client cannot report it."""
    for path in process.error_files:
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    file.seek(max(0, file.seek(0, os.SEEK_END) - LAST_OUTPUT_BYTES))
                    return file.read(LAST_OUTPUT_BYTES)
    return b""


def _work(pids: frozenset[int]) -> Work:
    read = written = 0
    cpu_seconds, is_hidden = 0.0, False
    for pid in pids:
        try:
            process = psutil.Process(pid)
            cpu_seconds += sum(process.cpu_times()[:4])  # This includes the children that it has waited for.
            io = process.io_counters()
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            is_hidden = True
            continue
        # Count characters, since block counts miss network file systems.
        read, written = read + io.read_chars, written + io.write_chars
    return Work(read, written, cpu_seconds, is_hidden)


def _seconds_in_run_queue(pid: int) -> float:
    """Return how long its main thread has been ready to run while others had the cores."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def _usage(pids: frozenset[int], available: int) -> TreeUsage:
    work = _work(pids)
    memory = blocked = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            memory += _least_memory(process) if work.is_hidden else process.memory_full_info().pss
            blocked += process.status() == psutil.STATUS_DISK_SLEEP
    read, written, uses_gpu = (
        (None, None, None) if work.is_hidden else (work.read, work.written, _uses_gpu(pids))
    )
    return TreeUsage(time.time(), pids, memory, read, written, available, uses_gpu, work.cpu_seconds, blocked)


def _least_memory(process: psutil.Process) -> int:
    """Estimate a hidden process's memory. A fork's counter includes its parent's pages, so those are subtracted."""
    pid, parent = process.pid, process.ppid()
    sizes = _own_bytes([pid, parent] if command_of(parent) == command_of(pid) else [pid])
    return max(0, sizes.get(pid, 0) - sizes.get(parent, 0))


def _uses_gpu(pids: frozenset[int]) -> bool | None:
    """Return None where the driver has no such device, as under WSL."""
    if not os.path.exists(CUDA_DEVICE):
        return None
    return any(CUDA_DEVICE in open_devices(pid) for pid in pids)
