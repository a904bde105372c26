"""GPU readings, downsampled for the history."""

from collections import defaultdict
from statistics import fmean

from trainmon.model.gpu import GpuReading, GpuSnapshot

POLLS_PER_ROW = 5
MEMORY_JUMP = 5.0  # A change of so many percent gets a row at once, since a crash may follow.
Row = tuple[object, ...]
Figures = tuple[float | None, float | None, float | None, float | None]


def figures_of(reading: GpuReading) -> Figures:
    """Return the temperature, the utilisation, the memory in percent, and the power."""
    memory = reading.memory_share and 100 * reading.memory_share
    return reading.temperature_celsius, reading.utilization_percent, memory, reading.power_watts


class GpuRows:
    def __init__(self) -> None:
        self._waiting: defaultdict[str, list[tuple[float, Figures]]] = defaultdict(list)
        self._written_memory: dict[str, float] = {}
        self._polls = 0

    def add(self, snapshot: GpuSnapshot, now: float) -> list[Row]:
        """Return the rows that are complete."""
        rows: list[Row] = []
        self._polls += 1
        for gpu, reading in snapshot.readings.items():
            figures = figures_of(reading)
            memory = figures[2] or 0.0
            jumped = abs(memory - self._written_memory.get(gpu.uuid, memory)) >= MEMORY_JUMP
            if jumped:
                rows += self._merge(gpu.uuid)
            self._waiting[gpu.uuid].append((now, figures))
            if jumped or self._polls % POLLS_PER_ROW == 1:
                rows += self._merge(gpu.uuid)
                self._written_memory[gpu.uuid] = memory
        return rows

    def _merge(self, uuid: str) -> list[Row]:
        """Make the waiting readings one row, with the maxima of temperature and memory and the means of the others."""
        if not (waiting := self._waiting.pop(uuid, None)):
            return []
        columns = zip(*(figures for _, figures in waiting), strict=True)
        known = ([each for each in column if each is not None] for column in columns)
        merged = zip((max, fmean, max, fmean), known, strict=True)
        return [(waiting[-1][0], uuid, *(merge(column) if column else None for merge, column in merged))]  # type: ignore[operator]
