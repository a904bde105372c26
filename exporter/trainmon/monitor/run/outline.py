"""The rough shape of a whole curve, in a fixed space."""

import math
from dataclasses import dataclass, field

from trainmon.model.point import Series

MAX_BUCKETS = 20
# A longer batch is sampled, so many times for each bucket. That changes no mean that an eye could see.
MAX_SAMPLES, BUCKET_SAMPLES = 500, 25


@dataclass
class Outline:
    tag: str
    width: int = 1  # A bucket holds this many steps.
    # Each has the sum and the count of its finite values, and the count of the others.
    buckets: dict[int, tuple[float, int, int]] = field(default_factory=dict)

    def add(self, series: Series) -> None:
        buckets = min(MAX_BUCKETS, 1 + abs(series.steps[-1] - series.steps[0]) // self.width)
        stride = 1 + len(series) // (buckets * BUCKET_SAMPLES) if len(series) >= MAX_SAMPLES else 1
        for step, value in zip(series.steps[::stride], series.values[::stride], strict=True):
            self._add(int(step), (float(value), 1, 0) if math.isfinite(value) else (0.0, 0, 1))

    def continue_from(self, earlier: "Outline") -> None:
        while self.width < earlier.width:
            self._widen()
        for index, bucket in earlier.buckets.items():
            self._add(index * earlier.width, bucket)

    def means(self) -> list[float]:
        """A bucket whose values are mostly NaN or infinite gives NaN."""
        buckets = (bucket for _, bucket in sorted(self.buckets.items()))
        return [total / finite if finite > others else math.nan for total, finite, others in buckets]

    def _add(self, step: int, more: tuple[float, int, int]) -> None:
        index = step // self.width
        total, finite, others = self.buckets.get(index, (0.0, 0, 0))
        self.buckets[index] = total + more[0], finite + more[1], others + more[2]
        while len(self.buckets) > MAX_BUCKETS:
            self._widen()

    def _widen(self) -> None:
        narrow, self.buckets = self.buckets, {}
        self.width *= 2
        for index, (total, finite, others) in narrow.items():
            known = self.buckets.get(index // 2, (0.0, 0, 0))
            self.buckets[index // 2] = known[0] + total, known[1] + finite, known[2] + others
