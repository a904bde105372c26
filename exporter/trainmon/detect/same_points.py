"""Whether two logs hold the same losses, as far as each has printed them."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from trainmon.model.point import Series
from trainmon.model.run import StepUnit

# Both logs keep their first points and those at steps such as 7, 120 and 3,400, so the samples overlap.
FIRST_POINTS = 32
KEPT_STEPS = sorted({digits * 10**power for power in range(8) for digits in range(1, 100)})
INDEXED_POINTS, INDEXED_STEPS = 2, {digit * 10**power for power in range(9) for digit in (1, 2, 3, 5)}
MAX_POINTS = 2000
ENOUGH_VALUES = 10
SINGLE_PRECISION = 1e-6

Ends = tuple[list[int], list[float], StepUnit]


class Comparison(NamedTuple):
    differs: bool = False  # At a step that both have, the losses are not equal.
    values: int = 0  # Otherwise, they share this many different losses.

    @property
    def is_same(self) -> bool:
        """Jobs of one seed begin alike, so a few losses prove nothing."""
        return self.values >= ENOUGH_VALUES


class LossSample:
    def __init__(
        self, steps: Iterable[int] = (), losses: Iterable[float] = (), unit: StepUnit = "step"
    ) -> None:
        self.unit = unit
        self.steps, self.losses = array("q", steps), array("d", losses)
        # The most decimals and digits among the first `_measured` losses.
        self._decimals = self._digits = self._measured = 0

    def add(self, losses: Series) -> None:
        steps, indices = losses.steps, set(range(min(len(losses), FIRST_POINTS - len(self.steps))))
        for kept in KEPT_STEPS[bisect_left(KEPT_STEPS, steps[0]) : bisect_right(KEPT_STEPS, steps[-1] + 1)]:
            start = bisect_left(steps, kept - 1)  # One log may count from 0 and the other from 1.
            indices.update(each for each in (start, start + 1) if each < len(steps) and steps[each] <= kept)
        for index in sorted(indices)[: max(0, MAX_POINTS - len(self.steps))]:
            self.steps.append(int(steps[index]))
            self.losses.append(losses.values[index])

    def clear(self) -> None:
        del self.steps[:], self.losses[:]
        self._decimals = self._digits = self._measured = 0

    def ends(self) -> Ends:
        """Return its first and last points, which are few enough to be stored with every push."""
        rest = max(FIRST_POINTS, len(self.steps) - FIRST_POINTS)
        steps = [*self.steps[:FIRST_POINTS], *self.steps[rest:]]
        return steps, [*self.losses[:FIRST_POINTS], *self.losses[rest:]], self.unit

    @property
    def keys(self) -> set[tuple[int, str]]:
        """Return a few rounded losses for an index: a log with the same points shares at least one."""
        points = enumerate(zip(self.steps, self.losses, strict=True))
        return {
            (at, f"{loss:.3g}")
            for index, (step, loss) in points
            for at in (step, step + 1)
            if at in INDEXED_STEPS or (index < INDEXED_POINTS and at == step)
        }

    def compare(self, other: "LossSample") -> Comparison:
        if self.unit != other.unit:
            return Comparison()
        theirs = defaultdict(list)  # A resumed job has two losses for the steps that it made again.
        for step, loss in zip(other.steps, other.losses, strict=True):
            theirs[step].append(loss)
        tries = [self._compare(other, theirs, shift) for shift in (0, 1, -1)]
        agreeing = [each for each in tries if each.values]
        return max(agreeing, default=tries[0])

    def _compare(self, other: "LossSample", theirs: dict[int, list[float]], shift: int) -> Comparison:
        shared = set()
        for step, loss in zip(self.steps, self.losses, strict=True):
            if candidates := theirs.get(step + shift):
                slack = max(self._rounding(loss), other._rounding(loss))
                if not any(abs(loss - each) <= slack or str(loss) == str(each) for each in candidates):
                    return Comparison(differs=True)
                shared.add(str(loss))
        return Comparison(values=len(shared))

    def _rounding(self, loss: float) -> float:
        """Return how far a loss may be from what was printed, be that with fixed decimals or significant digits."""
        for each in filter(math.isfinite, self.losses[self._measured :]):
            _, digits, exponent = Decimal(repr(each)).as_tuple()
            self._decimals, self._digits = max(self._decimals, -int(exponent)), max(self._digits, len(digits))
        self._measured = len(self.losses)
        if not (loss and math.isfinite(loss)):
            return 0.0
        place = max(-self._decimals, math.floor(math.log10(abs(loss))) + 1 - self._digits)
        return 10.0**place / 2 + SINGLE_PRECISION * abs(loss)
