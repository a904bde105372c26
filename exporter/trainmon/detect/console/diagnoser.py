"""Reads a console log in pieces and names the first real cause in it."""

import re

from trainmon.model.diagnosis import Diagnosis
from trainmon.model.run import Setting
from trainmon.model.secrets import mask

EXCEPTION = re.compile(rb"^(?:\[rank(\d+)\]: )?([\w.]*(?:Error|Exception)\b.{0,400})", re.MULTILINE)


class Diagnoser:
    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}  # those that the log itself prints
        self._found = Diagnosis()

    def feed(self, data: bytes) -> None:
        if self._found.cause == "none" and (match := EXCEPTION.search(data)):
            rank = int(match[1]) if match[1] else None
            self._found = Diagnosis("python_exception", rank, mask(match[2].decode(errors="replace")))

    def result(self) -> Diagnosis:
        """The verdict on the log so far. More may be fed afterwards."""
        return self._found
