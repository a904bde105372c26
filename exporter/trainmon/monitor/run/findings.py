"""A run's findings. One episode is one finding, however often a detector reports it."""

from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, replace

from trainmon.model.finding import KINDS, Finding, Kind, Localized, Severity

MAX_EPISODES = 200


@dataclass(eq=False)
class Episode:
    finding: Finding
    time: float
    cleared: float | None = None


class Findings:
    def __init__(self) -> None:
        self.episodes: deque[Episode] = deque(maxlen=MAX_EPISODES)
        self.open: dict[Kind, Episode] = {}
        # These spoilt an earlier training of this attempt, so no later point clears them.
        self.kept: set[Kind] = set()
        self.tentative: set[Kind] = set()  # These are too weak a reason to stop the job.
        self.changes = 0  # It goes up whenever there is news, and not when a message's numbers move.
        self.counts: Counter[Kind] = Counter()
        self.last_raised: dict[tuple[Kind, Severity], float] = {}

    def update(self, finding: Finding, time: float) -> None:
        """Open an episode of the finding's kind, or reword the open one."""
        kind, severity = finding.kind, finding.severity
        if severity == "warning" and kind in self.open and self.open[kind].finding.severity == "critical":
            self.clear(kind, time)  # The urgent part is over, and its return would be news.
        if (episode := self.open.get(kind)) is None:
            self.open[kind] = Episode(finding, time)
            self.episodes.append(self.open[kind])
            self.counts[kind] += 1
            self.changes += 1
            self.last_raised[kind, severity] = time
            return
        known = episode.finding
        evidence, action = finding.evidence or known.evidence, finding.action or known.action
        episode.finding = replace(finding, step=known.step, evidence=evidence, action=action)
        if severity != known.severity:
            self.last_raised[kind, severity] = time
        if (severity, evidence, action) != (known.severity, known.evidence, known.action):
            self.changes += 1

    def clear(self, kind: Kind, time: float, last_wording: Finding | None = None) -> None:
        if episode := self.open.pop(kind, None):
            episode.cleared, episode.finding = time, last_wording or episode.finding
            self.changes += 1

    def keep_critical(self) -> None:
        self.kept |= {
            kind
            for kind, each in self.open.items()
            if each.finding.severity == "critical" and KINDS[kind].lasting
        }

    def clear_all(self, time: float) -> None:
        self.kept.clear()
        for kind in list(self.open):
            self.clear(kind, time)

    def amend(self, kind: Kind, *, evidence: str = "", action: Localized | None = None) -> None:
        if episode := self.open.get(kind):
            self.update(replace(episode.finding, evidence=evidence, action=action), episode.time)

    def add_event(self, finding: Finding, time: float) -> None:
        """Record something that is over as soon as it has happened."""
        self.update(finding, time)
        self.clear(finding.kind, time)

    def prepend(self, earlier: "Findings") -> None:
        """Take over the episodes of an earlier attempt."""
        for kind in earlier.open.keys() & self.open.keys():
            earlier.clear(kind, self.open[kind].time)
        self.episodes = deque([*earlier.episodes, *self.episodes], MAX_EPISODES)
        self.open = earlier.open | self.open
        self.counts += earlier.counts
        self.last_raised = earlier.last_raised | self.last_raised
        self.changes += 1

    def adopt(self, other: "Findings", but: Collection[Kind]) -> None:
        """Take over the episodes of a run that was really this one, but for some kinds."""
        other.episodes = deque(each for each in other.episodes if each.finding.kind not in but)
        other.open = {kind: each for kind, each in other.open.items() if kind not in but}
        other.counts = Counter({kind: count for kind, count in other.counts.items() if kind not in but})
        other.last_raised = {key: time for key, time in other.last_raised.items() if key[0] not in but}
        self.prepend(other)
