"""What a run's console logs and its processes' last words say."""

from trainmon.detect.console.causes import SYMPTOMS
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import ConsoleText
from trainmon.model.run import Setting

MOST_LOGS = 64
ERROR_SLACK = 5.0  # an error and the last point before it reach us in either order
# These follow from another process's failure, which that process's own log may name.
AFTERMATH = (*SYMPTOMS, "preempted")


class Consoles:
    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}
        self._diagnosers: dict[str, Diagnoser] = {}
        self._found: dict[
            str, tuple[float, Diagnosis]
        ] = {}  # by log: when its error appeared, and what it is

    def add(self, text: ConsoleText) -> None:
        if text.path not in self._diagnosers and len(self._diagnosers) >= MOST_LOGS:
            del self._diagnosers[next(iter(self._diagnosers))]
        diagnoser = self._diagnosers.pop(text.path, None)
        if diagnoser is None or text.anew:
            diagnoser = Diagnoser()
        self._diagnosers[text.path] = diagnoser
        diagnoser.feed(text.data)
        self.settings |= diagnoser.settings
        diagnosis = diagnoser.result()
        since, _ = self._found.pop(text.path, (text.written, None))
        if diagnosis.cause != "none":
            self._found[text.path] = (since, diagnosis)

    def outlive(self, time: float) -> None:
        """The run made progress at this time, so no error before it was the end."""
        for path, (since, _) in list(self._found.items()):
            if since < time:
                del self._found[path]
                self._diagnosers.pop(path, None)

    @property
    def error(self) -> tuple[float, Diagnosis] | None:
        return min(self._found.values(), key=lambda each: (each[1].cause in AFTERMATH, each[0]), default=None)
