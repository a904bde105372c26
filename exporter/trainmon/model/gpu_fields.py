"""The GPU metrics, under dcgm-exporter's names and in its units."""

from collections.abc import Callable
from typing import NamedTuple

from trainmon.model.gpu import GpuReading
from trainmon.model.series import Metric


class DcgmField(NamedTuple):
    metric: Metric
    value: Callable[[GpuReading], float | None]


def _gauge(name: str, value: Callable[[GpuReading], float | None], meaning: str) -> DcgmField:
    return DcgmField(Metric(f"DCGM_FI_DEV_{name}", "gauge", meaning), value)


def _mib(size: int | None) -> int | None:
    return None if size is None else size // 2**20


# fmt: off
DCGM_FIELDS = (
    _gauge("GPU_UTIL", lambda gpu: gpu.utilization_percent, "Share of the time that a kernel ran, in %."),
    _gauge("MEM_COPY_UTIL", lambda gpu: gpu.memory_utilization_percent,
           "Share of the time that GPU memory was read or written, in %."),
    _gauge("GPU_TEMP", lambda gpu: gpu.temperature_celsius, "Temperature of the GPU, in degrees Celsius."),
    _gauge("POWER_USAGE", lambda gpu: gpu.power_watts, "Power that the board draws, in W."),
    _gauge("SM_CLOCK", lambda gpu: gpu.sm_clock_mhz, "Clock of the streaming multiprocessors, in MHz."),
    _gauge("MEM_CLOCK", lambda gpu: gpu.memory_clock_mhz, "Clock of the GPU memory, in MHz."),
    _gauge("FB_USED", lambda gpu: _mib(gpu.memory_used_bytes), "GPU memory in use, in MiB."),
    _gauge("FB_FREE", lambda gpu: _mib(gpu.memory_free_bytes), "GPU memory that is free, in MiB."),
    _gauge("FB_RESERVED", lambda gpu: _mib(gpu.memory_reserved_bytes),
           "GPU memory that the driver keeps for itself, in MiB."),
)
# fmt: on
