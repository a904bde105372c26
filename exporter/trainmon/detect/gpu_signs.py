"""What a run's GPUs say of it, against what they said while it trained."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean, median

from trainmon.model.finding import Localized
from trainmon.model.gpu import GpuReading

BUSY, IDLE = 90, 5  # These are percent.
LOW_POWER = 0.7  # This is a share of the run's usual power, since a fixed wattage would mislead.
# These bits are hardware slowdown, heat and the power brake. The power cap is normal.
THROTTLED = 0x8 | 0x20 | 0x40 | 0x80


class GpuSigns:
    def __init__(self) -> None:
        self.now: Mapping[str, GpuReading] = {}  # Keyed by UUID.
        self._recent: deque[tuple[float, float]] = deque(maxlen=5)  # Each is utilisation and watts.
        self._usual: deque[tuple[float, float]] = deque(maxlen=600)

    def add(self, readings: Mapping[str, GpuReading], *, training: bool) -> None:
        self.now = readings
        known = [each for each in readings.values() if each.utilization_percent is not None]
        if not known:
            self._recent.clear()
            return
        utilization = fmean(each.utilization_percent or 0 for each in known)
        self._recent.append((utilization, fmean(each.power_watts or 0 for each in known)))
        if training:
            self._usual.append(self._recent[-1])

    def _compare(self, column: int) -> tuple[float, float] | None:
        if not (self._recent and self._usual):
            return None
        return median(each[column] for each in self._recent), median(each[column] for each in self._usual)

    @property
    def utilization(self) -> tuple[float, float] | None:
        """Return the current and the usual value."""
        return self._compare(0)

    @property
    def power(self) -> tuple[float, float] | None:
        return self._compare(1)

    @property
    def working(self) -> bool:
        """A kernel that waits for a peer reads 100% too, but draws little power."""
        utilization, power = self.utilization, self.power
        return bool(utilization and power and utilization[0] > IDLE and power[0] > LOW_POWER * power[1] > 0)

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
        if (utilization := self.utilization) and utilization[0] < 0.75 * utilization[1]:
            now, usual = (f"{percent:.0f}%" for percent in utilization)
            return Localized(
                f"The GPUs are idle more than before ({now} busy, from {usual}): they wait for data or storage.",
                f"GPU 空闲时间变多（利用率从 {usual} 降至 {now}）：正在等待数据或存储。",
            )
        return None
