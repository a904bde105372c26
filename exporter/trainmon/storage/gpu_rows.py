"""GPU readings, downsampled for the history."""

from collections import defaultdict
from statistics import fmean

from trainmon.model.gpu import GpuReading, GpuSnapshot

POLLS_PER_ROW = 5
Figures = tuple[float | None, float | None, float | None, float | None]


def figures_of(reading: GpuReading) -> Figures:
    """Return the temperature, the utilisation, the memory in percent, and the power."""
    used, free = reading.memory_used_bytes, reading.memory_free_bytes
    memory = 100 * used / (used + free) if used is not None and free is not None and used + free else None
    return reading.temperature_celsius, reading.utilization_percent, memory, reading.power_watts


class GpuRows:
    def __init__(self) -> None:
        self._figures: defaultdict[str, list[Figures]] = defaultdict(list)
        self._polls = 0

    def add(self, snapshot: GpuSnapshot, now: float) -> list[tuple[object, ...]]:
        """Return completed rows, with the maxima of temperature and memory and the means of the others."""
        for gpu, reading in snapshot.readings.items():
            self._figures[gpu.uuid].append(figures_of(reading))
        self._polls += 1
        if self._polls % POLLS_PER_ROW != 1:
            return []
        rows: list[tuple[object, ...]] = []
        for uuid, figures in self._figures.items():
            known = ([each for each in column if each is not None] for column in zip(*figures, strict=True))
            merged = zip((max, fmean, max, fmean), known, strict=True)
            rows.append((now, uuid, *(merge(column) if column else None for merge, column in merged)))  # type: ignore[operator]
        self._figures.clear()
        return rows
