"""The processes of live runs."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import psutil

from trainmon.model.host import HostReading, ProcessRef, ProcessState, Space, TreeUsage, Wanted
from trainmon.sources.host.disks import space_at
from trainmon.sources.host.memory import cgroup_of, host_memory, within_cgroup
from trainmon.sources.host.namespace import pid_space

# Counting a process's pages holds a lock that the process needs to allocate, so the longer a count
# takes, the rarer it is made.
SHARE_OF_TIME = 0.003
LONGEST_PAUSE = 300.0
START_TIME_SLACK = 2.0  # file names and /proc round times to the second
GONE = ProcessState("gone", 0.0)


class ProcessSource:
    def __init__(self, wanted: Callable[[], Mapping[str, Wanted]], *, own_container: bool = False) -> None:
        """In a container of our own, the memory limit and /dev/shm that we see are not the trainers'."""
        self._wanted = wanted
        self._own_container = own_container
        self._space = pid_space()
        self._found: dict[ProcessRef, psutil.Process | None] = {}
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
            if (pids := [ref.pid for ref in each.processes if states.get(ref, GONE) != GONE])
        }
        trees = self._measure(alive, host) if alive and time.monotonic() >= self._measure_at else {}
        if self._own_container:
            yield HostReading(host, None, states, trees)
        else:
            yield HostReading(within_cgroup(host), space_at("/dev/shm"), states, trees)

    def _find(self, ref: ProcessRef) -> psutil.Process | None:
        if ref.space and ref.space != self._space:
            return None
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(ref.pid)
            if ref.space:
                return process
            # Only a file's name vouches for this PID, and its writer may have had a namespace of its own.
            old_enough = process.create_time() <= ref.alive_at + START_TIME_SLACK
            is_python = "python" in os.path.basename(process.exe())
            if old_enough and is_python and ref.pid != os.getpid() and not self._own_container:
                return process
        return None

    def _measure(self, roots_by_run: Mapping[str, list[int]], host: Space) -> dict[str, TreeUsage]:
        start = time.monotonic()
        children = defaultdict(list)
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                children[psutil.Process(pid).ppid()].append(pid)
        trees = {}
        for run, roots in roots_by_run.items():
            pids, queue = set(), list(roots)
            while queue:
                if (pid := queue.pop()) not in pids:
                    pids.add(pid)
                    queue += children[pid]
            trees[run] = _usage(frozenset(pids), within_cgroup(host, cgroup_of(roots[0])).free)
        self._measure_at = start + min(LONGEST_PAUSE, (time.monotonic() - start) / SHARE_OF_TIME)
        return trees


def _state(process: psutil.Process) -> ProcessState:
    try:
        with process.oneshot():
            if process.status() == psutil.STATUS_ZOMBIE or not process.is_running():
                return GONE
            return ProcessState(process.status(), sum(process.cpu_times()[:2]))
    except psutil.NoSuchProcess:
        return GONE


def _usage(pids: frozenset[int], available: int) -> TreeUsage:
    memory = read = written = 0
    cpu = 0.0
    denied = False
    for pid in pids:
        try:
            process = psutil.Process(pid)
            cpu += sum(process.cpu_times()[:4])  # with the children that it has waited for
            io = process.io_counters()
            # Characters and not blocks, which would miss network file systems.
            read, written = read + io.read_chars, written + io.write_chars
            memory += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            denied = True
    if denied:
        return TreeUsage(time.time(), pids, None, None, None, cpu, available)
    return TreeUsage(time.time(), pids, memory, read, written, cpu, available)
