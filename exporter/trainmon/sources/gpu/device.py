"""One open GPU. Any call here can block."""

import contextlib
import time
from collections.abc import Collection
from typing import NamedTuple

import pynvml

from trainmon.model.gpu import Gpu, GpuReading, Holder, MigInstance
from trainmon.sources.gpu.answers import Answers, optional
from trainmon.sources.gpu.holders import read_holders
from trainmon.sources.gpu.mig import Instances, mig_devices
from trainmon.sources.gpu.profiling import Profiler
from trainmon.sources.gpu.queries import CALLS, ask_fields
from trainmon.sources.host.namespace import sees_host_pids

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
