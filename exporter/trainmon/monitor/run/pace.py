"""How a run's recent steps were spent, from its ranks' timings, its logged ones, or its processes."""

from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from trainmon.detect.waiting import Load
from trainmon.model.host import TreeUsage
from trainmon.model.point import Series

MIN_STEPS = 10
MARKS = 20
STALL_FACTOR = 5
LOGGED_POINTS, MIN_LOGGED_POINTS = 30, 10


class Mark(NamedTuple):
    """A rank's totals at one moment."""

    seconds: float  # It has trained for so long, outside any phase.
    step: int
    data_wait: float | None
    looks: tuple[int, int]


class Shares(NamedTuple):
    data_wait: float | None
    peer_wait: float | None
    looks: int


class RecentSteps:
    def __init__(self, window: float) -> None:
        self._window = window
        self._marks: deque[Mark] = deque()

    def add(self, mark: Mark) -> None:
        marks = self._marks
        if marks and (
            mark.step < marks[-1].step or (mark.data_wait is None) != (marks[-1].data_wait is None)
        ):
            marks.clear()
        usual = (marks[-1].seconds - marks[0].seconds) / max(1, len(marks) - 1) if marks else 0.0
        if len(marks) > 1 and mark.seconds - marks[-1].seconds > max(self._window, STALL_FACTOR * usual):
            marks.clear()  # A stall is no step.
        if len(marks) > 1 and marks[-1].seconds - marks[-2].seconds < self._window / MARKS:
            marks.pop()
        marks.append(mark)
        while len(marks) > 2 and self._is_enough(marks[1], mark):
            marks.popleft()

    def _is_enough(self, first: Mark, last: Mark) -> bool:
        return last.seconds - first.seconds >= self._window and last.step - first.step >= MIN_STEPS

    @property
    def shares(self) -> Shares | None:
        if not self._marks or not self._is_enough(first := self._marks[0], last := self._marks[-1]):
            return None
        waited = None if last.data_wait is None else last.data_wait - (first.data_wait or 0)
        looks, waiting = last.looks[0] - first.looks[0], last.looks[1] - first.looks[1]
        data_wait = waited and min(1.0, max(0.0, waited / (last.seconds - first.seconds)))
        return Shares(data_wait, waiting / looks if looks > 0 else None, looks)


class LoggedWait:
    """The share of the step that a framework says it has waited."""

    def __init__(self) -> None:
        self._shares: deque[float] = deque(maxlen=LOGGED_POINTS)

    def add(self, by_role: Mapping[str, Series]) -> None:
        waits, steps = by_role.get("data_seconds"), by_role.get("step_seconds")
        if percents := by_role.get("data_percent"):
            shares = [each / 100 for each in percents.values[-LOGGED_POINTS:]]
        elif waits and steps and len(waits) == len(steps):
            pairs = zip(waits.values[-LOGGED_POINTS:], steps.values[-LOGGED_POINTS:], strict=True)
            shares = [wait / whole for wait, whole in pairs if whole > 0]
        else:
            return
        self._shares.extend(each for each in shares if 0 <= each <= 1)

    @property
    def share(self) -> float | None:
        return median(self._shares) if len(self._shares) >= MIN_LOGGED_POINTS else None


def load_between(before: TreeUsage, now: TreeUsage) -> Load | None:
    if now.time <= before.time or now.pids != before.pids:
        return None
    cores = (now.cpu_seconds - before.cpu_seconds) / (now.time - before.time)
    return Load(len(now.pids), cores, min(before.blocked, now.blocked))
