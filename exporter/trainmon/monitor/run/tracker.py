"""What a tracker's file says of a job's life. Its writer flushes late, so only its records can show a hang."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import sub
from typing import Literal

from trainmon.detect.hangs import Silence, judge
from trainmon.model.finding import Finding


@dataclass
class Tracker:
    holds_back: bool = False
    # These two are on the writer's clock. System statistics go on while the process lives.
    last_record: float = 0.0
    last_progress: float | None = None
    seconds_quiet: float = 0.0  # The file has not grown for so long.
    widest_gap: int = 1  # So many steps have lain between two points.
    _last_step: int | None = None

    def note_steps(self, steps: Sequence[int]) -> None:
        known = [*steps] if self._last_step is None else [self._last_step, *steps]
        self.widest_gap = max([self.widest_gap, *map(sub, known[1:], known)])
        self._last_step = steps[-1]

    @property
    def seconds_stuck(self) -> float:
        """For so long, the process is known to have lived without progress."""
        return self.last_record - (self.last_progress or self.last_record)

    def judge(self, silence: Silence) -> Finding | Literal["finished", "ended"] | None:
        """The file would hold an exit record if the job had finished, so no silence means that."""
        patience = max(silence.timeout, silence.phase_timeout if self.holds_back else 0)
        if silence.supervised:  # The launcher sees the process, so it needs only to wait for the writer.
            known = self.seconds_stuck > silence.timeout or silence.process == "gone"
            return judge(silence) if known or silence.seconds > patience else None
        if stall := judge(replace(silence, seconds=self.seconds_stuck, supervised=True)):
            return stall
        return "ended" if self.seconds_quiet > patience else None
