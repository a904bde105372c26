"""What a run's console logs and its processes' last words say."""

from typing import NamedTuple

from trainmon.detect.console.causes import SYMPTOMS
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import ConsoleText
from trainmon.model.run import Setting

MAX_LOGS = 64
MARK_BYTES = 64
EXIT_TRACEBACK = "last words"  # in place of a path, for what a process pushed as it died
ERROR_SLACK = 5.0  # an error and the last point before it reach us in either order
# These follow from another process's failure, which that process's own log may name.
AFTERMATH = (*SYMPTOMS, "preempted")


class Mark(NamedTuple):
    """A place in a log, with the bytes before it, which tell whether it is still that log."""

    offset: int
    before: bytes

    def index_in(self, text: ConsoleText) -> int:
        """0 unless it lies in this piece."""
        index = self.offset - text.offset
        inside = 0 < index <= len(text.data)
        return index if inside and text.data[:index][-len(self.before) :] in self.before else 0


class Consoles:
    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}
        self._diagnosers: dict[str, Diagnoser] = {}
        # By log: when its error appeared, and what it is.
        self._found: dict[str, tuple[float, Diagnosis]] = {}
        self._read: dict[str, Mark] = {}
        self.outlived: dict[str, Mark] = {}  # no error up to there is news, should the log be read again

    def add(self, text: ConsoleText) -> None:
        if text.path not in self._diagnosers and len(self._diagnosers) >= MAX_LOGS:
            oldest = next(iter(self._diagnosers))
            del self._diagnosers[oldest], self._read[oldest]
        if text.anew and text.path in self._read:
            self.outlived.pop(text.path, None)  # it was begun again under our eyes
        self._read[text.path] = Mark(text.offset + len(text.data), text.data[-MARK_BYTES:])
        start = self.outlived[text.path].index_in(text) if text.path in self.outlived else 0
        diagnoser = self._diagnosers.pop(text.path, None)
        if diagnoser is None or text.anew or start:
            diagnoser = Diagnoser()
        self._diagnosers[text.path] = diagnoser
        diagnoser.feed(text.data[start:])
        self.settings |= diagnoser.settings
        diagnosis = diagnoser.result()
        since, _ = self._found.pop(text.path, (text.written, None))
        if diagnosis.cause != "none":
            self._found[text.path] = (since, diagnosis)

    def discard_errors_before(self, time: float) -> None:
        """The run made progress at this time, so no error before it was the end."""
        for path, (since, _) in list(self._found.items()):
            if since < time:
                del self._found[path]
                self._diagnosers.pop(path, None)
                if path != EXIT_TRACEBACK and path in self._read:
                    self.outlived = dict([*self.outlived.items(), (path, self._read[path])][-MAX_LOGS:])

    @property
    def error(self) -> tuple[float, Diagnosis] | None:
        return min(self._found.values(), key=lambda each: (each[1].cause in AFTERMATH, each[0]), default=None)
