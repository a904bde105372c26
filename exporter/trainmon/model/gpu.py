"""What is known of the GPUs at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which need not be CUDA's: join on the UUID
    uuid: str  # empty for a GPU that was lost before it told it
    name: str | None
    pci_bus_id: str | None


@dataclass(frozen=True)
class GpuReading:
    """`None` is a value that the card does not report. The named ones are read whatever is exported."""

    utilization_percent: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    sm_clock_mhz: float | None = None
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    clock_event_reasons: int | None = None  # NVML's bitmask
    energy_millijoules: int | None = None  # since the driver was loaded
    recovery_action: int | None = None  # an index into RECOVERY_ACTIONS
    values: Mapping[str, float] = field(default_factory=dict)  # all of them, by `gpu_fields`' quantities
    missing: Mapping[str, str] = field(default_factory=dict)  # the reason, by quantity

    @classmethod
    def of(cls, values: Mapping[str, Any], missing: Mapping[str, str]) -> "GpuReading":
        return cls(**{name: values.get(name) for name in ALWAYS_READ}, values=values, missing=missing)


ALWAYS_READ = frozenset(each.name for each in fields(GpuReading)) - {"values", "missing"}

# The bits of `clock_event_reasons` that slow a busy GPU, under dcgm-exporter's names for them.
THROTTLE_REASONS = {
    "power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "hw_power_brake": 0x80,
}
RECOVERY_ACTIONS = (
    "none",
    "reset",
    "reboot",
    "drain_p2p",
    "drain_and_reset",
    "recover_imex_domain",
    "bus_reset",
    "system_reboot",
)


def recovery_name(action: int) -> str:
    return RECOVERY_ACTIONS[action] if action < len(RECOVERY_ACTIONS) else "other"


class MigInstance(NamedTuple):
    id: int  # the GPU instance's, as nvidia-smi shows it
    profile: str  # such as 1g.10gb
    uuid: str = ""


class Container(NamedTuple):
    """In Kubernetes."""

    pod: str
    namespace: str
    container: str


class GpuFailure(NamedTuple):
    reason: str
    recovery_action: int | None = None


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
    holders: dict[str, tuple[Holder, ...]] = field(default_factory=dict)  # by the GPU's UUID, where known
    instances: dict[Gpu, dict[MigInstance, GpuReading]] = field(default_factory=dict)
    lost: dict[Gpu, GpuFailure] = field(default_factory=dict)
    expected: bool = True  # False on a host that shows no sign of ever having had a GPU
