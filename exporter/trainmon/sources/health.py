"""Whether each source is being read."""

from dataclasses import dataclass
from typing import NamedTuple

STALE_POLLS = 5
MIN_STALE_SECONDS = 2.0  # so that a very short interval does not turn a busy moment into a fault


class SourceId(NamedTuple):
    kind: str
    path: str = ""


@dataclass
class SourceHealth:
    """Times are monotonic."""

    interval: float
    last_read: float | None = None
    duration: float | None = None
    error: str | None = None

    def age(self, clock: float) -> float | None:
        return None if self.last_read is None else clock - self.last_read

    def fresh(self, clock: float) -> bool:
        age = self.age(clock)
        return age is not None and age <= max(STALE_POLLS * self.interval, MIN_STALE_SECONDS)

    def up(self, clock: float) -> bool:
        return self.error is None and self.fresh(clock)
