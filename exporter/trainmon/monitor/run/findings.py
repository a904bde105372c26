"""A run's findings. One episode is one finding, however often a detector reports it."""

from collections import Counter, deque
from dataclasses import dataclass, replace

from trainmon.model.finding import Change, Cleared, Finding, Kind, Localized, Severity

KEPT = 200


@dataclass
class Episode:
    finding: Finding
    time: float
    cleared: float | None = None


class Findings:
    def __init__(self) -> None:
        self.episodes: deque[Episode] = deque(maxlen=KEPT)
        self.active: dict[Kind, Episode] = {}
        self.changes = 0  # goes up whenever there is news, and not when a message's numbers move
        self.counts: Counter[Kind] = Counter()
        self.last_raised: dict[tuple[Kind, Severity], float] = {}

    def apply(self, change: Change, time: float) -> None:
        episode = self.active.get(change.kind)
        if isinstance(change, Cleared):
            if episode:
                self.active.pop(change.kind).cleared = time
                self.changes += 1
        elif episode is None:
            self.active[change.kind] = Episode(change, time)
            self.episodes.append(self.active[change.kind])
            self.counts[change.kind] += 1
            self.changes += 1
            self.last_raised[change.kind, change.severity] = time
        elif change.severity == "critical" or episode.finding.severity == "warning":
            if change.severity != episode.finding.severity:
                self.last_raised[change.kind, change.severity] = time
            known = episode.finding
            evidence, action = change.evidence or known.evidence, change.action or known.action
            self.changes += (change.severity, evidence, action) != (
                known.severity,
                known.evidence,
                known.action,
            )
            episode.finding = replace(change, step=known.step, evidence=evidence, action=action)

    def knows(self, change: Change) -> bool:
        """Whether this very episode has been raised before."""
        past = ((each.finding.kind, each.finding.step) for each in self.episodes)
        return isinstance(change, Finding) and (change.kind, change.step) in past

    def amend(self, kind: Kind, *, evidence: str = "", action: Localized | None = None) -> None:
        if episode := self.active.get(kind):
            self.apply(replace(episode.finding, evidence=evidence, action=action), episode.time)

    def mark(self, finding: Finding, time: float) -> None:
        """An event, which is over as soon as it has happened."""
        self.apply(finding, time)
        self.apply(Cleared(finding.kind), time)

    def clear_all(self, time: float) -> None:
        for kind in list(self.active):
            self.apply(Cleared(kind), time)
