"""The NVML calls for one GPU. Any of them can block."""

from collections.abc import Callable
from typing import Any

import pynvml

from trainmon.model.gpu import Gpu, GpuReading

# These mean that a card or driver does not offer one value. Any other error is a fault.
UNAVAILABLE = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)


class Device:
    """An open GPU. Its identity is read once, because a GPU that is lost no longer tells it."""

    def __init__(self, index: int) -> None:
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._faults: list[pynvml.NVMLError] = []
        pci = self._ask(pynvml.nvmlDeviceGetPciInfo)
        self.gpu = Gpu(
            index=index,
            uuid=pynvml.nvmlDeviceGetUUID(self._handle),
            name=self._ask(pynvml.nvmlDeviceGetName),
            pci_bus_id=pci and pci.busId,
        )

    def read(self) -> GpuReading:
        """Read what the GPU will tell. One bad sensor costs one value; if none answers, raise why."""
        self._faults.clear()
        rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        milliwatts = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        memory = self._ask(_memory)
        reading = GpuReading(
            utilization_percent=rates and rates.gpu,
            memory_utilization_percent=rates and rates.memory,
            temperature_celsius=self._ask(_temperature),
            power_watts=milliwatts and milliwatts / 1000,
            sm_clock_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            memory_used_bytes=memory and memory.used,
            memory_free_bytes=memory and memory.free,
            memory_reserved_bytes=getattr(memory, "reserved", None),
        )
        if self._faults and reading == GpuReading():
            raise self._faults[0]
        return reading

    def _ask(self, query: Callable[..., Any], *arguments: int) -> Any:
        try:
            return query(self._handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value not in UNAVAILABLE:
                self._faults.append(error)
            return None


def _memory(handle: Any) -> Any:
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError_FunctionNotFound:
        # Drivers before 510 count their reserve as used, and so does DCGM on them.
        return pynvml.nvmlDeviceGetMemoryInfo(handle)


def _temperature(handle: Any) -> Any:
    try:
        return pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU)
    except (AttributeError, pynvml.NVMLError_FunctionNotFound):
        # An older binding or driver has only this call, which CUDA 14 is to remove.
        return pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
