"""A run as the JSON API gives it, and as messages are made from it.

A relay may ask an older exporter, so every field that a release adds has a default.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from trainmon.model.finding import Localized, Severity
from trainmon.model.gpu import CardFault, Holder
from trainmon.model.host import ProcessRef
from trainmon.model.logs import FoundJob
from trainmon.model.origin import Origin
from trainmon.model.run import Health, Mode, Setting, State, StopSignal
from trainmon.model.score import Score

RECENT_RUNS = 20  # Beside the live runs, the status lists this many that are over.
PUBLIC_OF_A_FINDING = ("title", "kind", "step", "severity", "time", "active", "cleared", "unresolved")


@dataclass(frozen=True, kw_only=True)
class Wording:
    title: str = ""
    message: str
    local_note: str = ""  # `message` ends with this note, which the signs from other nodes may overrule.
    advice: list[str]
    action: str | None


@dataclass(frozen=True, kw_only=True)
class FindingStatus(Wording):
    kind: str
    step: int | None
    severity: Severity
    time: float
    active: bool
    cleared: float | None = None
    unresolved: bool = False  # It counts for the run's health: it is active, or lasted to the end.
    evidence: str
    saved_work: Localized | None = None
    zh: Wording

    def in_language(self, language: str) -> Wording:
        return self.zh if language == "zh" else self

    def for_others(self) -> "FindingStatus":
        zh = Wording(title=self.zh.title, message=self.zh.title, advice=[], action=None)
        public = {name: getattr(self, name) for name in PUBLIC_OF_A_FINDING}
        return FindingStatus(**public, message=self.title, advice=[], action=None, evidence="", zh=zh)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What the message at a run's end tells beyond its last numbers."""

    duration: float | None
    # The loss and the score, each as means over equal parts of the run.
    outlines: dict[str, list[float | None]]
    lost: dict[str, float]  # The seconds spent in each activity that brought no progress.
    lost_gpu_hours: float | None
    advice: list[Localized]


@dataclass(frozen=True)
class Trial:
    """A run's part in a sweep."""

    label: Localized
    is_last: bool  # All trials are over, and this one has ended last.
    summary: list[Localized]  # It sums up the whole sweep so far.


@dataclass(frozen=True)
class Standing:
    """What a run is ranked by."""

    id: str
    result: str  # It is an outcome, `running`, `stopped` or `pruned`.
    score: Score | None
    values: dict[str, float]  # These are keyed by tag, and are finite.
    settings: dict[str, Setting]
    sweeps: list[str]


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    id: str = ""  # It never changes, as the name may.
    name: str
    user: str | None = None
    state: State
    health: Health | None = None
    stopped_by: StopSignal | None = None
    attempt: int
    step: int | None
    last_progress: float | None
    began: float | None = None
    ended: float | None = None
    metrics: dict[str, float | str]  # JSON has NaN and the infinities only as text.
    roles: dict[str, str]
    ambiguous: dict[str, list[str]]
    cause: str | None
    previous: str | None = None  # This run took its name from that one.
    provisional: bool = False  # A new launch has taken its name, but may yet turn out to be its resume.
    score_mode: Mode | None = None
    loss_source: Origin | None = None
    findings: list[FindingStatus] = field(default_factory=list)
    stopped_for: str | None = None  # `trainmon run --stop-on` ended it for this kind of finding.
    may_restart: bool = False  # It is over, but its launcher may yet start it again.
    report: Report | None = None
    trial: Trial | None = None  # It is given where a message may be made of the run.
    standing: Standing | None = None
    began_again: bool = False  # Its present attempt did not resume, but began at its first step.
    watched: bool = True  # If not, it comes from a history that nobody writes now, and may be out of date.

    def for_others(self) -> "RunStatus":
        """Another user learns how the run is doing, and nothing of its output, its settings or its files."""
        findings = [each.for_others() for each in self.findings]
        report = self.report and replace(self.report, advice=[])
        standing = self.standing and replace(self.standing, settings={}, sweeps=[])
        return replace(
            self, findings=findings, report=report, loss_source=None, trial=None, standing=standing
        )

    @property
    def launch(self) -> str:
        return f"{self.id}/{self.attempt}"


@dataclass(frozen=True)
class HitRun:
    """A run on a card that has failed."""

    launch: str  # This is its id and its attempt, as in `RunStatus.launch`.
    name: str
    state: State
    step: int | None


@dataclass(frozen=True)
class CardStatus:
    """What a message about a GPU tells beyond its alert's labels."""

    index: int
    uuid: str
    holders: list[Holder] = field(default_factory=list)
    # These are a time in seconds, and the bytes by which its memory grew in that time.
    trend: tuple[float, int] | None = None
    fault: CardFault | None = None
    hit: list[HitRun] = field(default_factory=list)


@dataclass(frozen=True)
class WatchRequest:
    """What `trainmon watch` asks of an exporter."""

    process: ProcessRef
    name: str = ""
    logs: tuple[str, ...] = ()  # Its output is copied into these, by a way that the kernel does not show.


@dataclass(frozen=True)
class Watched:
    job: FoundJob
    run: RunStatus


@dataclass(frozen=True)
class Status:
    """What `trainmon status` shows."""

    host: str
    runs: list[RunStatus]
    gpus: list[dict[str, Any]]


@dataclass(frozen=True)
class Trouble:
    """A finding that the page shows until someone dismisses it."""

    finding: FindingStatus
    raised: float
    headline: Localized
    likeness: str  # Troubles with the same key share a card on the page.


@dataclass(frozen=True)
class RunListItem:
    """A run in one line of a list."""

    name: str
    state: State
    step: int | None
    total_steps: int | None
    loss: float | None
    updated: float | None
    tags: list[str]
    health: Health | None = None
    problem: Localized | None = None  # It names the worst finding that counts for the health.
    troubles: list[Trouble] = field(default_factory=list)
    id: str = ""
    user: str = ""


@dataclass(frozen=True)
class RunRow(RunListItem):
    """A run in a table. The history stores it, and the part that a list needs can be read alone."""

    score: Score | None = None
    best_score: float | None = None
    scalars: dict[str, float] = field(default_factory=dict)  # Each tag has its last value.
    settings: dict[str, Setting] = field(default_factory=dict)
    # Each evaluation tag's lowest and highest value.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    stopped_by: StopSignal | None = None
    sweeps: list[str] = field(default_factory=list)


# What a user has written or decided about a run, on the page. The history stores it.
@dataclass(frozen=True)
class Notes:
    # While these two are None, the job's own are shown.
    tags: list[str] | None = None
    description: str | None = None
    title: str = ""  # The page shows it in place of the run's name.
    # The user has dismissed each kind of finding up to this time.
    dismissed: dict[str, float] = field(default_factory=dict)

    def joined(self, other: "Notes") -> "Notes":
        """Combine the notes of two runs when a log moves between them, so that nothing typed is lost."""
        tags = [each.tags for each in (self, other) if each.tags is not None]
        texts = [each.description for each in (self, other) if each.description is not None]
        return Notes(
            tags=[*dict.fromkeys(tag for each in tags for tag in each)] if tags else None,
            description="\n\n".join(dict.fromkeys(filter(None, texts))) if texts else None,
            title=" / ".join(dict.fromkeys(filter(None, (self.title, other.title)))),
            dismissed=self.dismissed | other.dismissed,
        )


NO_NOTES = Notes()
