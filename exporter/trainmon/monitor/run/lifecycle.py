"""A run's state, and the one table by which it changes.

These invariants hold for every run:

- Only `RunLifecycle.apply` changes the state or the attempt, and only as `TRANSITIONS` allows. An event that
  the table does not list for the current state is ignored whole, so a late or repeated report does no harm.
- `ended` is set exactly while the run is over, and `failure` exactly while it is failed.
- A verdict that rests on evidence (finished, stopped, failed) never gives way to progress, only to a new
  attempt. An end that rests on silence alone does. A failure is never replaced by better news.
- The end closes no finding, except that finishing closes a stall. So the health outlasts the end.
  A new attempt closes every finding.
- Silence is counted in ticks and not read from the clock, so time in which the exporter was down or frozen
  is never held against a job.

The docs show the same table, and a test holds the two equal.
"""

from dataclasses import dataclass, field
from typing import Literal

from trainmon.detect.timeout import AdaptiveTimeout
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import KINDS, Finding
from trainmon.model.run import Health, State, StopSignal
from trainmon.monitor.run.findings import Episode, Findings
from trainmon.monitor.run.step_timing import TimeBreakdown


# What can happen to a run. `time` is when it happened, on the exporter's clock.
@dataclass(frozen=True)
class Event:
    time: float


class Launched(Event):
    """A new attempt has begun."""


@dataclass(frozen=True)
class Progress(Event):
    """The job has done some work, which we learn of at `now`."""

    now: float


class Paused(Event):
    """The job says that no progress is to be expected."""


@dataclass(frozen=True)
class Stalled(Event):
    """The job has made no progress for too long."""

    finding: Finding


class Finished(Event):
    """The job said so, or exited with 0, or reached its total where only files are seen."""


@dataclass(frozen=True)
class Stopped(Event):
    """The user has stopped the job."""

    signal: StopSignal


class Ended(Event):
    """The job is over or silent, and nothing says how."""


@dataclass(frozen=True)
class Failed(Event):
    """The job crashed or was killed. A second one, with a better diagnosis, rewords the failure."""

    diagnosis: Diagnosis
    finding: Finding


# Readers see `stopped` as the state `ended`, with `stopped_by` beside it.
Status = State | Literal["stopped"]

_FROM_LIVE: dict[type[Event], Status] = {
    Launched: "running",
    Progress: "running",
    Paused: "paused",
    Stalled: "stalled",
    Finished: "finished",
    Stopped: "stopped",
    Ended: "ended",
    Failed: "failed",
}
TRANSITIONS: dict[Status, dict[type[Event], Status]] = {
    "running": _FROM_LIVE,
    "paused": _FROM_LIVE,
    "stalled": _FROM_LIVE,
    "ended": {each: _FROM_LIVE[each] for each in (Launched, Progress, Finished, Stopped, Failed)},
    "finished": {Launched: "running", Failed: "failed"},
    "stopped": {Launched: "running"},
    "failed": {Launched: "running", Failed: "failed"},
}
MAX_PHASES = 32
MAX_ATTEMPTS_KEPT = 100


@dataclass(eq=False)
class RunLifecycle:
    state: State = "running"
    stopped_by: StopSignal | None = None
    attempt: int = 1
    findings: Findings = field(default_factory=Findings)
    failure: Diagnosis | None = None
    earlier_failures: list[str] = field(default_factory=list)  # These are their causes.
    began: float | None = None
    relaunches: list[float] = field(default_factory=list)  # These are their times.
    last_progress: float | None = None
    ended: float | None = None
    earlier_finish: float | None = None  # An attempt finished then, perhaps between two scrapes.
    alertable: bool = False  # Only a run that was seen to train while trainmon was up may raise an alert.
    seconds_since_progress: float = 0.0
    time_spent: TimeBreakdown = field(default_factory=TimeBreakdown)
    timeouts: dict[str, AdaptiveTimeout] = field(default_factory=dict)  # Keyed by phase.
    watching_since: float = 0.0

    @property
    def status(self) -> Status:
        return "stopped" if self.stopped_by else self.state

    @property
    def over(self) -> bool:
        return self.ended is not None

    @property
    def last_alive(self) -> float | None:
        """When it really stopped. `ended` is when that was known, which for a silent end is later."""
        return self.time_spent.until or self.ended if self.over else None

    def is_active(self, episode: Episode) -> bool:
        return episode.cleared is None and (not self.over or episode.finding.kind == "failure")

    def is_unresolved(self, episode: Episode) -> bool:
        return episode.cleared is None and (not self.over or KINDS[episode.finding.kind].lasting)

    @property
    def health(self) -> Health:
        found = {each.finding.severity for each in self.findings.open.values() if self.is_unresolved(each)}
        return "critical" if "critical" in found else "warning" if found else "ok"

    def apply(self, event: Event) -> bool:
        """Make the transition. Return False if the table has none."""
        target = TRANSITIONS[self.status].get(type(event))
        if target is None or (isinstance(event, Progress) and self._is_outdated(event)):
            return False
        if isinstance(event, Progress):
            self._on_progress(event)
        else:
            self._count_output_as_training()
        if isinstance(event, Launched):
            self._on_launch(event.time)
        elif isinstance(event, Stalled | Failed):
            self.findings.update(event.finding, event.time)
        elif isinstance(event, Progress | Paused | Finished):
            self.findings.clear("stall", event.time)
        if target in ("running", "paused", "stalled"):
            self.ended = None
        elif target != self.state or target == "ended":
            self.ended = event.time
        self.state = "ended" if target == "stopped" else target
        self.stopped_by = event.signal if isinstance(event, Stopped) else None
        self.failure = event.diagnosis if isinstance(event, Failed) else None
        return True

    def _is_outdated(self, event: Progress) -> bool:
        """Progress from before the last is old news, unless the clock has been set back."""
        return self.last_progress is not None and event.time < self.last_progress <= event.now

    def _on_progress(self, event: Progress) -> None:
        # Once we are counting, no clock that leaps ahead can make a silence longer than our count.
        age = max(0.0, event.now - event.time)
        self.seconds_since_progress = min(age, self.seconds_since_progress) if self.alertable else age
        self.last_progress = event.time
        self.begin(event.time)
        if self.over:
            self.time_spent.resume(event.time)

    def _on_launch(self, time: float) -> None:
        if self.failure:
            self.earlier_failures = [*self.earlier_failures, self.failure.cause][-MAX_ATTEMPTS_KEPT:]
        if self.state == "finished" and self.alertable:
            self.earlier_finish = self.ended
        self.time_spent.resume(time)
        self.time_spent.activity, self.time_spent.done_before = "starting", self.time_spent.furthest
        self.attempt += 1
        self.relaunches = [*self.relaunches, time][-MAX_ATTEMPTS_KEPT:]
        self.seconds_since_progress = 0.0
        self.findings.clear_all(time)
        self.timeout().relaunch()

    def follow_attempts(self, other: "RunLifecycle", now: float) -> None:
        """This attempt is the other's latest, so the earlier ones are its own too."""
        self.attempt = other.attempt
        self.earlier_failures = other.earlier_failures
        self.earlier_finish = other.earlier_finish
        other.findings.hand_over("", self.findings, lambda each: each.cleared is not None, now)

    def timeout(self, phase: str = "") -> AdaptiveTimeout:
        if phase not in self.timeouts and (len(self.timeouts) < MAX_PHASES or not phase):
            self.timeouts[phase] = AdaptiveTimeout()
        return self.timeouts.get(phase) or AdaptiveTimeout()

    def note_activity(self, time: float) -> None:
        """The job did something at this time. If trainmon was up by then, the run may raise alerts."""
        self.alertable |= time >= self.watching_since

    def begin(self, time: float) -> None:
        if self.began is None:
            self.began = time
            self.time_spent.skip(time)

    def wait(self, seconds: float, now: float) -> None:
        """Count seconds in which progress would have been seen."""
        self.seconds_since_progress += seconds
        self.watching_since = min(self.watching_since, now)
        spent = self.time_spent
        spent.until = spent.until and min(spent.until, now)  # The clock may have been set back.
        if self.state in ("stalled", "paused"):
            self.switch_activity(now, spent.activity)

    def set_silence(self, seconds: float) -> None:
        """Correct the count, where something other than progress shows how long the job has been quiet."""
        self.seconds_since_progress = seconds

    def switch_activity(self, time: float, activity: str) -> None:
        """The job lived until this time, and then went on to that activity."""
        spent = self.time_spent
        if self.over:
            spent.resume(time)
        elif self.alertable:
            spent.record(time, "stalled" if self.state == "stalled" else spent.activity)
        else:
            spent.skip(time)
        spent.activity = activity

    def on_process_exit(self, now: float) -> None:
        """One of its processes has lived until now."""
        self._count_output_as_training()
        if not self.over:
            self.switch_activity(now, self.time_spent.activity)

    def _count_output_as_training(self) -> None:
        """For a job that has only printed, the time so far was training. With a step it would be start-up."""
        if self.time_spent.activity == "starting" and self.last_progress and self.timeout().known:
            self.time_spent.activity = "training"
            self.switch_activity(self.last_progress, "training")
