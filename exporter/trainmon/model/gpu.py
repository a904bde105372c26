"""What is known of the GPUs at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's index need not be CUDA's, so join on the UUID.
    uuid: str  # This is empty if the GPU was lost before its UUID was read.
    name: str | None
    pci_bus_id: str | None


@dataclass(frozen=True)
class GpuReading:
    """One GPU's values, with None where it reports none. The named fields are read even if not exported."""

    utilization_percent: float | None = None
    memory_utilization_percent: float | None = None  # Memory was read or written for this share of the time.
    temperature_celsius: float | None = None
    power_watts: float | None = None
    sm_clock_mhz: float | None = None
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    clock_event_reasons: int | None = None  # This is NVML's bitmask.
    energy_millijoules: int | None = None  # It counts from when the driver was loaded.
    recovery_action: int | None = None  # This is an index into RECOVERY_ACTIONS.
    values: Mapping[str, float] = field(default_factory=dict)  # Keyed by the quantities of `gpu_fields`.
    missing: Mapping[str, str] = field(default_factory=dict)  # This maps each quantity to why it is missing.

    @classmethod
    def of(cls, values: Mapping[str, Any], missing: Mapping[str, str]) -> "GpuReading":
        return cls(**{name: values.get(name) for name in ALWAYS_READ}, values=values, missing=missing)

    @property
    def memory_share(self) -> float | None:
        """The share in use, of the memory that the driver does not keep for itself."""
        used, free = self.memory_used_bytes, self.memory_free_bytes
        return used / (used + free) if used is not None and free is not None and used + free else None


ALWAYS_READ = frozenset(each.name for each in fields(GpuReading)) - {"values", "missing"}

# These bits of `clock_event_reasons` slow a busy GPU. The names are dcgm-exporter's.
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
    id: int  # This is the GPU instance's id, as nvidia-smi shows it.
    profile: str  # An example is 1g.10gb.
    uuid: str = ""


class Container(NamedTuple):
    """A container in a Kubernetes pod."""

    pod: str
    namespace: str
    container: str


class GpuFailure(NamedTuple):
    reason: str
    recovery_action: int | None = None


@dataclass(frozen=True)
class Holder:
    """A process that holds memory on a GPU."""

    pid: int | None  # This is None unless the driver's PIDs are known to be in our namespace.
    name: str | None
    memory_bytes: int | None


@dataclass(frozen=True)
class GpuSnapshot:
    driver_version: str
    readings: dict[Gpu, GpuReading]  # Only the GPUs that answered are here.
    holders: dict[str, tuple[Holder, ...]] = field(default_factory=dict)  # Keyed by UUID.
    instances: dict[Gpu, dict[MigInstance, GpuReading]] = field(default_factory=dict)
    lost: dict[Gpu, GpuFailure] = field(default_factory=dict)
    expected: bool = True  # This is False on a host with no evidence of ever having had a GPU.
    out_of_reach: bool = False  # The host has a GPU, but we have no driver library.
