"""Where a run's time went: in its recent steps, and as a whole."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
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
    looks: tuple[int, int]  # Its stack was sampled so many times, and so many showed it waiting for peers.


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


MAX_ACTIVITIES = 32
LOST = ("data_wait", "stalled", "redone")  # The GPUs were held for these, to no purpose.


@dataclass
class TimeBreakdown:
    """Time is recorded when it is known how it was spent: a silence may yet turn out to be a stall."""

    seconds: dict[str, float] = field(default_factory=dict)  # Keyed by activity.
    activity: str = "starting"  # The time after `until` goes to this.
    until: float | None = None  # This is the run's last sign of life.
    away: float = 0.0  # This many seconds lay between its attempts.
    data_wait: float = 0.0  # These two are parts of the training time.
    redone: float = 0.0
    furthest: int = -1  # This is the highest step of any attempt.
    done_before: int = -1  # An earlier attempt had reached this step.
    noted: float = 0.0  # So much of the training time has been given to steps.
    untimed: float = 0.0  # So much of it came before the wait for data was known.

    def record(self, time: float, activity: str) -> None:
        if self.until is not None and time > self.until:
            name = activity if activity in self.seconds or len(self.seconds) < MAX_ACTIVITIES else "other"
            self.seconds[name] = self.seconds.get(name, 0.0) + time - self.until
        self.skip(time)

    def note_step(self, step: int | None, data_wait: float | None) -> None:
        """The training time since the last call went into this step, which waited that share of it for data."""
        trained = self.seconds.get("training", 0.0)
        seconds, self.noted = trained - self.noted, trained
        if step is None:
            return
        self.furthest = max(self.furthest, step)
        if step <= self.done_before:
            self.redone += seconds
        elif data_wait is None:
            self.untimed += seconds
        else:  # The first share that is known was measured over the time before it.
            self.data_wait, self.untimed = self.data_wait + data_wait * (seconds + self.untimed), 0.0

    def account(self, duration: float | None = None) -> dict[str, float]:
        """Return parts that add up to the whole time. `duration` is that of its attempts, watched or not."""
        parts = {"starting": 0.0, "training": 0.0, "data_wait": self.data_wait, **self.seconds}
        parts["training"] -= self.data_wait + self.redone
        unseen = (duration or 0) - sum(self.seconds.values())
        parts |= {"redone": self.redone, "between_attempts": self.away, "unseen": unseen}
        return {name: seconds for name, seconds in parts.items() if seconds > 1e-6}

    def skip(self, time: float) -> None:
        """It ran until then, and nobody saw how."""
        self.until = max(time, self.until or time)

    def resume(self, time: float) -> None:
        """It did not run until then."""
        self.away += max(0.0, time - (self.until or time))
        self.skip(time)
