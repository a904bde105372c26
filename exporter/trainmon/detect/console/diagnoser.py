"""A reader that is fed a console log in pieces, and names the first real cause in it."""

import copy
from collections import deque

from trainmon.detect.console.analyzer import MESSAGE_LINES, Ending, LogAnalyzer
from trainmon.detect.console.excerpts import Excerpts
from trainmon.detect.console.lines import parse_raw, shorten
from trainmon.detect.console.prefilter import Prefilter
from trainmon.detect.console.report import explain
from trainmon.detect.console.settings import printed_settings
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.run import Setting

BLOCK_BYTES = 2**16
LOOK_BACK_LINES = 8 * MESSAGE_LINES  # These hold a whole message, even with empty lines between its own.


class Diagnoser:
    """Hands the analyzer the lines that can change its state, each after the lines that may begin its message."""

    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}  # The log itself printed these.
        self._analyzer = LogAnalyzer()
        self._prefilter = Prefilter()
        self._excerpts = Excerpts()
        self._unfinished = b""
        self._skipped: deque[bytes] = deque(maxlen=MESSAGE_LINES)

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), BLOCK_BYTES):
            block = self._unfinished + data[start : start + BLOCK_BYTES].replace(b"\r", b"\n")
            whole, newline, unfinished = block.rpartition(b"\n")
            self._unfinished = shorten(unfinished)
            if newline:
                self._read(whole)
                self._excerpts.add(whole, self._analyzer.positions)

    def result(self, *, succeeded: bool = False) -> Diagnosis:
        """Return the diagnosis of the log so far. More may be fed afterwards.

        A job that `succeeded` has survived its errors, so only a loss that stayed NaN counts, or a signal that it obeyed.
        """
        analyzer = self._with_last_line()
        candidate = analyzer.verdict
        if succeeded and not (candidate and candidate.cause == "preempted"):
            candidate = analyzer.lasting_nan
        if candidate is None:
            return Diagnosis()
        return explain(candidate, self._excerpts.at(candidate.position, self._unfinished or None))

    @property
    def has_failed(self) -> bool:
        return self._analyzer.has_failed

    def outlived(self, max_losses: float) -> Diagnosis | None:
        """Return the last error that progress has followed, unless more than so many losses have."""
        return self.last_error(outlived=True)[1] if self._analyzer.losses_since <= max_losses else None

    def last_error(self, *, outlived: bool = False) -> tuple[int | None, Diagnosis | None]:
        """Return its line's position too, whether or not progress has followed it, unless it must be `outlived`."""
        if (error := self._analyzer.outlived if outlived else self._analyzer.last_error) is None:
            return None, None
        return error.position, explain(error, self._excerpts.at(error.position, None))

    @property
    def ending(self) -> Ending | None:
        return self._with_last_line().ending

    def _with_last_line(self) -> LogAnalyzer:
        """A copy reads the line that has no end yet."""
        analyzer = copy.copy(self._analyzer)
        if self._unfinished:
            self._catch_up(analyzer)
            analyzer.read(parse_raw(self._unfinished), self._excerpts.start)
        return analyzer

    def _read(self, block: bytes) -> None:
        analyzer, skipped = self._analyzer, self._skipped
        roles = self._prefilter.roles(block, analyzer.reads_every_line, analyzer.awaits_progress)
        if roles is None:
            skipped.extend(filter(None, block.rsplit(b"\n", LOOK_BACK_LINES)[-LOOK_BACK_LINES:]))
            return
        every_line, progress = analyzer.reads_every_line, analyzer.awaits_progress
        lines = zip(block.split(b"\n"), roles, strict=True)
        for position, (raw, role) in enumerate(lines, self._excerpts.start):
            if every_line or role == "trigger":
                self._catch_up(analyzer)
            elif progress and role == "progress":
                analyzer.forget_message()  # Progress ends a message, so the lines before it do not matter.
            else:
                if raw:
                    skipped.append(raw)
                continue
            skipped.clear()
            line = parse_raw(raw)
            if role == "trigger":
                self.settings |= printed_settings(line.text)
            analyzer.read(line, position)
            every_line, progress = analyzer.reads_every_line, analyzer.awaits_progress

    def _catch_up(self, analyzer: LogAnalyzer) -> None:
        if len(self._skipped) == MESSAGE_LINES:
            analyzer.forget_message()  # No message lasts longer, and lines may have been dropped.
        for raw in self._skipped:
            analyzer.read_context(parse_raw(raw))
