"""XIDs: the faults that the driver reports. The meanings follow NVIDIA's catalog; the severities are ours."""

from typing import Literal, NamedTuple

from trainmon.model.gpu import Gpu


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


def xid_kind(code: int) -> XidKind:
    return _BY_CODE.get(code, OTHER)
