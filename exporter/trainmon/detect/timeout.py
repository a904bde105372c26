"""How long a run may stay silent, learnt from the gaps in its own progress."""

from collections import deque
from collections.abc import Sequence
from statistics import median

from trainmon.model.lazy import Array, numpy

RECENT_GAPS = 9
LONG_STRETCH = 100
USUAL_GAP_FACTOR = 5  # A slow logging interval is no hang.
LONGEST_GAP_FACTOR = 2  # An evaluation or a checkpoint like the earlier ones is no hang.
WARM_UP_STEPS = 100  # Within this many steps, a job may compile or generate again, as for its first step.
RETENTION_SECONDS = 24 * 3600.0
PHASE_TIMEOUT_FACTOR = 15  # Loading, compiling, evaluating and saving take an unknown time.


Gaps = tuple[list[float], list[tuple[float, float]]]


class AdaptiveTimeout:
    def __init__(self, gaps: Gaps | None = None) -> None:
        recent, longest = gaps or ((), ())
        self._last: float | None = None
        self._start_up = 0.0  # Its first step took this long.
        self._steps = 0
        self._recent: deque[float] = deque(recent, RECENT_GAPS)
        self._longest: deque[tuple[float, float]] = deque(longest)  # Each gap is longer than all later ones.

    def add(self, times: Sequence[float]) -> None:
        if len(times) > LONG_STRETCH:
            self.add(times[:1])
            self._skim(numpy.asarray(times))
            return
        for time in times:
            if self._last is not None:
                self._steps += 1
                if (gap := time - self._last) > 0:
                    self._recent.append(gap)
                    self.allow(time, gap)
            self._last = time

    def _skim(self, times: Array) -> None:
        """There may be millions, and only a gap longer than all later ones can be remembered."""
        gaps = numpy.diff(times)
        self._steps, self._last = self._steps + len(gaps), float(times[-1])
        self._recent.extend(gaps[gaps > 0][-RECENT_GAPS:].tolist())
        later = numpy.maximum.accumulate(numpy.append(gaps, 0)[::-1])[-2::-1]
        for time, gap in zip(times[1:][gaps > later].tolist(), gaps[gaps > later].tolist(), strict=True):
            self.allow(time, gap)

    def allow(self, time: float, gap: float) -> None:
        """Note a silence that the run came back from."""
        longest = self._longest
        while longest and longest[-1][1] <= gap:
            longest.pop()
        longest.append((time, gap))
        while time - longest[0][0] > RETENTION_SECONDS or len(longest) > 64:
            del longest[0 if time - longest[0][0] > RETENTION_SECONDS else -2]

    def skip(self) -> None:
        """The time until the next progress says nothing of the usual gap."""
        self._last = None

    def relaunch(self) -> None:
        self._last, self._start_up, self._steps = None, 0.0, 0
        self._recent.clear()

    def note_start_up(self, seconds: float) -> None:
        """Note the time from the launch to a step. Only the first step counts."""
        if self._last is None and not self.known:
            self._start_up = seconds

    @property
    def gaps(self) -> Gaps:
        """Return all that it has learnt, for the history."""
        return list(self._recent), list(self._longest)

    @property
    def known(self) -> bool:
        return bool(self._recent)

    @property
    def usual(self) -> float:
        return median(self._recent) if self._recent else 0.0

    def seconds(self, min_timeout: float, *, start_up: bool = True) -> float:
        """With `start_up`, a job whose gaps are not known yet is taken to be still starting."""
        longest = self._longest[0][1] if self._longest else 0.0
        factor = PHASE_TIMEOUT_FACTOR if start_up and not self.known else 1
        again = LONGEST_GAP_FACTOR * self._start_up if self._steps < WARM_UP_STEPS else 0.0
        least = max(factor * min_timeout, min(again, PHASE_TIMEOUT_FACTOR * min_timeout))
        return max(least, USUAL_GAP_FACTOR * self.usual, LONGEST_GAP_FACTOR * longest)
