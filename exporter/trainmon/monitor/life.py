"""A run's state, and the silence that moves it."""

from collections import defaultdict
from dataclasses import dataclass, field

from trainmon.detect.rhythm import Rhythm
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Cleared, Finding
from trainmon.model.run import OUTCOMES, Outcome, State
from trainmon.monitor.findings import Findings

MOST_PHASES = 32


@dataclass
class Usage:
    """Of its GPUs, over the whole run."""

    gpus: set[str] = field(default_factory=set)  # UUIDs
    joules: float | None = None
    utilization_sum: float = 0.0
    readings: int = 0
    pressure: float = 0.0  # the highest


class Life:
    def __init__(self, watching_since: float) -> None:
        self.state: State = "running"
        self.attempt = 1
        self.findings = Findings()
        self.failure: Diagnosis | None = None
        self.earlier_failures: list[str] = []  # their causes
        self.began: float | None = None
        self.relaunches: list[float] = []  # their times
        self.usage = Usage()
        self.last_progress: float | None = None
        self.ended: float | None = None
        self.earlier_finish: float | None = (
            None  # of an attempt before this one, which no scrape may have seen
        )
        self.watched = False  # seen to train while trainmon was up; no other run may raise an alert
        self.silence = 0.0  # seconds for which we have been looking and have seen no progress
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by what the run was doing
        self._activity, self._unbooked = "starting", 0.0
        self._watching_since = watching_since
        self.rhythms = {"": Rhythm()}  # by phase

    @property
    def over(self) -> bool:
        return self.state in OUTCOMES

    def rhythm(self, phase: str = "") -> Rhythm:
        if phase not in self.rhythms and len(self.rhythms) < MOST_PHASES:
            self.rhythms[phase] = Rhythm()
        return self.rhythms.get(phase) or Rhythm()

    def spend(self, seconds: float, phase: str) -> None:
        """Time is booked when it is known how it was spent: a silence may yet turn out to be a stall."""
        if self.state == "stalled":
            self.seconds["stalled"] += seconds + self._unbooked
            self._unbooked = 0.0
            return
        activity = phase or ("training" if self.rhythm().known else "starting")
        if activity != self._activity or self.state == "paused":
            self._book()
        self._activity = activity if activity in self.seconds or len(self.seconds) < MOST_PHASES else "other"
        self._unbooked += seconds

    def _book(self) -> None:
        if self._unbooked:
            self.seconds[self._activity] += self._unbooked
        self._unbooked = 0.0

    def notice(self, time: float) -> None:
        """The job did something at this time."""
        self.watched |= time >= self._watching_since

    def progress(self, time: float, now: float) -> None:
        if self.last_progress is not None and time < self.last_progress <= now:  # else the clock went back
            return
        # Once we are counting, no clock that leaps ahead can make a silence longer than our count.
        age = max(0.0, now - time)
        self.last_progress, self.silence = time, min(age, self.silence) if self.watched else age
        self.notice(time)
        self._book()
        self.state, self.ended = "running", None
        self.findings.apply(Cleared("stall"), now)

    def relaunch(self, time: float) -> None:
        if self.failure:
            self.earlier_failures = [*self.earlier_failures[-99:], self.failure.cause]
        if self.state == "finished" and self.watched:
            self.earlier_finish = self.ended
        self.attempt += 1
        self.relaunches = [*self.relaunches[-99:], time]
        self.state, self.ended, self.failure, self.silence = "running", None, None, 0.0
        self.findings.clear_all(time)
        self.rhythm().relaunch()

    def stall(self, finding: Finding, time: float) -> None:
        self.state = "stalled"
        self.findings.apply(finding, time)

    def end(self, outcome: Outcome, time: float) -> None:
        self._book()
        self.state, self.ended = outcome, time
        self.findings.clear_all(time)

    def fail(self, diagnosis: Diagnosis, finding: Finding, time: float) -> None:
        """A second call, with a better diagnosis, rewords the one failure."""
        if self.state != "failed":
            self.end("failed", time)
        self.failure = diagnosis
        self.findings.apply(finding, time)
