"""Bars that show a running mean, which is whole only at the end of an epoch."""

import math

from trainmon.sources.printed.records import Position, Record


class RunningMeans:
    def __init__(self) -> None:
        self.end: Record | None = None  # A later line of the same epoch may replace it.
        self._epoch: Position | None = None  # This was the last to have an end.
        self._length: int | None = None

    def add(self, record: Record) -> None:
        """Keep the line if it ends its epoch, or if its mean has turned NaN."""
        layout = record.reader.layout
        count, length = record.position if layout.step else (0, 0)
        if self._length is None:
            self._length = length
        # A bar of another length in the same epoch is an evaluation's.
        is_whole = count == length and (length == self._length or record.epoch != self._epoch)
        if is_whole or not math.isfinite(record.values[layout.loss or 0]):
            self.end, self._epoch = record, record.epoch

    def take(self) -> Record | None:
        record, self.end = self.end, None
        return record
