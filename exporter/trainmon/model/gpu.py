"""What is known of the GPUs at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple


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
RESET = RECOVERY_ACTIONS.index("reset")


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
    is_gone: bool = False  # The driver says that the card has left the bus.
    values: Mapping[str, float] = {}  # A card that needs a reset still gives these.


HIDDEN_BYTES = 2**30  # With this much in use and no process listed, the driver is hiding some.
MPS_SERVER = "nvidia-cuda-mps"  # The kernel cuts its name short. It does the GPU work of its clients.


@dataclass(frozen=True)
class Holder:
    """A process that holds memory on a GPU."""

    pid: int | None  # This is None unless the driver's PIDs are known to be in our namespace.
    name: str | None
    memory_bytes: int | None
    user: str | None = None
    ancestors: tuple[int, ...] = ()
    computes: bool = True  # A desktop only draws.
    # These are its own percentages of the multiprocessors and of the memory. They are read only on a shared card.
    utilization: tuple[float, float] | None = None


@dataclass(frozen=True)
class GpuRoom:
    """What a job had of one card's memory, in bytes, and who else was on that card."""

    gpu: int
    total: int
    free: int | None  # It is unknown if the job was never seen there.
    neighbours: tuple[Holder, ...]


@dataclass(frozen=True)
class CardFault:
    """One fault of one card. All the XIDs and errors that it causes are gathered here."""

    gpu: int
    uuid: str
    since: float
    last: float  # This is the time of its last XID, or of its start.
    xids: tuple[int, ...] = ()
    needs: Literal["nothing", "reset", "reboot"] = "nothing"
    # The driver says that a card is down. One with only an XID is suspect, until it is seen to work again.
    state: Literal["down", "suspect", "over"] = "suspect"


@dataclass(frozen=True)
class GpuSnapshot:
    driver_version: str
    readings: dict[Gpu, GpuReading]  # Only the GPUs that answered are here.
    holders: dict[str, tuple[Holder, ...]] = field(default_factory=dict)  # Keyed by UUID.
    instances: dict[Gpu, dict[MigInstance, GpuReading]] = field(default_factory=dict)
    lost: dict[Gpu, GpuFailure] = field(default_factory=dict)
    expected: bool = True  # This is False on a host with no evidence of ever having had a GPU.
    out_of_reach: bool = False  # The host has a GPU, but we have no driver library.
    outage: str = ""  # No GPU can be read, for this reason.


# XIDs: the faults that the driver reports. The meanings follow NVIDIA's catalog; the severities are ours.
class XidEvent(NamedTuple):
    gpu: Gpu
    code: int
    time: float


class XidUpdate(NamedTuple):
    watched: frozenset[Gpu]  # XIDs are collected from these GPUs.
    events: tuple[XidEvent, ...]


class XidKind(NamedTuple):
    severity: Literal["info", "warning", "critical"]
    meaning: str
    action: str


_RESET = "reset the GPU"
KINDS: dict[tuple[int, ...], XidKind] = {
    (43, 45): XidKind("info", "A job's channel was stopped or cleaned up", "look for another XID beside it"),
    (63,): XidKind("info", "A memory row was marked for remapping", "reset the GPU when it is next idle"),
    (13, 31): XidKind("warning", "Bad instruction or address", "debug the job; suspect the card if many do"),
    (8, 32, 69): XidKind("warning", "Stalled channel or corrupt command stream", "restart the job"),
    (92,): XidKind("warning", "Many corrected memory errors", "watch the ECC counters"),
    (94,): XidKind("warning", "Memory error confined to one job", "restart that job"),
    (144, 145, 146, 147, 148, 149, 150): XidKind("warning", "NVLink error", "follow the recovery action"),
    (154,): XidKind("warning", "The recovery action changed", "follow the recovery action"),
    (48, 95, 140, 171, 172): XidKind("critical", "Uncorrectable memory error", "reset the GPU and resume"),
    (64,): XidKind("critical", "Row remapping failed", "reset the GPU and contact the vendor"),
    (74,): XidKind("critical", "NVLink fault", "check the links and reset the GPU"),
    (79,): XidKind("critical", "The GPU fell off the bus", "reboot; check power, seating and cooling"),
    (62, 119, 120): XidKind("critical", "An on-board controller halted or timed out", _RESET),
    (46, 109, 158): XidKind("critical", "The GPU timed out", _RESET),
    (155, 156): XidKind("critical", "An NVLink went down, or a part of the GPU was retired", _RESET),
    (151,): XidKind("critical", "An encryption key could not be rotated", "restart the virtual machine"),
    (110, 136, 143): XidKind("critical", "Security, link training or start-up fault", _RESET),
}
OTHER = XidKind("warning", "Unknown Error", "look it up in NVIDIA's Xid catalog")
_BY_CODE = {code: kind for codes, kind in KINDS.items() for code in codes}
CONTAINED_XID, OFF_THE_BUS_XID = 94, 79  # The first is the card's fault, but costs only one job a restart.


def xid_kind(code: int) -> XidKind:
    return _BY_CODE.get(code, OTHER)
