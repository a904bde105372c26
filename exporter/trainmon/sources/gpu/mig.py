"""The MIG instances of one GPU. They come and go while we run, so each poll lists them anew."""

import re
from collections.abc import Collection
from typing import Any

import pynvml

from trainmon.model.gpu import GpuReading, MigInstance
from trainmon.sources.gpu.answers import Answers, optional
from trainmon.sources.gpu.profiling import METRICS, Profiler
from trainmon.sources.gpu.queries import MEMORY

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
