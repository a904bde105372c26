"""Histograms, and the five numbers that sum one up."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from trainmon.model.point import NEAR_ZERO, Histogram, Spread

# A bucket nearly always straddles NEAR_ZERO. The share is reported if such buckets hold at most this much.
UNDECIDED_SHARE = 0.005
# Below this share of the mean square, the variance is lost in the rounding of float32 sums.
RESOLVED_VARIANCE = 1e-5


class Distribution(NamedTuple):
    histogram: Histogram
    spread: Spread


def distribution(
    edges: Sequence[float], counts: Sequence[float], sums: tuple[float, float] | None = None
) -> Distribution | None:
    """Build a distribution, or return None if the histogram is empty or malformed.

    `sums` are the sums of the values and of their squares. Without them, buckets' midpoints are used.
    """
    edges, counts = list(edges), list(counts)
    total = sum(counts)
    if not (len(edges) == len(counts) + 1 and 0 < total < math.inf and min(counts) >= 0):
        return None
    if not math.isfinite(sum(edges)) or edges != sorted(edges):
        return None
    mean, variance = _moments(edges, counts, total, sums)
    if not math.isfinite(variance):
        return None
    spread = Spread(edges[0], edges[-1], mean, math.sqrt(variance), _near_zero(edges, counts, total))
    return Distribution(Histogram(edges, counts), spread)


def _moments(
    edges: list[float], counts: list[float], total: float, sums: tuple[float, float] | None
) -> tuple[float, float]:
    if sums and sums[1] > 0:
        mean, square = sums[0] / total, sums[1] / total
        if square - mean * mean > RESOLVED_VARIANCE * square:
            return mean, square - mean * mean
    middles = [((edges[i] + edges[i + 1]) / 2, count / total) for i, count in enumerate(counts) if count]
    mean = sum(middle * share for middle, share in middles)
    return mean, sum((middle - mean) * (middle - mean) * share for middle, share in middles)


def _near_zero(edges: list[float], counts: list[float], total: float) -> float | None:
    # These bound the edges near zero.
    first, last = bisect_left(edges, -NEAR_ZERO), bisect_right(edges, NEAR_ZERO)
    inside = sum(counts[first : max(first, last - 1)])
    touching = sum(counts[max(0, first - 1) : last])
    return inside / total if touching - inside <= UNDECIDED_SHARE * total else None
