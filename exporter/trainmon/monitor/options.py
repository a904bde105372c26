"""How the monitor judges and what it keeps."""

from dataclasses import dataclass, field

from trainmon.model.tags import TagRules

MAX_BEAT = 3.0


@dataclass(frozen=True)
class Options:
    interval: float = 3.0
    stall_after: float = 120.0
    keep_ended: float = 3600.0
    max_tags: int = 1000
    max_series: int = 20_000
    max_runs: int = 2000  # This limits the pushed runs that are not over.
    max_ranks: int = 4096  # This limits one run at one exporter.
    in_container: bool = False  # The files of the host's jobs are out of reach.
    tags: TagRules = field(default_factory=TagRules)

    @property
    def beat(self) -> float:
        """Clients push, and timeouts are checked, this often. It is short beside any timeout."""
        return min(self.interval, MAX_BEAT, self.stall_after / 10)
