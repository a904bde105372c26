"""A long curve in a few points, with every spike still in it."""

import numpy


def minmax_indices(points: numpy.ndarray, buckets: int) -> numpy.ndarray:
    """Pick each bucket's minimum, maximum and first non-finite point, and the ends of each attempt."""
    count = len(points)
    if count <= 2 * buckets:
        return numpy.arange(count)
    width = -(-count // buckets)
    grid = numpy.pad(points["value"], (0, -count % width), mode="edge").reshape(-1, width)
    finite, starts = numpy.isfinite(grid), numpy.arange(0, count, width)
    lowest = numpy.where(finite, grid, numpy.inf).argmin(axis=1)
    highest = numpy.where(finite, grid, -numpy.inf).argmax(axis=1)
    invalid = (starts + finite.argmin(axis=1))[~finite.all(axis=1)]
    resumes = numpy.flatnonzero(numpy.diff(points["step"]) < 0)[:buckets]
    chosen = numpy.concatenate(
        [starts + lowest, starts + highest, invalid, resumes, resumes + 1, [0, count - 1]]
    )
    return numpy.unique(chosen.clip(max=count - 1))


def means_around(points: numpy.ndarray, indices: numpy.ndarray, reach: int) -> numpy.ndarray:
    """Return the mean of the finite values within `reach` points of each index, inside its own attempt."""
    values = points["value"]
    finite = numpy.isfinite(values)
    edges = numpy.concatenate([[0], numpy.flatnonzero(numpy.diff(points["step"]) < 0) + 1, [len(points)]])
    attempt = numpy.searchsorted(edges, indices, side="right")
    # The window is symmetric, or a falling curve would begin too low and end too high.
    reaches = numpy.minimum(reach, numpy.minimum(indices - edges[attempt - 1], edges[attempt] - 1 - indices))
    bounds = numpy.stack([indices - reaches, indices + reaches + 1], axis=1).ravel()
    # Each window is summed by itself: a running sum would lose all later values to one huge spike.
    with numpy.errstate(all="ignore"):
        sums = numpy.add.reduceat(numpy.append(numpy.where(finite, values, 0), 0), bounds)[::2]
        counts = numpy.diff(numpy.concatenate([[0], numpy.cumsum(finite)])[bounds].reshape(-1, 2)).ravel()
        return numpy.asarray(sums / counts)
