"""A run's state, and the silence that moves it."""

from trainmon.detect.rhythm import Rhythm
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Cleared, Finding
from trainmon.model.run import OUTCOMES, Outcome, State
from trainmon.monitor.findings import Findings

MOST_PHASES = 32


class Life:
    def __init__(self, watching_since: float) -> None:
        self.state: State = "running"
        self.attempt = 1
        self.findings = Findings()
        self.failure: Diagnosis | None = None
        self.earlier_failures: list[str] = []  # their causes
        self.last_progress: float | None = None
        self.ended: float | None = None
        self.watched = False  # seen to train while trainmon was up; no other run may raise an alert
        self.silence = 0.0  # seconds for which we have been looking and have seen no progress
        self._watching_since = watching_since
        self._rhythms = {"": Rhythm()}  # by phase

    @property
    def over(self) -> bool:
        return self.state in OUTCOMES

    def rhythm(self, phase: str = "") -> Rhythm:
        if phase not in self._rhythms and len(self._rhythms) < MOST_PHASES:
            self._rhythms[phase] = Rhythm()
        return self._rhythms.get(phase) or Rhythm()

    def notice(self, time: float) -> None:
        """The job did something at this time."""
        self.watched |= time >= self._watching_since

    def progress(self, time: float, now: float) -> None:
        if self.last_progress is not None and time < self.last_progress:
            return
        self.notice(time)
        self.last_progress, self.silence = time, max(0.0, now - time)
        self.state, self.ended = "running", None
        self.findings.apply(Cleared("stall"), now)

    def relaunch(self, time: float) -> None:
        if self.failure:
            self.earlier_failures = [*self.earlier_failures[-99:], self.failure.cause]
        self.attempt += 1
        self.state, self.ended, self.failure, self.silence = "running", None, None, 0.0
        self.findings.clear_all(time)
        self.rhythm().relaunch()

    def stall(self, finding: Finding, time: float) -> None:
        self.state = "stalled"
        self.findings.apply(finding, time)

    def end(self, outcome: Outcome, time: float) -> None:
        self.state, self.ended = outcome, time
        self.findings.clear_all(time)

    def fail(self, diagnosis: Diagnosis, finding: Finding, time: float) -> None:
        """A second call, with a better diagnosis, rewords the one failure."""
        if self.state != "failed":
            self.end("failed", time)
        self.failure = diagnosis
        self.findings.apply(finding, time)
