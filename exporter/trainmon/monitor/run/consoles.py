"""What a run's console logs and the tracebacks of its processes say."""

from typing import NamedTuple

from trainmon.detect.console.analyzer import Ending
from trainmon.detect.console.causes import SYMPTOMS
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.console.excerpts import end_of_log, readable
from trainmon.detect.repeats import Repeats
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import MARK_BYTES, OUTPUT, ConsoleText
from trainmon.model.run import Setting

MAX_LOGS = 64
MAX_ENDS = 4
EXIT_TRACEBACK = "traceback"  # It stands in for a path, for what a process pushed as it died.
ERROR_SLACK = 5.0  # An error and the last point before it reach us in either order.
# These follow from another process's failure, which that process's own log may name.
SECONDARY_CAUSES = (*SYMPTOMS, "preempted")


class Mark(NamedTuple):
    """A place in a log, with the bytes before it, which tell whether it is still that log."""

    offset: int
    before: bytes

    def index_in(self, text: ConsoleText) -> int:
        """Return its index in this piece of the log, or 0 if it lies elsewhere."""
        index = self.offset - text.offset
        inside = 0 < index <= len(text.data)
        return index if inside and text.data[:index][-len(self.before) :] in self.before else 0


class LoggedError(NamedTuple):
    time: float
    diagnosis: Diagnosis
    grown: bool  # It was seen being written, so the log is no copy.


class LoggedEnding(NamedTuple):
    time: float
    ending: Ending


class Consoles:
    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}
        self.repeats = Repeats()
        self.ends: dict[str, bytes] = {}  # The logs that were written last have their last lines here.
        self._diagnosers: dict[str, Diagnoser] = {}
        self._found: dict[str, LoggedError] = {}  # Keyed by log.
        self._endings: dict[str, LoggedEnding] = {}
        self._read: dict[str, Mark] = {}
        # Errors before these marks were handled, so a second reading skips them.
        self.handled: dict[str, Mark] = {}

    def add(self, text: ConsoleText) -> None:
        if text.path not in self._diagnosers and len(self._diagnosers) >= MAX_LOGS:
            oldest = next(iter(self._diagnosers))
            del self._diagnosers[oldest], self._read[oldest]
        if text.anew and text.path in self._read:
            self.handled.pop(text.path, None)  # The log was written again while we watched.
        if text.path != EXIT_TRACEBACK:
            self.set_end(text.path, (b"" if text.anew else self.ends.get(text.path, b"")) + text.data)
        self._read[text.path] = Mark(text.offset + len(text.data), text.data[-MARK_BYTES:])
        start = self.handled[text.path].index_in(text) if text.path in self.handled else 0
        diagnoser = self._diagnosers.pop(text.path, None)
        if diagnoser is None or text.anew or start:
            diagnoser = Diagnoser()
        self._diagnosers[text.path] = diagnoser
        diagnoser.feed(text.data[start:])
        self.settings |= diagnoser.settings
        diagnosis = diagnoser.result()
        first = self._found.pop(text.path, LoggedError(text.written, diagnosis, text.grown))
        if diagnosis.cause != "none":
            self._found[text.path] = first._replace(diagnosis=diagnosis)
        end = self._endings.pop(text.path, None)
        if ending := diagnoser.ending:
            self._endings[text.path] = (
                end if end and end.ending == ending else LoggedEnding(text.written, ending)
            )

    def set_end(self, path: str, data: bytes) -> None:
        self.ends.pop(path, None)
        self.ends[path] = end_of_log(data)
        # The log with the error is the one that people come for, however early it fell silent.
        if len(self.ends) > MAX_ENDS:
            del self.ends[min([*self.ends][:-1], key=self._found.__contains__)]

    def masked_ends(self) -> dict[str, str]:
        return {path: text for path, end in self.ends.items() if (text := readable(end))}

    def forget(self, path: str) -> None:
        """The log has turned out to be another job's."""
        for kept in (self._diagnosers, self._found, self._endings, self._read, self.ends):
            kept.pop(path, None)

    def adopt(self, other: "Consoles") -> None:
        # An end that we have of the same log comes from the history, and is the older one.
        self.ends = other.ends | {path: end for path, end in self.ends.items() if path not in other.ends}
        self.settings |= other.settings
        self._diagnosers |= other._diagnosers
        self._found |= other._found
        self._endings |= other._endings
        self._read |= other._read
        self.handled |= other.handled

    def discard_errors_before(self, time: float) -> None:
        """The run made progress at this time, so no error before it was the end."""
        times = {path: each.time for found in (self._endings, self._found) for path, each in found.items()}
        for path, said in times.items():
            if said < time:
                self._found.pop(path, None)
                self._endings.pop(path, None)
                self._diagnosers.pop(path, None)
                if path != EXIT_TRACEBACK and path in self._read:
                    self.handled = dict([*self.handled.items(), (path, self._read[path])][-MAX_LOGS:])

    @property
    def paths(self) -> set[str]:
        return {*self._read, *self.ends} - {EXIT_TRACEBACK, OUTPUT}

    @property
    def ending(self) -> LoggedEnding | None:
        """A log says that the training is over, and none has an error but a NaN, which ends no job."""
        if any(each.diagnosis.cause != "nan_loss" for each in self._found.values()):
            return None
        return max(self._endings.values(), default=None)

    @property
    def error(self) -> LoggedError | None:
        errors = self._found.values()
        return min(
            errors, key=lambda each: (each.diagnosis.cause in SECONDARY_CAUSES, each.time), default=None
        )
