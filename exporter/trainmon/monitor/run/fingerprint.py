"""A few of a run's losses, by which another log of the same job can be recognised."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from trainmon.model.point import Series
from trainmon.model.run import StepUnit

FIRST_POINTS = 4  # Two logs may count their steps differently, and still begin with the same values.
ROUND_STEPS = tuple(digit * 10**power for power in range(6) for digit in range(1, 10))
ROUNDING = 0.011  # A value that was rounded twice may differ by this share.
SCATTER_FACTOR = 2
LEAST_GAP = 0.1  # Curves that lie closer than this share may be one, seen through a mean.

Mark = tuple[int, str]  # This is a step, or minus a point's number, and the loss to three digits.


class Likeness(NamedTuple):
    shared: int  # So many different values are in both.
    differing: int  # At so many steps both have a loss, and they disagree.
    far: bool  # They lie further apart than a running mean or another rank's batches would explain.

    def shares(self, values: int) -> bool:
        """Jobs with one seed begin alike, so what follows must agree too."""
        return self.shared >= values and self.differing <= self.shared // 10


@dataclass
class Fingerprint:
    """The history stores it."""

    marks: set[Mark] = field(default_factory=set)
    unit: StepUnit = "step"
    norms: set[tuple[Mark, str]] = field(default_factory=set)  # These were logged with those losses.
    count: int = 0

    def add(self, losses: Series, norms: Series | None = None) -> None:
        steps = losses.steps
        if not self.count:  # Any marks are an earlier attempt's.
            self.marks = self._before(steps[0])
        places = [
            (-1 - self.count - index, index) for index in range(min(len(losses), FIRST_POINTS - self.count))
        ]
        self.count += len(losses)
        rounds = ROUND_STEPS[bisect_left(ROUND_STEPS, steps[0]) : bisect_right(ROUND_STEPS, steps[-1] + 1)]
        # One log may count from 0 and the other from 1.
        for step in rounds if len(self.marks) <= 2 * len(ROUND_STEPS) else ():
            start = bisect_left(steps, step - 1)
            near = range(start, min(len(steps), start + 2))
            places += [(step, index) for index in near if step - 1 <= steps[index] <= step]
        for place, index in places:
            if (loss := losses.values[index]) and math.isfinite(loss):
                self.marks.add(mark := (place, f"{loss:.3g}"))
                if norms and len(norms) == len(losses) and 0 < norms.values[index] < math.inf:
                    self.norms.add((mark, f"{norms.values[index]:.3g}"))

    def continue_from(self, earlier: "Fingerprint", first_step: int | None) -> None:
        """A resume may have too few marks of its own, and its log may still hold the steps before it."""
        self.marks |= earlier._before(math.inf if first_step is None else first_step)

    def _before(self, step: float) -> set[Mark]:
        return {mark for mark in self.marks if 0 < mark[0] < step}

    def shared(self, other: "Fingerprint") -> int:
        return len(
            {loss for _, loss in self.marks & other.marks} | {norm for _, norm in self.norms & other.norms}
        )

    def compare(self, other: "Fingerprint") -> Likeness:
        own, others = self._by_step(), other._by_step()
        steps = own.keys() & others.keys() if self.unit == other.unit else ()
        gaps = [min(_gap(one, two) for one in own[step] for two in others[step]) for step in steps]
        differing = sum(gap > ROUNDING for gap in gaps)
        usual = SCATTER_FACTOR * max(_scatter(own), _scatter(others)) if gaps else 0.0
        return Likeness(
            self.shared(other), differing, far=len(gaps) > 1 and median(gaps) > max(LEAST_GAP, usual)
        )

    def _by_step(self) -> dict[int, list[float]]:
        found = defaultdict(list)
        for step, loss in sorted(self.marks):
            if step > 0:
                found[step].append(float(loss))
        return found


def _gap(one: float, other: float) -> float:
    return abs(one - other) / max(abs(one), abs(other))


def _scatter(by_step: dict[int, list[float]]) -> float:
    """Return by what share the loss usually changes from one mark to the next."""
    gaps = [_gap(one[0], other[0]) for one, other in pairwise(by_step.values())]
    return median(gaps) if gaps else 0.0
