"""The choice of the lines in a block that the analyzer needs."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from trainmon.detect.console.analyzer import MARKER_WORDS, MESSAGE_CHARACTERS, MESSAGE_LINES, changes_state
from trainmon.detect.console.lines import PROGRESS_WORDS, Line, parse_many, parse_raw
from trainmon.detect.console.patterns import ZEROS, has_keyword, may_match, pattern_literals, squeeze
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
    Check(("nan", "inf"), lambda line: line.loss_is_finite is False),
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


MAX_CACHE_BYTES = 2**19
SIGHTINGS = 5  # To classify a shape costs about as much as to search this many lines in a batch.

# Only an "unsure" line has to be searched. After one that "raises", the analyzer reads the whole message anyway.
Kind = Literal["quiet", "progress", "raises", "unsure"]


class Shapes:
    """A line's shape is its text with every digit read as 0. Most lines of a log share a few shapes."""

    def __init__(self) -> None:
        self._kinds: dict[bytes, Kind] = {}
        self._sightings: dict[bytes, int] = {}
        self._bytes = 0

    def known_kinds(self, shapes: list[bytes]) -> set[Kind | None]:
        return set(map(self._kinds.get, shapes))

    def kinds(self, shapes: list[bytes]) -> list[Kind]:
        known = self._kinds.get
        return [known(shape) or self._learn(shape) for shape in shapes]

    def _learn(self, shape: bytes) -> Kind:
        if shape not in self._sightings:
            if self._bytes > MAX_CACHE_BYTES:
                self._kinds.clear()
                self._sightings.clear()
                self._bytes = 0
            self._bytes += len(shape) + 64
        sightings = self._sightings[shape] = self._sightings.get(shape, 0) + 1
        if sightings < SIGHTINGS:
            return "unsure"
        kind = self._kinds[shape] = _classify(shape)
        return kind


def _classify(shape: bytes) -> Kind:
    line = parse_raw(shape)
    if line.raises(False):
        return "raises"
    body = squeeze(line.body)
    keyword = has_keyword(body)
    if PROGRESS.passes(line):
        kind: Kind = "progress"
    elif keyword and (line.looks_wrapped or line.warns(False)):
        return "unsure"
    else:
        kind = "quiet"
    return "unsure" if (keyword and may_match(body)) or any(each.passes(line) for each in TRIGGERS) else kind


Role = Literal["trigger", "progress", "context"]
_ROLES: dict[Kind, Role] = {
    "quiet": "context",
    "progress": "progress",
    "raises": "trigger",
    "unsure": "context",
}


class Prefilter:
    """Lines of a familiar shape are looked up, and the others are searched in one batch."""

    def __init__(self) -> None:
        self._shapes = Shapes()
        self._tail = ""  # A wrapped phrase may begin in this text of the previous blocks.
        self._lines_left = 0  # It may end within this many lines.

    def roles(self, block: bytes, every_line: bool, progress: bool) -> list[Role] | None:
        """Return each line's role, or None if none is needed. The flags say what the analyzer needs now."""
        shapes = block.translate(ZEROS).split(b"\n")
        needless = {"quiet"} if progress else {"quiet", "progress"}
        if not (every_line or self._lines_left) and self._shapes.known_kinds(shapes) <= needless:
            return None
        kinds = self._shapes.kinds(shapes)
        roles = [_ROLES[kind] for kind in kinds]
        raws = block.split(b"\n")
        if searched := list(self._to_search(raws, kinds)):
            batch = Batch([raws[index] for index in searched], self._tail)
            self._tail = batch.tail
            for index in batch.passing(PROGRESS):
                roles[searched[index]] = "progress"
            for index in batch.triggers():
                roles[searched[index]] = "trigger"
        return roles

    def _to_search(self, raws: list[bytes], kinds: list[Kind]) -> Iterator[int]:
        """Yield the unsure lines, and those that could continue a message that one of them began."""
        for index, kind in enumerate(kinds):
            if kind == "unsure":
                self._lines_left = MESSAGE_LINES
                yield index
            elif self._lines_left and raws[index]:
                self._lines_left = 0 if kind == "progress" else self._lines_left - 1
                yield index
