"""Tells the points that were read before from new ones, when a run's files are read a second time."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from trainmon.model.logs import LogChunk
from trainmon.model.point import Point, Series


class Replay(NamedTuple):
    """How far the files had been read, before the exporter restarted or the directory went away."""

    until: float  # This is on the writer's clock.
    last: Point | None  # This was the last point of the series that gives the step.

    def known(self, chunk: LogChunk, series: Series) -> int:
        """Return how many of the series' first points were read before."""
        if chunk.time <= self.until:
            return len(series)
        if chunk.content.dated or not self.repeats_in(chunk):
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
        same = (_same(value, last.value) for each in points for step, value in each if step == last.step)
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

    def launches_in(self, chunk: LogChunk) -> list[LogChunk]:
        """Cut a log with no clock in two, if its steps begin again right after the last known point."""
        content, last = chunk.content, self.last
        if last is None or chunk.time <= self.until:
            return [chunk]
        starts = [(each, _starts(each)) for each in content.series]
        found = (
            number
            for series, indices in starts
            for number, index in enumerate(indices)
            if series.steps[index - 1] == last.step and _same(series.values[index - 1], last.value)
        )
        if (number := next(found, None)) is None:
            return [chunk]
        # A series that does not begin again may be either launch's, so it is left out.
        cuts = [(series, indices[number]) for series, indices in starts if number < len(indices)]
        known = replace(content, series=[each.head(cut) for each, cut in cuts], time=self.until, step=None)
        new = replace(content, series=[each.tail(cut) for each, cut in cuts], anew=False, damaged=0)
        return [replace(chunk, content=known), replace(chunk, content=new)]


def _starts(series: Series) -> list[int]:
    """Return the indices at which its steps go back."""
    return [index for index in range(1, len(series)) if series.steps[index] < series.steps[index - 1]]


def _same(one: float, other: float) -> bool:
    """An event file holds a value in single precision, and JSON in double."""
    return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))
