"""A few of a run's losses, by which another log of the same job can be recognised."""

import math
from bisect import bisect_left, bisect_right

from trainmon.model.point import Series

FIRST_POINTS = 4  # Two logs may count their steps differently, and still begin with the same values.
ROUND_STEPS = tuple(digit * 10**power for power in range(6) for digit in range(1, 10))

Mark = tuple[int, str]  # This is a step, or minus a point's number, and the loss to three digits.


class Fingerprint:
    def __init__(self) -> None:
        self.marks: set[Mark] = set()
        self._count = 0

    def add(self, losses: Series) -> None:
        steps = losses.steps
        for index in range(min(len(losses), FIRST_POINTS - self._count)):
            self._mark(-1 - self._count - index, losses.values[index])
        self._count += len(losses)
        if len(self.marks) > 2 * len(ROUND_STEPS):
            return
        # One log may count from 0 and the other from 1.
        for step in ROUND_STEPS[
            bisect_left(ROUND_STEPS, steps[0]) : bisect_right(ROUND_STEPS, steps[-1] + 1)
        ]:
            start = bisect_left(steps, step - 1)
            for index in range(start, min(len(steps), start + 2)):
                if step - 1 <= steps[index] <= step:
                    self._mark(step, losses.values[index])

    def _mark(self, place: int, loss: float) -> None:
        if loss and math.isfinite(loss):
            self.marks.add((place, f"{loss:.3g}"))

    def compare(self, other: "Fingerprint") -> tuple[int, int]:
        """Return how many different losses the two share, and at how many steps both have one and disagree."""
        shared = self.marks & other.marks
        both = {step for step, _ in self.marks if step > 0} & {step for step, _ in other.marks}
        return len({loss for _, loss in shared}), len(both - {step for step, _ in shared})
