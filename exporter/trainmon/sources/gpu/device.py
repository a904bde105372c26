"""One open GPU. Any call here can block."""

import contextlib
import re
import time
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import pynvml

from trainmon.model.gpu import Gpu, GpuReading, Holder, MigInstance
from trainmon.sources.gpu.answers import Answers, nvml, optional
from trainmon.sources.gpu.profiling import METRICS, Profiler
from trainmon.sources.gpu.queries import CALLS, MEMORY, ask_fields
from trainmon.sources.host.namespace import sees_host_pids

# Use the versioned names: on an old driver the plain ones raise something other than NVMLError.
_compute_processes = nvml("nvmlDeviceGetComputeRunningProcesses_v3")
_graphics_processes = nvml("nvmlDeviceGetGraphicsRunningProcesses_v3")


def read_holders(handles: Iterable[Any], own_pids: bool) -> tuple[Holder, ...] | None:
    """List the processes of one GPU, or of all its MIG devices. Return None if the driver does not say."""
    held: dict[tuple[int, int], int | None] = {}  # A process can be in both lists.
    for handle in handles:
        compute = optional(_compute_processes, handle)
        if compute is None:
            return None
        for process in [*(optional(_graphics_processes, handle) or ()), *compute]:
            held[process.pid, process.gpuInstanceId] = process.usedGpuMemory
    if any(pid in (0, 0xFFFFFFFF) for pid, _ in held):  # Early 535 drivers write entries of another size.
        return None
    return tuple(
        Holder(pid, _name(pid), size) if own_pids else Holder(None, None, size)
        for (pid, _), size in held.items()
    )


def _name(pid: int) -> str | None:
    """Return the kernel's 15-character name, never the command line, which can hold secrets."""
    try:
        with open(f"/proc/{pid}/comm", "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return None


# The MIG instances of one GPU. They come and go while we run, so each poll lists them again.
PROFILE = re.compile(r"\d+g\.\d+gb\S*")  # A name looks like "NVIDIA H100 MIG 1c.3g.40gb".
OWN = {*METRICS, *(quantity for quantities in MEMORY for quantity in quantities)}


def mig_devices(handle: Any) -> list[Any]:
    mode = optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = (optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [device for device in found if device is not None]


class Instances:
    def __init__(self, handle: Any, wanted: Collection[str]) -> None:
        self._handle, self._wanted = handle, wanted
        self._profilers: dict[MigInstance, Profiler] = {}

    def read(self, devices: list[Any], parent: GpuReading) -> dict[MigInstance, GpuReading]:
        """Read each instance's own memory and activity. As in DCGM, its other values are its GPU's."""
        readings: dict[MigInstance, GpuReading] = {}
        for device in devices:
            instance = _identify(device)
            # Several compute instances can share one GPU instance.
            if instance is None or any(instance.id == each.id for each in readings):
                continue
            answers = Answers(self._wanted)
            answers.values = {key: value for key, value in parent.values.items() if key not in OWN}
            answers.missing = {key: reason for key, reason in parent.missing.items() if key not in OWN}
            answers.ask(MEMORY, device)
            if instance not in self._profilers:
                self._profilers[instance] = Profiler(self._handle, instance.id)
            self._profilers[instance].read(answers)
            readings[instance] = answers.reading()
        self.close(keep=readings)
        return readings

    def close(self, keep: Collection[MigInstance] = ()) -> None:
        for instance in self._profilers.keys() - keep:
            self._profilers.pop(instance).close()


def _identify(device: Any) -> MigInstance | None:
    number = optional(pynvml.nvmlDeviceGetGpuInstanceId, device)
    profile = PROFILE.search(optional(pynvml.nvmlDeviceGetName, device) or "")
    uuid = optional(pynvml.nvmlDeviceGetUUID, device) or ""
    return None if number is None else MigInstance(number, profile[0] if profile else "unknown", uuid)


NVLINK_RATE = "nvlink_kib_per_second"
NVLINK_TOTALS = ("nvlink_tx_kib", "nvlink_rx_kib")


class DeviceState(NamedTuple):
    reading: GpuReading
    instances: dict[MigInstance, GpuReading]
    holders: tuple[Holder, ...] | None


class Device:
    """An open GPU. Its identity is read once, because a lost GPU no longer reports it."""

    def __init__(self, index: int, wanted: Collection[str]) -> None:
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = optional(pynvml.nvmlDeviceGetPciInfo, self._handle)
        self.gpu = Gpu(
            index=index,
            uuid=pynvml.nvmlDeviceGetUUID(self._handle),
            name=optional(pynvml.nvmlDeviceGetName, self._handle),
            pci_bus_id=pci and pci.busId,
        )
        self._wanted = frozenset(wanted).union(NVLINK_TOTALS if NVLINK_RATE in wanted else ())
        self._profiler = Profiler(self._handle)
        self._instances = Instances(self._handle, self._wanted)
        self._nvlink: tuple[float, float] | None = None  # This is the last reading's time and total KiB.
        self._own_pids = sees_host_pids()

    def read(self) -> DeviceState:
        """Read the wanted values. Raise if the GPU has failed, or if no query succeeds."""
        answers = Answers(self._wanted)
        answers.ask(CALLS, self._handle)
        ask_fields(answers, self._handle)
        if answers.fault and not answers.values:
            raise answers.fault
        self._rate_nvlink(answers)
        self._profiler.read(answers)
        reading, parts = answers.reading(), mig_devices(self._handle)
        holders = read_holders(parts or [self._handle], self._own_pids)
        return DeviceState(reading, self._instances.read(parts, reading), holders)

    def recovery_action(self) -> int | None:
        """Read the recovery action, which even a failed GPU may still report."""
        answers = Answers(["recovery_action"])
        with contextlib.suppress(pynvml.NVMLError):
            ask_fields(answers, self._handle)
        return answers.reading().recovery_action

    def close(self) -> None:
        self._profiler.close()
        self._instances.close()

    def _rate_nvlink(self, answers: Answers) -> None:
        before, self._nvlink = self._nvlink, None
        if all(each in answers.values for each in NVLINK_TOTALS):
            now, total = self._nvlink = time.monotonic(), sum(map(answers.values.pop, NVLINK_TOTALS))
            if before and now > before[0] and total >= before[1]:
                answers.put(NVLINK_RATE, (total - before[1]) / (now - before[0]))
        else:
            answers.put(NVLINK_RATE, None)
