"""What is known of the GPUs at one moment."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which need not be CUDA's: join on the UUID
    uuid: str
    name: str | None
    pci_bus_id: str | None


@dataclass(frozen=True)
class GpuReading:
    """`None` is a value that the card does not report."""

    utilization_percent: float | None = None
    memory_utilization_percent: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    memory_reserved_bytes: int | None = None
    clock_event_reasons: int | None = None  # NVML's bitmask
    energy_millijoules: int | None = None  # since the driver was loaded


@dataclass(frozen=True)
class Holder:
    """A process that holds memory on a GPU."""

    pid: int | None  # None unless the driver's PIDs are known to be of our own namespace
    name: str | None
    memory_bytes: int | None


@dataclass(frozen=True)
class GpuSnapshot:
    driver_version: str
    readings: dict[Gpu, GpuReading]  # of the GPUs that answered
    holders: dict[str, tuple[Holder, ...]] = field(default_factory=dict)  # by the GPU's UUID
