"""A signal that asked the job to stop, until the job shows that it has gone on."""

from dataclasses import dataclass

SURVIVAL_SECONDS = 10.0
# A longer silence counts as this, since a job that saves and leaves prints at both ends.
MAX_GAP_SECONDS = 3.0


@dataclass
class StopRequest:
    number: int
    changed_at: float  # At first this is the time of the signal.
    active_seconds: float = 0.0
    signs: object = None

    def is_survived(self, signs: object, now: float) -> bool:
        """`signs` changes whenever the job prints or makes a step."""
        if self.signs is not None and signs != self.signs:
            self.active_seconds += min(now - self.changed_at, MAX_GAP_SECONDS)
            self.changed_at = now
        self.signs = signs
        return self.active_seconds > SURVIVAL_SECONDS
