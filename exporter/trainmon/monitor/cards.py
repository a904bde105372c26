"""The host's GPUs over time: their faults, their memory's trend, and how long each user has held them."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import Literal, NamedTuple

from trainmon.detect.gpu_signs import IDLE
from trainmon.model.gpu import (
    CONTAINED_XID,
    OFF_THE_BUS_XID,
    CardFault,
    Gpu,
    GpuReading,
    GpuSnapshot,
    Holder,
    XidEvent,
    recovery_name,
    xid_kind,
)

BURST_SECONDS = 600.0  # XIDs that are no further apart tell of one fault.
# A run that makes steps so long after an XID has survived it, and so has a card that works.
SURVIVED_SECONDS = 60.0
# GpuMemoryHigh waits so long before it fires, so the trend shows whether memory has gone on growing since.
TREND_SECONDS = 60.0


class UserTime(NamedTuple):
    gpu: Gpu
    user: str
    activity: Literal["busy", "idle"]


class Cards:
    def __init__(self) -> None:
        self.faults: dict[str, CardFault] = {}  # Each UUID has its last fault.
        self.user_seconds: dict[UserTime, float] = defaultdict(float)
        self._used: defaultdict[str, deque[tuple[float, int]]] = defaultdict(deque)

    @property
    def standing_faults(self) -> list[CardFault]:
        return [each for each in self.faults.values() if each.state != "over" and each.needs != "nothing"]

    def restore(self, faults: dict[str, CardFault]) -> None:
        """A card is reset while the exporter is down, so only the driver can say that it is still in trouble."""
        self.faults = {
            uuid: replace(each, state="over") if each.state == "suspect" else each
            for uuid, each in faults.items()
        }

    def take_xid(self, event: XidEvent) -> None:
        if xid_kind(event.code).severity != "critical" and event.code != CONTAINED_XID:
            return
        fault = self._current_fault(event.gpu, event.time)
        fault = replace(fault, last=event.time, xids=(*dict.fromkeys((*fault.xids, event.code)),))
        if event.code != CONTAINED_XID:
            fault = _needing(fault, reboot=event.code == OFF_THE_BUS_XID)
        self.faults[event.gpu.uuid] = fault

    def take_snapshot(self, gpus: GpuSnapshot, seconds: float, now: float) -> None:
        """`seconds` have passed since the reading before, while the driver answered."""
        for gpu, failure in gpus.lost.items():
            if failure.is_gone or failure.recovery_action:
                self._note_down(gpu, failure.recovery_action, now)
        for gpu, reading in gpus.readings.items():
            holders, fault = gpus.holders.get(gpu.uuid, ()), self.faults.get(gpu.uuid)
            if reading.recovery_action:
                self._note_down(gpu, reading.recovery_action, now)
            elif fault and (
                fault.state == "down" or (_works(reading) and now > fault.last + SURVIVED_SECONDS)
            ):
                self.faults[gpu.uuid] = replace(fault, state="over")
            if reading.utilization_percent is not None:
                self._count_time(gpu, holders, seconds, is_busy=reading.utilization_percent > 0)
            if reading.memory_used_bytes is not None:
                used = self._used[gpu.uuid]
                used.append((now, reading.memory_used_bytes))
                while not 0 <= now - used[0][0] <= TREND_SECONDS:
                    used.popleft()

    def trend(self, uuid: str) -> tuple[float, int] | None:
        """Return the last seconds, and by how many bytes the card's memory has grown in them."""
        used = self._used[uuid]
        return (used[-1][0] - used[0][0], used[-1][1] - used[0][1]) if len(used) > 1 else None

    def _current_fault(self, gpu: Gpu, now: float) -> CardFault:
        known = self.faults.get(gpu.uuid)
        if known and (
            known.state == "down" or (known.state == "suspect" and now - known.last < BURST_SECONDS)
        ):
            return known
        return CardFault(gpu.index, gpu.uuid, now, now)

    def _note_down(self, gpu: Gpu, action: int | None, now: float) -> None:
        """`action` is the recovery that the driver asks for. A card that is gone has none, and needs a reboot."""
        fault = _needing(
            self._current_fault(gpu, now), reboot=not action or "reboot" in recovery_name(action)
        )
        self.faults[gpu.uuid] = replace(fault, state="down")

    def _count_time(self, gpu: Gpu, holders: tuple[Holder, ...], seconds: float, *, is_busy: bool) -> None:
        """Sharers split the time evenly. One whose own processes are known to rest is idle on a busy card."""
        users = {each.user for each in holders if each.computes}
        for user in filter(None, users):
            loads = [each.utilization for each in holders if each.user == user and each.computes]
            works = is_busy and any(load is None or load[0] > 0 for load in loads)
            # Both series exist from the start, so that `increase()` misses no part of either.
            self.user_seconds[UserTime(gpu, user, "busy")] += works * seconds / len(users)
            self.user_seconds[UserTime(gpu, user, "idle")] += (not works) * seconds / len(users)


def _needing(fault: CardFault, *, reboot: bool) -> CardFault:
    return replace(fault, needs="reboot" if reboot or fault.needs == "reboot" else "reset")


def _works(reading: GpuReading) -> bool:
    """A kernel that hangs reads 100% too, but it moves no memory."""
    return min(reading.utilization_percent or 0, reading.memory_utilization_percent or 0) > IDLE
