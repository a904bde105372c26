"""Finding the lines that can change the analyzer's state, by searching many lines at once."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from trainmon.detect.console.analyzer import MARKER_WORDS, MESSAGE_CHARACTERS, changes_state
from trainmon.detect.console.lines import PROGRESS_WORDS, Line, parse_many
from trainmon.detect.console.patterns import pattern_literals
from trainmon.detect.console.settings import SETTING_WORDS, printed_settings
from trainmon.detect.console.tracebacks import STRUCTURE_WORDS, is_structure


class Check(NamedTuple):
    words: tuple[str, ...]  # The test is slow, and can pass only if the lower-cased line has one of these.
    test: Callable[[Line], object]

    def passes(self, line: Line) -> bool:
        return any(map(line.text.lower().__contains__, self.words)) and bool(self.test(line))


PROGRESS = Check(PROGRESS_WORDS, lambda line: line.is_progress)
# A line that passes none of these, and in which no phrase ends, can only be progress or the context of another.
TRIGGERS = (
    Check(("error", "exception", "what():"), lambda line: line.raises(False)),
    Check(("error", "critical", "fatal"), lambda line: line.reports_an_error),
    Check(("loss", "nan"), lambda line: line.loss_is_finite is False),
    Check(STRUCTURE_WORDS, is_structure),
    Check(MARKER_WORDS, changes_state),
    Check(SETTING_WORDS, lambda line: printed_settings(line.text)),
)


class Batch:
    """Consecutive lines, joined so that one search covers them all. Searches give the lines' indexes."""

    def __init__(self, raws: list[bytes], before: str) -> None:
        """`before` is the `tail` of the previous batch."""
        self._texts, self._each_body = parse_many(raws)
        texts = [*map(str.lower, self._texts)]
        self._text, self._text_starts = "".join(texts), list(accumulate(map(len, texts), initial=0))
        bodies = [*map("".join, map(str.split, map(str.lower, self._each_body)))]
        self._bodies = before + "".join(bodies)
        self._body_starts = list(accumulate(map(len, bodies), initial=len(before)))

    @property
    def tail(self) -> str:
        return self._bodies[-MESSAGE_CHARACTERS:]

    def triggers(self) -> set[int]:
        return set(self._phrase_ends()).union(*map(self.passing, TRIGGERS))

    def passing(self, check: Check) -> set[int]:
        indexes = set()
        for word in check.words:
            end = 0
            while (start := self._text.find(word, end)) >= 0:
                index = bisect_right(self._text_starts, start) - 1
                indexes.add(index)
                end = self._text_starts[index + 1]
        return {index for index in indexes if check.test(Line(self._texts[index], self._each_body[index]))}

    def _phrase_ends(self) -> Iterator[int]:
        """Yield the lines that hold a phrase, or the end of a wrapped one."""
        bodies, starts = self._bodies, self._body_starts
        seen = set()
        for offset, pattern in pattern_literals(bodies):
            index = bisect_right(starts, offset) - 1
            if (index, pattern) in seen:
                continue
            seen.add((index, pattern))
            start, end = starts[index] if index >= 0 else 0, starts[index + 1]
            if index >= 0 and pattern.matches(bodies[start:end]):
                yield index
            # The analyzer joins a whole line to the end of the message before it.
            reach = starts[min(bisect_right(starts, end + MESSAGE_CHARACTERS), len(starts) - 1)]
            for first, last in pattern.spans(bodies, max(0, start - MESSAGE_CHARACTERS), reach):
                ends_in = bisect_right(starts, last - 1) - 1
                if ends_in >= 0 and first < starts[ends_in]:
                    yield ends_in
