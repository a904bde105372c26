"""What one console log says of how its job has ended."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from trainmon.detect.console.analyzer import Ending
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.console.excerpts import end_of_log, readable
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import MARK_BYTES
from trainmon.model.run import Setting

ERROR_SLACK = 5.0  # An error and the last point before it reach us in either order.
# An error still ends a training if so many losses follow it, since the next is recognised only by its first lines.
STRAGGLING_LOSSES = 2


class Mark(NamedTuple):
    """A place in a log, with the bytes before it, which tell whether it is still that log."""

    offset: int
    before: bytes

    def index_in(self, data: bytes, offset: int) -> int:
        """Return its index in this piece of the log, or 0 if it lies elsewhere."""
        index = self.offset - offset
        return index if 0 < index <= len(data) and data[:index][-len(self.before) :] in self.before else 0


class LoggedError(NamedTuple):
    time: float
    diagnosis: Diagnosis
    grown: bool  # It was seen being written, so the log is no copy.


class LastLines:
    """The end of a log. Its secrets are masked whenever it is shown or stored."""

    def __init__(self, data: bytes = b"") -> None:
        self.data = end_of_log(data)

    def masked(self) -> str:
        return readable(self.data)


@dataclass(eq=False)
class Output:
    lines: LastLines = field(default_factory=LastLines)
    handled: Mark | None = None  # Errors before this were handled, so a second reading skips them.

    def __post_init__(self) -> None:
        self.error: LoggedError | None = None  # The log ends in this.
        self.last_error: LoggedError | None = None  # Other lines may have followed this.
        self.ending: tuple[float, Ending] | None = None
        self.settings: dict[str, Setting] = {}
        self._diagnoser: Diagnoser | None = None
        self._read: Mark | None = None

    def add(self, data: bytes, time: float, offset: int = 0, *, rewritten: bool, grown: bool) -> None:
        if rewritten and self._read:
            self.handled = None  # The log was written again while we watched.
        self.lines = LastLines(data if rewritten else self.lines.data + data)
        self._read = Mark(offset + len(data), data[-MARK_BYTES:])
        start = self.handled.index_in(data, offset) if self.handled else 0
        if self._diagnoser is None or rewritten or start:
            self._diagnoser = Diagnoser()
        diagnoser = self._diagnoser
        diagnoser.feed(data[start:])
        self.settings |= diagnoser.settings
        diagnosis, first = diagnoser.result(), self.error or LoggedError(time, Diagnosis(), grown)
        self.error = first._replace(diagnosis=diagnosis) if diagnosis.cause != "none" else None
        latest = self.crash(math.inf)
        if latest and not (self.last_error and self.last_error.diagnosis.evidence == latest.evidence):
            self.last_error = LoggedError(time, latest, grown)
        if not (self.ending and self.ending[1] == diagnoser.ending):
            self.ending = (time, diagnoser.ending) if diagnoser.ending else None

    def crash(self, max_losses: float = STRAGGLING_LOSSES) -> Diagnosis | None:
        """Return the error with which a training has ended, though the next one has begun to print."""
        error, diagnoser = self.error and self.error.diagnosis, self._diagnoser
        if error and (error.cause != "nan_loss" or (diagnoser and diagnoser.has_failed)):
            return error
        return diagnoser.outlived(max_losses) if diagnoser else None

    def discard_errors_before(self, time: float) -> None:
        """The run made progress at this time, so no error before it was the end."""
        if (said := self.error or self.ending) and said[0] < time:
            self.error = self.ending = self._diagnoser = None
            self.handled = self._read
