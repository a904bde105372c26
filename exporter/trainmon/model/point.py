"""What a run logs: numbers, and where its histograms, text and images lie."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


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


def in_a_row(parts: Iterable[Series]) -> list[Series]:
    """Return one series for each tag, with the points of its parts one after the other."""
    found: dict[str, tuple[list[int], list[float], list[float]]] = {}
    for part in parts:
        steps, times, values = found.setdefault(part.tag, ([], [], []))
        steps += part.steps
        times += part.times
        values += part.values
    return [Series(tag, *columns) for tag, columns in found.items()]


def json_number(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"


# Histograms, text and images. Only their place in a file is kept; they are read again to be shown.
MediaKind = Literal["histogram", "text", "image"]

NEAR_ZERO = 1e-6


class Spread(NamedTuple):
    """A histogram in five numbers."""

    min: float
    max: float
    mean: float
    std: float
    # This is the share of values within NEAR_ZERO of 0, or None if the buckets are too coarse.
    near_zero: float | None


class Media(NamedTuple):
    kind: MediaKind
    tag: str
    step: int
    time: float
    offset: int  # This is its record's offset in the file.
    spread: Spread | None = None
    part: int = 0  # A record may hold a batch of images.


@dataclass(frozen=True)
class Histogram:
    edges: list[float]  # There is one more edge than there are counts.
    counts: list[float]


@dataclass(frozen=True)
class Image:
    encoded: bytes  # This is PNG, JPEG or GIF, as the writer stored it.
    others: tuple[bytes, ...] = ()  # These follow it in its batch.
