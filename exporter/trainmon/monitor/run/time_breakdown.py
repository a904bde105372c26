"""Where a run's time went."""

from collections import Counter
from dataclasses import dataclass, field

MAX_ACTIVITIES = 32


@dataclass
class TimeBreakdown:
    """Time is recorded when it is known how it was spent: a silence may yet turn out to be a stall."""

    seconds: dict[str, float] = field(default_factory=dict)  # Keyed by activity.
    activity: str = "starting"  # The time after `until` goes to this.
    until: float | None = None  # This is the run's last sign of life.
    away: float = 0.0  # This many seconds lay between its attempts.

    def record(self, time: float, activity: str) -> None:
        if self.until is not None and time > self.until:
            name = activity if activity in self.seconds or len(self.seconds) < MAX_ACTIVITIES else "other"
            self.seconds[name] = self.seconds.get(name, 0.0) + time - self.until
        self.skip(time)

    def skip(self, time: float) -> None:
        """It ran until then, and nobody saw how."""
        self.until = max(time, self.until or time)

    def resume(self, time: float) -> None:
        """It did not run until then."""
        self.away += max(0.0, time - (self.until or time))
        self.skip(time)

    def add(self, earlier: "TimeBreakdown") -> None:
        self.seconds = dict(Counter(earlier.seconds) + Counter(self.seconds))
        self.away += earlier.away
