"""A run's state, and the silence that moves it."""

from dataclasses import dataclass, field

from trainmon.detect.timeout import AdaptiveTimeout
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Cleared, Finding
from trainmon.model.run import OUTCOMES, Outcome, State
from trainmon.monitor.run.findings import Findings
from trainmon.monitor.run.time_breakdown import TimeBreakdown

MAX_PHASES = 32


@dataclass
class Usage:
    """Of its GPUs, over the whole run."""

    gpus: set[str] = field(default_factory=set)  # UUIDs
    joules: float | None = None
    utilization_sum: float = 0.0
    readings: int = 0
    pressure: float = 0.0  # the highest


class RunLifecycle:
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
        self.earlier_finish: float | None = None  # of an attempt that no scrape may have seen end
        self.alertable = False  # seen to train while trainmon was up; no other run may raise an alert
        self.silence = 0.0  # seconds for which we have been looking and have seen no progress
        self.ledger = TimeBreakdown()
        self.unheard_since_restart = False
        self._watching_since = watching_since
        self.rhythms = {"": AdaptiveTimeout()}  # by phase

    @property
    def over(self) -> bool:
        return self.state in OUTCOMES

    def timeout(self, phase: str = "") -> AdaptiveTimeout:
        if phase not in self.rhythms and len(self.rhythms) < MAX_PHASES:
            self.rhythms[phase] = AdaptiveTimeout()
        return self.rhythms.get(phase) or AdaptiveTimeout()

    @property
    def stopped(self) -> float | None:
        """When it really stopped. `ended` is when that was known, which for a silent end is later."""
        return self.ledger.until or self.ended if self.over else None

    def begin(self, time: float) -> None:
        if self.began is None:
            self.began = time
            self.ledger.skip(time)

    def switch_activity(self, time: float, activity: str) -> None:
        """It lived until this time, and then went on to that activity."""
        ledger = self.ledger
        if self.over:
            ledger.resume(time)
        elif self.alertable:
            ledger.record(time, "stalled" if self.state == "stalled" else ledger.activity)
        else:
            ledger.skip(time)
        ledger.activity = activity

    def wait(self, seconds: float, now: float) -> None:
        self.silence += seconds
        self.ledger.until = self.ledger.until and min(self.ledger.until, now)  # should the clock go back
        if self.state in ("stalled", "paused"):
            self.switch_activity(now, self.ledger.activity)

    def _settle_output(self) -> None:
        """A job that only ever printed was training. Had a step come, it would have been starting."""
        if self.ledger.activity == "starting" and self.last_progress and self.timeout().known:
            self.ledger.activity = "training"
            self.switch_activity(self.last_progress, "training")

    def notice(self, time: float) -> None:
        """The job did something at this time."""
        self.alertable |= time >= self._watching_since

    def progress(self, time: float, now: float) -> None:
        if self.last_progress is not None and time < self.last_progress <= now:  # else the clock went back
            return
        # Once we are counting, no clock that leaps ahead can make a silence longer than our count.
        age = max(0.0, now - time)
        self.last_progress, self.silence = time, min(age, self.silence) if self.alertable else age
        self.notice(time)
        self.begin(time)
        if self.over:
            self.ledger.resume(time)
        self.unheard_since_restart = False
        self.state, self.ended = "running", None
        self.findings.apply(Cleared("stall"), now)

    def relaunch(self, time: float) -> None:
        if self.failure:
            self.earlier_failures = [*self.earlier_failures[-99:], self.failure.cause]
        if self.state == "finished" and self.alertable:
            self.earlier_finish = self.ended
        self._settle_output()
        self.ledger.resume(time)
        self.ledger.activity = "starting"
        self.attempt += 1
        self.relaunches = [*self.relaunches[-99:], time]
        self.state, self.ended, self.failure, self.silence = "running", None, None, 0.0
        self.findings.clear_all(time)
        self.timeout().relaunch()

    def stall(self, finding: Finding, time: float) -> None:
        self._settle_output()
        self.state = "stalled"
        self.findings.apply(finding, time)

    def end(self, outcome: Outcome, time: float) -> None:
        self._settle_output()
        self.state, self.ended = outcome, time
        self.findings.clear_all(time)

    def on_process_exit(self, now: float) -> None:
        """One of its processes has lived until now."""
        self._settle_output()
        if not self.over:
            self.switch_activity(now, self.ledger.activity)

    def fail(self, diagnosis: Diagnosis, finding: Finding, time: float) -> None:
        """A second call, with a better diagnosis, rewords the one failure."""
        if self.state != "failed":
            self.end("failed", time)
        self.failure = diagnosis
        self.findings.apply(finding, time)
