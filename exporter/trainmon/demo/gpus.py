"""Simulated GPUs, which follow what the demo's trainings are doing."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from trainmon.model.gpu import THROTTLE_REASONS, Gpu, GpuReading, GpuSnapshot, Holder, XidEvent, XidUpdate
from trainmon.model.gpu_fields import DCGM_FIELDS

COUNT = 8
GIB = 2**30
CAPACITY = 80 * GIB
HEALTH = (
    "ecc_",
    "remap",
    "nvlink_flit",
    "nvlink_data",
    "nvlink_re",
    "pcie_replays",
    "recovery",
    "thermal_",
    "power_throttle",
)
IDLE_BIT = 1  # This is a bit of `clock_event_reasons`.
POWER_CAP_WATTS = 610
WARM_CARD = 1  # Heat throttles this card for part of each minute, too briefly for an alert.
WARM_SECONDS = 12
WORN_CARD, WORN_XID, WORN_ERRORS = 7, 92, 37  # This card has corrected memory errors, and one XID.
Activity = Literal["idle", "training", "waiting"]
# Each activity has a utilisation in percent, and a share of real work.
LOADS: dict[Activity, tuple[float, float]] = {"idle": (0, 0), "training": (95, 1), "waiting": (100, 0.1)}


@dataclass
class Card:
    gpu: Gpu
    activity: Activity = "idle"
    memory_bytes: int = 0
    heat: float = 32.0
    millijoules: float = 0.0


class SimulatedGpus:
    def __init__(self) -> None:
        self.cards = [
            Card(Gpu(index, f"GPU-simulated-{index}", "Simulated GPU", None)) for index in range(COUNT)
        ]
        self._random = random.Random(0)
        self._started = self._polled = time.monotonic()
        self._xids: tuple[XidEvent, ...] = (XidEvent(self.cards[WORN_CARD].gpu, WORN_XID, time.time()),)

    def poll(self) -> Iterator[GpuSnapshot]:
        seconds, self._polled = time.monotonic() - self._polled, time.monotonic()
        holders: dict[str, tuple[Holder, ...]] = {
            card.gpu.uuid: (Holder(None, "python", card.memory_bytes, "demo"),) if card.memory_bytes else ()
            for card in self.cards
        }
        yield GpuSnapshot("simulated", {card.gpu: self._read(card, seconds) for card in self.cards}, holders)

    def poll_xids(self) -> Iterator[XidUpdate]:
        events, self._xids = self._xids, ()
        yield XidUpdate(frozenset(card.gpu for card in self.cards), events)

    def _read(self, card: Card, seconds: float) -> GpuReading:
        utilization, work = LOADS[card.activity]
        if card.activity == "training":
            utilization, work = utilization + self._random.randint(-4, 4), self._random.uniform(0.85, 1)
        watts = 70 + 550 * work
        card.heat += (32 + (38 + card.gpu.index) * work - card.heat) * min(1, seconds / 20)
        clock, reasons = self._clock(card, watts)
        card.millijoules += 1000 * watts * seconds
        values: dict[str, float] = {
            field.quantity: 0 for field in DCGM_FIELDS if field.quantity.startswith(HEALTH)
        }
        values |= {
            f"{name}_percent": peak * work
            for name, peak in (("tensor", 55), ("dram", 40), ("memory_utilization", 45), ("sm", 85))
        }
        values |= {
            f"{link}_{way}_mib_per_second": peak * work
            for link, peak in (("pcie", 900), ("nvlink", 20_000))
            for way in ("tx", "rx")
        }
        values |= {
            "utilization_percent": utilization,
            "engine_percent": utilization,
            "temperature_celsius": round(card.heat),
            "memory_celsius": round(card.heat + 6 * work),
            "power_watts": round(watts, 1),
            "power_limit_watts": 700,
            "enforced_limit_watts": 700,
            "energy_millijoules": int(card.millijoules),
            "sm_clock_mhz": clock,
            "memory_clock_mhz": 2619,
            "clock_event_reasons": reasons,
            "ecc_corrected": WORN_ERRORS if card.gpu.index == WORN_CARD else 0,
            "memory_used_bytes": card.memory_bytes,
            "memory_free_bytes": CAPACITY - card.memory_bytes,
            "memory_reserved_bytes": 0,
            "memory_total_bytes": CAPACITY,
            "pcie_generation": 5,
            "pcie_width": 16,
            "nvlink_kib_per_second": 40_000 * 1024 * work,
        }
        return GpuReading.of(values, {})

    def _clock(self, card: Card, watts: float) -> tuple[int, int]:
        """Return the clock in MHz, and the bitmask of what limits it."""
        if card.activity == "idle":
            return 345, IDLE_BIT
        if card.gpu.index == WARM_CARD and (self._polled - self._started) % 60 < WARM_SECONDS:
            return 1410, THROTTLE_REASONS["sw_thermal"]
        return (1935, THROTTLE_REASONS["power_cap"]) if watts > POWER_CAP_WATTS else (1980, 0)
