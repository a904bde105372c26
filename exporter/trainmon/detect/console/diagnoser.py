"""A reader that is fed a console log in pieces, and names the first real cause in it."""

import copy
from typing import Literal

from trainmon.detect.console.analyzer import LogAnalyzer, changes_state
from trainmon.detect.console.causes import DECLARATIONS
from trainmon.detect.console.lines import parse, plain
from trainmon.detect.console.patterns import find_pattern, has_keyword, may_match, squeeze
from trainmon.detect.console.settings import printed_settings
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.run import Setting
from trainmon.model.secrets import mask

BLOCK_BYTES = 2**16
LINE_END_BYTES = 2048  # Only this much of a long line's start and of its end is read.
EVIDENCE_CHARACTERS = 600
MAX_CACHE_BYTES = 2**19
_SHAPE = bytes.maketrans(b"123456789", b"0" * 9)
# Every line with progress, a setting or a change of state holds one of these, or an error keyword.
_KEYWORDS = (
    *(
        "loss",
        "step",
        "iter",
        "epoch",
        "batch",
        "update",
        "episode",
        "acc",
        "reward",
        "rew_",
        "ppl",
        "损失",
        "准确率",
    ),
    *(
        "%|",
        "it/s",
        "s/it",
        "━━",
        "[=",
        "[>",
        "nan",
        "worker",
        "train",
        "resum",
        "restor",
        'file"',
        "rank",
        "thread",
    ),
)

Interest = Literal["none", "progress", "always"]


class Diagnoser:
    """A filter in front of the analyzer. Lines that differ only in digits share a shape, classified once."""

    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}  # The log itself printed these.
        self._analyzer = LogAnalyzer()
        self._unfinished = b""
        self._interests: dict[bytes, Interest] = {}
        self._cache_bytes = 0

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), BLOCK_BYTES):
            block = self._unfinished + data[start : start + BLOCK_BYTES].replace(b"\r", b"\n")
            whole, _, unfinished = block.rpartition(b"\n")
            self._unfinished = _shorten(unfinished)
            self._read(whole)

    def result(self, *, succeeded: bool = False) -> Diagnosis:
        """Return the diagnosis of the log so far. More may be fed afterwards.

        A job that `succeeded` has survived its errors, so only a loss that stayed NaN counts, or a signal that it obeyed.
        """
        analyzer = copy.copy(self._analyzer)
        analyzer.read(parse(plain(self._unfinished)))
        candidate = analyzer.verdict
        if succeeded and not (candidate and candidate.cause == "preempted"):
            candidate = analyzer.lasting_nan
        if candidate is None:
            return Diagnosis()
        rank = candidate.rank if DECLARATIONS[candidate.cause].has_rank else None
        return Diagnosis(candidate.cause, rank, _evidence(candidate.text))

    def _read(self, block: bytes) -> None:
        analyzer, interests = self._analyzer, self._interests
        shapes = block.translate(_SHAPE).split(b"\n")
        wanted = self._wanted()
        if "none" not in wanted and {None, *wanted}.isdisjoint(map(interests.get, shapes)):
            return
        for raw, shape in zip(block.split(b"\n"), shapes, strict=True):
            interest = interests.get(shape) or self._classify(shape)
            if interest in wanted:
                text = plain(_shorten(raw))
                if interest == "always":
                    self.settings |= printed_settings(text)
                analyzer.read(parse(text))
                wanted = self._wanted()

    def _wanted(self) -> tuple[Interest, ...]:
        if self._analyzer.reads_every_line:
            return ("always", "progress", "none")
        return ("always", "progress") if self._analyzer.awaits_progress else ("always",)

    def _classify(self, shape: bytes) -> Interest:
        if self._cache_bytes > MAX_CACHE_BYTES:
            self._interests.clear()
            self._cache_bytes = 0
        self._cache_bytes += len(shape) + 64
        interest = self._interests[shape] = _interest(plain(_shorten(shape)))
        return interest


def _interest(text: str) -> Interest:
    squeezed = squeeze(text)
    if not has_keyword(squeezed, extra=_KEYWORDS):
        return "none"
    line = parse(text)
    if printed_settings(text) or changes_state(line) or may_match(squeezed) or line.raises(False):
        return "always"
    if line.is_progress:
        return "always" if line.loss_is_finite is False else "progress"
    begins_a_message = line.looks_wrapped or line.reports_an_error or line.warns(False)
    return "always" if begins_a_message and has_keyword(squeezed) else "none"


def _shorten(line: bytes) -> bytes:
    return line if len(line) <= 2 * LINE_END_BYTES else line[:LINE_END_BYTES] + b" " + line[-LINE_END_BYTES:]


def _evidence(text: str) -> str:
    """Mask the text before truncating it, since half a secret is not recognised."""
    text = " ".join(mask(text).split())
    if len(text) <= EVIDENCE_CHARACTERS:
        return text
    start, end = text[:EVIDENCE_CHARACTERS], text[-EVIDENCE_CHARACTERS:]
    if find_pattern(squeeze(end), True) and not find_pattern(squeeze(start), True):
        return "…" + end
    return start + "…"
