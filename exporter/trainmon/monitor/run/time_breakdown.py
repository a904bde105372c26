"""Where a run's time went."""

from collections import Counter
from dataclasses import dataclass, field

MAX_ACTIVITIES = 32
LOST = ("data_wait", "stalled", "redone")  # The GPUs were held for these, to no purpose.


@dataclass
class TimeBreakdown:
    """Time is recorded when it is known how it was spent: a silence may yet turn out to be a stall."""

    seconds: dict[str, float] = field(default_factory=dict)  # Keyed by activity.
    activity: str = "starting"  # The time after `until` goes to this.
    until: float | None = None  # This is the run's last sign of life.
    away: float = 0.0  # This many seconds lay between its attempts.
    data_wait: float = 0.0  # These two are parts of the training time.
    redone: float = 0.0
    furthest: int = -1  # This is the highest step of any attempt.
    done_before: int = -1  # An earlier attempt had reached this step.
    noted: float = 0.0  # So much of the training time has been given to steps.
    untimed: float = 0.0  # So much of it came before the wait for data was known.

    def record(self, time: float, activity: str) -> None:
        if self.until is not None and time > self.until:
            name = activity if activity in self.seconds or len(self.seconds) < MAX_ACTIVITIES else "other"
            self.seconds[name] = self.seconds.get(name, 0.0) + time - self.until
        self.skip(time)

    def note_step(self, step: int | None, data_wait: float | None) -> None:
        """The training time since the last call went into this step, which waited that share of it for data."""
        seconds, self.noted = (
            self.seconds.get("training", 0.0) - self.noted,
            self.seconds.get("training", 0.0),
        )
        if step is None:
            return
        self.furthest = max(self.furthest, step)
        if step <= self.done_before:
            self.redone += seconds
        elif data_wait is None:
            self.untimed += seconds
        else:  # The first share that is known was measured over the time before it.
            self.data_wait, self.untimed = self.data_wait + data_wait * (seconds + self.untimed), 0.0

    def account(self, duration: float | None = None) -> dict[str, float]:
        """Return parts that add up to the whole time. `duration` is that of its attempts, watched or not."""
        parts = {"starting": 0.0, "training": 0.0, "data_wait": self.data_wait, **self.seconds}
        parts["training"] -= self.data_wait + self.redone
        unseen = (duration or 0) - sum(self.seconds.values())
        parts |= {"redone": self.redone, "between_attempts": self.away, "unseen": unseen}
        return {name: seconds for name, seconds in parts.items() if seconds > 1e-6}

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
        self.data_wait += earlier.data_wait
        # The steps that it has made before the two were joined may have been made before.
        own = self.noted - self.redone - self.data_wait + earlier.data_wait
        self.redone += earlier.redone + (max(0.0, own) if self.furthest <= earlier.furthest else 0.0)
        self.untimed = 0.0 if self.furthest <= earlier.furthest else self.untimed
        self.noted += earlier.seconds.get("training", 0.0)
        self.done_before, self.furthest = earlier.furthest, max(self.furthest, earlier.furthest)


def goodput(account: dict[str, float]) -> float | None:
    """Return the share of the time that was seen which went into steps that were kept."""
    seen = sum(account.values()) - account.get("unseen", 0.0)
    return account.get("training", 0.0) / seen if seen > 0 else None


def lost_seconds(account: dict[str, float]) -> float:
    return sum(account.get(name, 0.0) for name in LOST)
