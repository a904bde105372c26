"""A whole curve in bounded memory: means of blocks, which grow as the run does."""

import math
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from trainmon.model.lazy import Array

MAX_BLOCKS = 128


class Window(NamedTuple):
    first_step: int
    mean: float


class BlockMeans:
    def __init__(self) -> None:
        self.blocks: list[Window] = []
        self.block_points = 1
        self._first_step = 0
        self._sum = 0.0
        self._count = 0

    @property
    def points(self) -> int:
        return len(self.blocks) * self.block_points

    def add(self, step: int, value: float) -> bool:
        """Add a point, and return whether it completed a block."""
        if not self._count:
            self._first_step = step
        self._sum += value
        self._count += 1
        if self._count < self.block_points:
            return False
        self.blocks.append(Window(self._first_step, self._sum / self._count))
        self._sum, self._count = 0.0, 0
        if len(self.blocks) == MAX_BLOCKS:
            self.blocks = self.windows(2)
            self.block_points *= 2
        return True

    @property
    def room(self) -> int:
        """Return how many more points can be added without completing a block."""
        return self.block_points - self._count - 1

    def skim(self, steps: Array, values: Array) -> None:
        if not self._count:
            self._first_step = int(steps[0])
        self._sum += float(values.sum())
        self._count += len(values)

    def windows(self, size: int) -> list[Window]:
        """Return means of `size` blocks each, aligned so that the last one ends at the newest block."""
        blocks, means = self.blocks, [block.mean for block in self.blocks]
        return [
            Window(blocks[start].first_step, math.fsum(means[start : start + size]) / size)
            for start in range(len(blocks) % size, len(blocks), size)
        ]

    def noise(self, size: int) -> float:
        """Return the standard error of a window's mean."""
        return scatter([block.mean for block in self.blocks]) / math.sqrt(size)


def scatter(values: list[float]) -> float:
    """Estimate a robust standard deviation about a smooth trend, from second differences."""
    slopes = [later - earlier for earlier, later in pairwise(values)]
    bends = [abs(later - earlier) for earlier, later in pairwise(slopes)]
    return 1.48 * median(bends) / math.sqrt(6) if bends else 0.0
