"""A run's findings. One episode is one finding, however often a detector reports it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trainmon.model.finding import KINDS, Finding, Kind, Localized, Severity

MAX_EPISODES = 200
ANNOUNCED_SECONDS = 15.0  # By then a finding has been sent, and must not alert again under another name.


@dataclass(eq=False)
class Episode:
    finding: Finding
    time: float
    cleared: float | None = None
    firm: bool = False  # It is sure enough for --stop-on. A single NaN is not.
    kept: bool = False  # It spoilt an earlier training of this attempt, so no later point clears it.
    run_path: str = ""  # The points of this log were the last to show it.


@dataclass(eq=False)
class Findings:
    episodes: list[Episode] = field(default_factory=list)
    counts: dict[Kind, int] = field(default_factory=dict)
    last_raised: dict[tuple[Kind, Severity], float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.open = {each.finding.kind: each for each in self.episodes if each.cleared is None}
        self.changes = 0  # It goes up whenever there is news, and not when a message's numbers move.

    def update(self, finding: Finding, time: float, run_path: str = "") -> None:
        """Open an episode of the finding's kind, or reword the open one."""
        kind, severity = finding.kind, finding.severity
        if severity == "warning" and kind in self.open and self.open[kind].finding.severity == "critical":
            self.clear(kind, time)  # The urgent part is over, and its return would be news.
        if (episode := self.open.get(kind)) is None:
            self._add(Episode(finding, time, run_path=run_path))
            self.last_raised[kind, severity] = time
            return
        known, episode.run_path = episode.finding, run_path or episode.run_path
        evidence, action = finding.evidence or known.evidence, finding.action or known.action
        episode.finding = replace(finding, step=known.step, evidence=evidence, action=action)
        if severity != known.severity:
            self.last_raised[kind, severity] = time
        if (severity, evidence, action) != (known.severity, known.evidence, known.action):
            self.changes += 1

    def _add(self, episode: Episode) -> None:
        kind = episode.finding.kind
        if len(self.episodes) >= MAX_EPISODES:
            self.episodes.remove(next(each for each in self.episodes if each.cleared is not None))
        self.episodes.append(episode)
        if episode.cleared is None:
            self.open[kind] = episode
        self.counts[kind] = self.counts.get(kind, 0) + 1
        self.changes += 1

    def clear(self, kind: Kind, time: float, last_wording: Finding | None = None) -> None:
        if episode := self.open.pop(kind, None):
            episode.cleared, episode.finding = time, last_wording or episode.finding
            self.changes += 1

    def keep_critical(self) -> None:
        for kind, episode in self.open.items():
            episode.kept |= episode.finding.severity == "critical" and KINDS[kind].lasting

    def clear_all(self, time: float) -> None:
        for kind in list(self.open):
            self.clear(kind, time)

    def amend(self, kind: Kind, *, evidence: str = "", action: Localized | None = None) -> None:
        if episode := self.open.get(kind):
            self.update(replace(episode.finding, evidence=evidence, action=action), episode.time)

    def add_event(self, finding: Finding, time: float) -> None:
        """Record something that is over as soon as it has happened."""
        self.update(finding, time)
        self.clear(finding.kind, time)

    def hand_over(self, run_path: str, to: "Findings", wanted: Callable[[Episode], bool], now: float) -> None:
        """A log takes its episodes along to its next run. That run keeps the `wanted` ones."""
        moving = [each for each in self.episodes if each.run_path == run_path]
        for episode in [*filter(wanted, moving)]:
            to._add(episode)
            to.last_raised[episode.finding.kind, episode.finding.severity] = episode.time
        for episode in moving:
            self.episodes.remove(episode)
            self.counts[episode.finding.kind] -= 1
            self.last_raised.pop((episode.finding.kind, episode.finding.severity), None)
            if now - episode.time > ANNOUNCED_SECONDS:
                to.last_raised.pop((episode.finding.kind, episode.finding.severity), None)
        self.open = {kind: each for kind, each in self.open.items() if each not in moving}
        self.changes += 1
