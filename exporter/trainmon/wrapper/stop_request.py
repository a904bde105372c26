"""A signal that asked the job to stop, until the job shows that it has gone on."""

from dataclasses import dataclass

SURVIVAL_SECONDS = 10.0
MAX_GAP_SECONDS = (
    3.0  # A longer silence counts as this, since a job that saves and leaves prints at both ends.
)


@dataclass
class StopRequest:
    number: int
    last_output: float  # At first this is the time of the signal.
    printing_seconds: float = 0.0

    def is_survived(self, last_output: float) -> bool:
        """Call it whenever the job has printed."""
        if last_output > self.last_output:
            self.printing_seconds += min(last_output - self.last_output, MAX_GAP_SECONDS)
            self.last_output = last_output
        return self.printing_seconds > SURVIVAL_SECONDS
