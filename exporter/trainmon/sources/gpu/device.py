"""One open GPU. Any call here can block."""

import contextlib
import re
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import pynvml

from trainmon.model.gpu import RESET, Gpu, GpuFailure, GpuReading, Holder, MigInstance
from trainmon.sources.gpu.answers import FATAL, NEEDS_RESET, Answers, optional
from trainmon.sources.gpu.holders import Holders
from trainmon.sources.gpu.profiling import METRICS, Profiler
from trainmon.sources.gpu.queries import CONSTANT, MEMORY, QUICK, SLOW, ask_fields
from trainmon.sources.host.namespace import sees_host_pids

# The MIG instances of one GPU. They come and go while we run, so each poll lists them again.
PROFILE = re.compile(r"\d+g\.\d+gb\S*")  # A name looks like "NVIDIA H100 MIG 1c.3g.40gb".
OWN = {*METRICS, *(quantity for quantities in MEMORY for quantity in quantities)}


def is_partitioned(handle: Any) -> bool:
    mode = optional(pynvml.nvmlDeviceGetMigMode, handle)
    return bool(mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def mig_devices(handle: Any) -> list[Any]:
    slots = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = (optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [device for device in found if device is not None]


class Instances:
    def __init__(self, handle: Any, wanted: Collection[str]) -> None:
        self._handle, self._wanted = handle, wanted
        self._profilers: dict[MigInstance, Profiler] = {}

    def read(self, devices: list[Any], parent: GpuReading, *, whole: bool) -> dict[MigInstance, GpuReading]:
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
            self._profilers[instance].read(answers, anew=whole)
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
# An H100 that needed a reset went on reporting the load that it had at its fault.
LOAD = {*METRICS, "utilization_percent", "memory_utilization_percent", "encoder_percent", "decoder_percent"}


class DeviceState(NamedTuple):
    reading: GpuReading
    instances: dict[MigInstance, GpuReading]
    holders: tuple[Holder, ...] | None
    failure: GpuFailure | None = None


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
        self._holders = Holders(own_pids=sees_host_pids())
        self._constants, self._slow, self._partitioned = Answers(self._wanted), Answers(()), False
        self._constants.ask(CONSTANT, self._handle)
        self._constants.fault = None
        self._is_due = True  # The slow values are missing, or the last reading has failed.

    def read(self, *, whole: bool, contested: bool) -> DeviceState:
        """Read the wanted values, and the slow ones anew if `whole`. Raise if the GPU is gone, or if no query succeeds."""
        whole, self._is_due, answers = whole or self._is_due, True, Answers(self._wanted)
        answers.ask(QUICK, self._handle)
        if answers.fault and not answers.values:
            raise answers.fault
        if whole:
            self._slow, self._partitioned = Answers(self._wanted), is_partitioned(self._handle)
            self._slow.ask(SLOW, self._handle)
            ask_fields(self._slow, self._handle)
            self._rate_nvlink(self._slow)
        answers.include(self._slow)
        answers.include(self._constants)
        self._profiler.read(answers, anew=whole)
        reading, parts = answers.reading(), mig_devices(self._handle) if self._partitioned else []
        holders = self._holders.read(parts or [self._handle], whole=whole, contested=contested and not parts)
        self._is_due = False
        if answers.needs_reset:
            values = {name: value for name, value in reading.values.items() if name not in LOAD}
            failure = GpuFailure(FATAL[NEEDS_RESET], reading.recovery_action or RESET, values=values)
            return DeviceState(reading, {}, holders, failure)
        return DeviceState(reading, self._instances.read(parts, reading, whole=whole), holders)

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
