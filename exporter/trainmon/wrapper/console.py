"""What a job has printed. All output that is analysed passes through `Console.feed`, in order."""

import threading

from trainmon.client.clock import steady_time
from trainmon.client.warn import never_raise
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.console.excerpts import end_of_log, readable
from trainmon.detect.console.lines import parse, plain
from trainmon.detect.repeats import Repeats
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import ParsedBatch
from trainmon.model.loss_parts import LossParts
from trainmon.model.push_protocol import MAX_TEXT_LENGTH
from trainmon.model.secrets import mask
from trainmon.sources.logs.tail import add_sums
from trainmon.sources.printed.metrics import PrintedMetrics

RECENT_BYTES = 2**18
PROGRESS_BYTES = 2**14


class Console:
    def __init__(self) -> None:
        self.diagnoser = Diagnoser()
        self._lock = threading.Lock()
        self.last_output: float | None = None
        self.last_news: float | None = None  # A repeated notice is output, but no news.
        self.size = 0  # So many bytes have been fed.
        self._recent = bytearray()
        self._caught_at: int | None = None
        self._masked = (0, "")  # This is the end as it was at that `size`.
        self._repeats, self._metrics, self._parts = Repeats(), PrintedMetrics(ordered=False), LossParts()

    def begin_next_program(self) -> None:
        """What follows is another program's, with errors and steps of its own."""
        with self._lock:
            self.diagnoser = Diagnoser()
            self._metrics = PrintedMetrics(ordered=False)
            self._parts = LossParts()

    def forget_metrics(self) -> None:
        with self._lock:
            self._metrics = PrintedMetrics(ordered=False)

    @never_raise
    def feed(self, data: bytes, stream: int = 0) -> None:
        self.last_output = steady_time()
        with self._lock:
            self.size += len(data)
            self._recent += data
            del self._recent[:-RECENT_BYTES]
            if self._repeats.is_news(data):
                self.last_news = self.last_output
            self.diagnoser.feed(data)
            self._metrics.feed(data, stream=stream)

    def skip(self, stream: int = 0) -> None:
        """Some output is left out here. The line before it is cut short, and the next feed starts a line."""
        self.feed(b"\n", stream)

    def take_metrics(self, *, last: bool) -> ParsedBatch:
        """Return the points printed since the last call. With `last`, the job is over."""
        with self._lock:
            self._metrics.feed(b"", last=last)
            add_sums(batch := self._metrics.take(steady_time(), patient=not last), self._parts)
            return batch

    @property
    def awaits_report(self) -> bool:
        """Whether a training has begun, and Optuna's report on the one before may be unread in standard error."""
        return self._metrics.awaits_report

    def take_caught_error(self, *, outlived: bool = False) -> Diagnosis | None:
        """Return the last error, which the job has survived, once."""
        with self._lock:
            before, (self._caught_at, error) = self._caught_at, self.diagnoser.last_error(outlived=outlived)
            return error if self._caught_at != before else None

    def notice(self) -> str:
        """Return the line that it keeps repeating, if any."""
        return mask(plain(self._repeats.notice))

    def recent(self) -> bytes:
        return bytes(self._recent)

    def masked_end(self) -> str:
        """Every push asks for it, so it is kept until more is printed."""
        with self._lock:
            if self._masked[0] != self.size:
                self._masked = self.size, readable(end_of_log(self.recent()))[-MAX_TEXT_LENGTH:]
            return self._masked[1]

    def shows_progress(self, since: int = 0) -> bool:
        """Whether one of the last lines is a training's progress. `since` is an earlier `size`."""
        with self._lock:
            count = min(self.size - since, PROGRESS_BYTES)
            lines = bytes(self._recent[len(self._recent) - count :]).splitlines()
        return any(parse(plain(line)).is_progress for line in lines)

    def error(self, *, succeeded: bool = False, losses_after: float = -1) -> Diagnosis | None:
        """Return the error that it ends in, or else the last one that up to so many losses have followed."""
        with self._lock:
            found = self.diagnoser.result(succeeded=succeeded)
            return found if found.cause != "none" else self.diagnoser.outlived(losses_after)
