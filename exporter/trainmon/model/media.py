"""Histograms, text and images. Only their place in a file is kept; they are read again to be shown."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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
