"""What a run's GPUs say of it, against what they said while it trained."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from statistics import fmean, median
from typing import Literal, NamedTuple

from trainmon.model.finding import Localized
from trainmon.model.gpu import THROTTLE_REASONS, GpuReading

BUSY, IDLE = 90, 5  # These are percent.
# These are shares of the run's usual power, since a fixed wattage would mislead.
LOW_POWER, LOWEST_POWER = 0.8, 0.35
RECENT_READINGS, TRAINING_READINGS = 5, 40
# A busy GPU normally runs at its power cap, so that reason is left out.
THROTTLED = sum(bit for reason, bit in THROTTLE_REASONS.items() if reason != "power_cap")

GpuState = Literal["idle", "working", "spinning"]


class Load(NamedTuple):
    utilization: float
    watts: float
    memory: float | None  # This is the memory's utilisation.

    @classmethod
    def over(cls, loads: Collection["Load"], average: Callable[[list[float]], float]) -> "Load":
        memory = [each.memory for each in loads if each.memory is not None]
        utilization, watts = [each.utilization for each in loads], [each.watts for each in loads]
        return cls(average(utilization), average(watts), average(memory) if memory else None)


class GpuSigns:
    def __init__(self) -> None:
        self.now: Mapping[str, GpuReading] = {}  # Keyed by UUID.
        self.is_shared = False  # The load in a reading is the run's own share, beside a busy neighbour.
        self._recent: dict[str, deque[Load]] = {}
        self._training: dict[str, deque[tuple[float, float | None]]] = {}  # Each is utilisation and clock.
        self._usual: deque[Load] = deque(maxlen=600)  # Each is the mean over the GPUs.

    def add(self, readings: Mapping[str, GpuReading], *, training: bool) -> None:
        self.now = readings
        loads = {
            uuid: Load(each.utilization_percent, each.power_watts or 0, each.memory_utilization_percent)
            for uuid, each in readings.items()
            if each.utilization_percent is not None
        }
        self._recent = {uuid: self._recent.get(uuid) or deque(maxlen=RECENT_READINGS) for uuid in loads}
        for uuid, load in loads.items():
            self._recent[uuid].append(load)
        if training and loads:
            for uuid, load in loads.items():
                self._training.setdefault(uuid, deque(maxlen=TRAINING_READINGS)).append(
                    (load.utilization, readings[uuid].sm_clock_mhz)
                )
            self._usual.append(Load.over(loads.values(), fmean))

    @property
    def current(self) -> Load | None:
        return Load.over(self._each(), fmean) if self._recent else None

    @property
    def usual(self) -> Load | None:
        return Load.over(self._usual, median) if self._usual else None

    def training_load(self, uuid: str) -> tuple[float | None, float | None]:
        """Return a GPU's mean utilisation and its usual clock over the recent steps."""
        readings = self._training.get(uuid, ())
        if len(readings) < RECENT_READINGS:
            return None, None
        clocks = [clock for _, clock in readings if clock]
        return fmean(percent for percent, _ in readings), median(clocks) if clocks else None

    def _each(self) -> list[Load]:
        return [Load.over(loads, median) for loads in self._recent.values()]

    def states(self, *, peers: bool) -> set[GpuState]:
        """Return what the GPUs are doing. With `peers`, there are others that each could be waiting for."""
        usual = self.usual
        return {_state(load, usual, peers=peers) for load in self._each()}

    def is_idle(self, uuid: str) -> bool | None:
        percent = self.now[uuid].utilization_percent if uuid in self.now else None
        return None if percent is None or IDLE < percent < BUSY else percent <= IDLE

    def why_slow(self) -> Localized | None:
        for reading in self.now.values():
            if (reading.clock_event_reasons or 0) & THROTTLED:
                heat = (
                    "" if reading.temperature_celsius is None else f" ({reading.temperature_celsius:.0f} °C)"
                )
                return Localized(
                    f"A GPU is throttling{heat}: check its cooling and power supply.",
                    f"有 GPU 正在降频{heat}：请检查散热和供电。",
                )
        current, before = self.current, self.usual
        if current and before and current.utilization < 0.75 * before.utilization:
            now, usual = f"{current.utilization:.0f}%", f"{before.utilization:.0f}%"
            return Localized(
                f"The GPUs are idle more than before ({now} busy, from {usual}): they wait for data or storage.",
                f"GPU 空闲时间变多（利用率从 {usual} 降至 {now}）：正在等待数据或存储。",
            )
        return None


def _state(load: Load, usual: Load | None, *, peers: bool) -> GpuState:
    """A kernel that waits reads 100% too, but it moves no memory and draws little power."""
    if load.utilization < BUSY:
        return "idle" if load.utilization <= IDLE else "working"
    power = load.watts / usual.watts if usual and usual.watts else 1.0
    if load.memory is None or (usual and (usual.memory or 0) <= IDLE):
        spins = peers and power < LOW_POWER
    else:
        spins = load.memory <= IDLE or (peers and power < LOWEST_POWER)
    return "spinning" if spins else "working"
