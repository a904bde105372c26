"""The processes on a GPU: what the driver says that they hold and do, and whose they are."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import psutil

from trainmon.model.gpu import MPS_SERVER, Holder
from trainmon.sources.gpu.answers import nvml, optional
from trainmon.sources.host.users import user_name

# Use the versioned names: on an old driver the plain ones raise something other than NVMLError.
_compute_processes = nvml("nvmlDeviceGetComputeRunningProcesses_v3")
_graphics_processes = nvml("nvmlDeviceGetGraphicsRunningProcesses_v3")
_samples = nvml("nvmlDeviceGetProcessUtilization")

SAMPLED_SECONDS = 10.0  # The driver keeps its samples for so long.


class Holders:
    def __init__(self, *, own_pids: bool) -> None:
        self._own_pids = own_pids
        self._drawing: list[Any] = []
        self._known: dict[int, Holder] = {}
        self._use: dict[int, tuple[float, float]] = {}
        self._sampled_at = 0.0

    def read(self, handles: Sequence[Any], *, whole: bool, contested: bool) -> tuple[Holder, ...] | None:
        """List the processes of one GPU, or of all its MIG devices. Return None if the driver does not say.

        Each process's own load is read at once if the card is `contested`, and at a `whole` reading if users share it.
        """
        lists = [optional(_compute_processes, handle) for handle in handles]
        if None in lists:
            return None
        if whole:  # This list takes 4 ms on some cards.
            self._drawing = [each for one in handles for each in optional(_graphics_processes, one) or ()]
        computing = _sizes(each for found in lists for each in found)
        held = _sizes(self._drawing) | computing  # A process can be in both lists.
        if any(pid in (0, 0xFFFFFFFF) for pid, _ in held):  # Early 535 drivers write entries of another size.
            return None
        if not self._own_pids:
            return tuple(Holder(None, None, size, computes=key in computing) for key, size in held.items())
        # A process may have given itself another name, or exited and left its PID to the next.
        known = {} if whole else self._known
        self._known = {pid: known.get(pid) or _described(pid) for pid, _ in held}
        is_shared = len({self._known[pid].user for pid, _ in computing}) > 1
        if contested or whole:
            self._use = self._read_use(handles[0]) if contested or is_shared else {}
        return tuple(
            replace(
                self._known[key[0]],
                memory_bytes=size,
                computes=key in computing,
                utilization=self._use.get(key[0]),
            )
            for key, size in held.items()
        )

    def _read_use(self, handle: Any) -> dict[int, tuple[float, float]]:
        """The driver leaves idle processes out. But some cards read 0 under load, and MPS credits all to its server."""
        since, self._sampled_at = max(self._sampled_at, time.time() - SAMPLED_SECONDS), time.time()
        samples = defaultdict(list)
        for each in optional(_samples, handle, int(since * 1e6)) or ():
            if each.pid in self._known and each.smUtil <= 100:
                samples[each.pid].append(each)
        use = {
            pid: (fmean(each.smUtil for each in own), fmean(each.memUtil for each in own))
            for pid, own in samples.items()
        }
        if not any(busy for busy, _ in use.values()) or any(
            self._known[pid].name == MPS_SERVER for pid in use
        ):
            return {}
        return dict.fromkeys(self._known, (0.0, 0.0)) | use


def _sizes(processes: Iterable[Any]) -> dict[tuple[int, int], int | None]:
    return {(each.pid, each.gpuInstanceId): each.usedGpuMemory for each in processes}


def _described(pid: int) -> Holder:
    """The name is the kernel's, of 15 characters, and never from the command line, which can hold secrets."""
    with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{pid}/comm", errors="replace") as name:
        process = psutil.Process(pid)
        ancestors = tuple(each.pid for each in process.parents())
        return Holder(pid, name.read().strip(), None, user_name(process.uids().real), ancestors)
    return Holder(pid, None, None)
