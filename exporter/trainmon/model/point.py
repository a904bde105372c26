"""What a run logs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Point(NamedTuple):
    step: int
    time: float  # This is on the writer's clock.
    value: float


@dataclass(frozen=True)
class Series:
    """Some points of one tag, in the order they were written. They are columns, since there may be millions."""

    tag: str
    steps: Sequence[int]
    times: Sequence[float]
    values: Sequence[float]

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def last(self) -> Point:
        return Point(self.steps[-1], self.times[-1], self.values[-1])

    def head(self, stop: int) -> "Series":
        return Series(self.tag, self.steps[:stop], self.times[:stop], self.values[:stop])

    def tail(self, start: int) -> "Series":
        return Series(self.tag, self.steps[start:], self.times[start:], self.values[start:])


class SeriesBuilder:
    """Sorts single points into series."""

    def __init__(self) -> None:
        self._columns: dict[str, tuple[list[int], list[float], list[float]]] = {}

    def add(self, tag: str, step: int, time: float, value: float) -> None:
        if tag not in self._columns:
            self._columns[tag] = ([], [], [])
        steps, times, values = self._columns[tag]
        steps.append(step)
        times.append(time)
        values.append(value)

    def build(self) -> list[Series]:
        return [Series(tag, *columns) for tag, columns in self._columns.items()]


def json_number(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
