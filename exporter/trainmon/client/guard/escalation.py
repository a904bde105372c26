"""The guard's policy. It does no I/O, and the same inputs give every rank the same action."""

from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

Action = Literal["warn", "cut", "save", "pause", "stop"]

RECENT_STEPS = 10
MIN_GROWTH = 0.005  # This and the next three are shares of the capacity.
MIN_OUTSIDE_GROWTH = 0.02
USEFUL_CUT = 0.01
REARM = 0.05


class Memory(NamedTuple):
    """One step's reading, in bytes."""

    needed: float  # This is the step's peak in tensors, without the allocator's cache.
    capacity: float  # This is what the job holds plus what the device has free.
    outside: float = 0.0  # Other processes and CUDA itself hold this much.


class Signs(NamedTuple):
    """The policy's inputs. Ranks agree on them by taking the maximum of each."""

    pressure: float = 0.0
    crowded: float = 0.0  # This is 1 if other processes' growth is what pushes the pressure over the limit.
    growing: float = 0.0
    unsplittable: float = 0.0


@dataclass(frozen=True)
class Thresholds:
    """The pressure at which each action is taken. None disables that action."""

    warn: float | None = 0.80
    cut: float | None = 0.90
    save: float | None = 0.95

    def __post_init__(self) -> None:
        if not all(0 < each <= 1 for each in (self.warn, self.cut, self.save) if each is not None):
            raise ValueError("the guard's thresholds are shares from 0 to 1, such as 0.9")


class MemoryWindow:
    """One rank's readings."""

    def __init__(self, limit: float | None) -> None:
        self._limit = limit or float("inf")
        self._recent: deque[Memory] = deque(maxlen=RECENT_STEPS)
        self._outside_baseline = float("inf")
        self._need_at_limit: float | None = None

    def add(self, memory: Memory) -> None:
        self._recent.append(memory)
        self._outside_baseline = min(self._outside_baseline, memory.outside)

    def forget(self) -> None:
        """Discard the readings, since those from before a cut no longer apply."""
        self._recent.clear()
        self._need_at_limit = None

    def accept_neighbours(self) -> None:
        if self._recent:
            self._outside_baseline = self._recent[-1].outside

    def signs(self, now: Memory | None = None) -> Signs:
        """Summarise the recent steps. `now` gives the capacity during a pause, when there are no steps."""
        if len(self._recent) < 2:
            return Signs()
        now = now or self._recent[-1]
        # Use the second highest reading, since one step may include an evaluation.
        needs = sorted(each.needed for each in self._recent)
        pressure = needs[-2] / now.capacity
        outside_growth = now.outside - self._outside_baseline
        crowded = (
            outside_growth > MIN_OUTSIDE_GROWTH * now.capacity
            and needs[-2] / (now.capacity + outside_growth) < self._limit <= pressure
        )
        if pressure < self._limit:
            self._need_at_limit = None
        elif self._need_at_limit is None:
            self._need_at_limit = needs[-1]
        # Even the lightest recent step must exceed the peak at the limit, so long batches are not a leak.
        growing = (
            self._need_at_limit is not None and needs[0] > self._need_at_limit + MIN_GROWTH * now.capacity
        )
        return Signs(pressure, crowded, growing)


class EscalationPolicy:
    def __init__(self, thresholds: Thresholds, *, always_pause: bool) -> None:
        self._thresholds = thresholds
        self._always_pause = always_pause
        self._warned = self._saved = False
        # A cut only saves activations, so the next cut waits until the pressure has fallen below this.
        self._before_cut: float | None = None

    def next_action(self, signs: Signs) -> Action | None:
        """Choose the action for this step. A pause and a stop each begin with a checkpoint."""
        pressure, thresholds = signs.pressure, self._thresholds
        if pressure:
            if self._before_cut is not None and pressure < self._before_cut - USEFUL_CUT:
                self._before_cut = None
            if not _reached(pressure + REARM, thresholds.warn):
                self._warned = False
            if not _reached(pressure + REARM, thresholds.save):
                self._saved = False
        if _reached(pressure, thresholds.save):
            first = not self._saved
            self._saved = self._warned = True
            should_pause = (first or signs.growing) if self._always_pause else signs.crowded
            if should_pause:
                return "pause"
            if first:
                return "save"
        if _reached(pressure, thresholds.cut) and not signs.unsplittable and self._before_cut is None:
            self._before_cut, self._warned = pressure, True
            return "cut"
        if signs.growing:
            return "stop"
        if _reached(pressure, thresholds.warn) and not self._warned:
            self._warned = True
            return "warn"
        return None


def _reached(pressure: float, threshold: float | None) -> bool:
    return threshold is not None and pressure >= threshold
