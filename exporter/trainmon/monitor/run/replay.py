"""Tells the points that were read before from new ones, when a run's files are read a second time."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from trainmon.model.logs import LogChunk
from trainmon.model.point import Point, Series


class Replay(NamedTuple):
    """How far the files had been read, before the exporter restarted or the directory went away."""

    until: float  # This is on the writer's clock.
    last: Point | None  # This was the last point of the series that gives the step.
    part: int = 0  # It lay after so many restarts.

    def known(self, chunk: LogChunk, series: Series) -> int:
        """Return how many of the series' first points were read before."""
        if chunk.time <= self.until or (chunk.part < self.part and not chunk.at_end):
            return len(series)
        if chunk.content.clock == "absolute" or chunk.part != self.part or not self.repeats_in(chunk):
            return bisect_right(series.times, self.until)
        # A copy has new times, and so has each checkpoint, so only the steps can tell.
        last_step, steps = self.last.step if self.last else 0, list(series.steps)
        if last_step in steps:
            return len(steps) - steps[::-1].index(last_step)
        return next((index for index, step in enumerate(steps) if step > last_step), len(steps))

    def repeats_in(self, chunk: LogChunk) -> bool:
        """Whether the chunk holds the last known point, or may yet lead up to it."""
        if (last := self.last) is None:
            return False
        points = (zip(each.steps, each.values, strict=True) for each in chunk.content.series)
        same = (
            is_same_value(value, last.value) for each in points for step, value in each if step == last.step
        )
        return not chunk.at_end or any(same)

    def split(
        self, chunk: LogChunk, batch: Mapping[str, Series]
    ) -> tuple[dict[str, Series], dict[str, Series]]:
        """Return the batch's known points, and its new ones."""
        cuts = {tag: self.known(chunk, series) for tag, series in batch.items()}
        return (
            {tag: batch[tag].head(cut) for tag, cut in cuts.items() if cut},
            {tag: batch[tag].tail(cut) for tag, cut in cuts.items() if cut < len(batch[tag])},
        )


def is_same_value(one: float, other: float) -> bool:
    """An event file holds a value in single precision, and JSON in double."""
    return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))
