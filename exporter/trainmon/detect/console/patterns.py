"""Finding the declared phrases in a line."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache
from itertools import groupby
from typing import Literal, NamedTuple, get_args

from trainmon.detect.console.causes import DECLARATIONS
from trainmon.model.diagnosis import Cause


class Literals:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = frozenset(words) - {""}

    def occur_in(self, text: str) -> bool:
        return bool(self._regex.search(text))

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each occurrence of a word with its offset, also where words overlap."""
        start = 0
        while match := self._regex.search(text, start):
            for word in self._prefixes[match[0]]:
                yield match.start(), word
            start = match.start() + 1

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(_trie_regex(sorted(self._words)))

    @cached_property
    def _prefixes(self) -> dict[str, list[str]]:
        """The regex matches the longest word at an offset, so the words that it begins with are there too."""
        words = self._words
        return {word: [word[:n] for n in range(1, len(word) + 1) if word[:n] in words] for word in words}


def _trie_regex(words: list[str]) -> str:
    """Build a regex for sorted words that tries each shared prefix once, which is several times faster."""
    if len(words) == 1:
        return re.escape(words[0])
    groups = groupby(filter(None, words), key=lambda word: word[0])
    branches = [re.escape(first) + _trie_regex([word[1:] for word in group]) for first, group in groups]
    if not words[0]:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


# Each weight is a field of `Declaration`.
Weight = Literal["message", "exception", "fatal_signal", "stop_signal", "secondary", "exit_code"]
ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LOOKS_AHEAD = re.compile(r"(\\.|\[(?:\\.|[^\]])*\])|\$|\(\?!(?:\\.|[^()\\]|\([^()]*\))*\)")


class Pattern(NamedTuple):
    cause: Cause
    weight: Weight
    regex: str  # It is compiled on first use: most are never needed, and the trainer imports this.
    literal: str  # Every match contains this text, with its digits read as 0.

    def matches(self, squeezed: str) -> bool:
        return bool(compiled(self.regex).search(squeezed))

    def spans(self, joined: str, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Yield where it may match in joined lines. What follows a match is ignored, as it may be another line."""
        regex = _without_looking_ahead(self.regex)
        while match := regex.search(joined, start, end):
            yield match.span()
            start = match.start() + 1


@cache
def compiled(regex: str) -> re.Pattern[str]:
    """The cache of `re` itself is too small for all the patterns."""
    return re.compile(regex)


@cache
def _without_looking_ahead(regex: str) -> re.Pattern[str]:
    return compiled(_LOOKS_AHEAD.sub(lambda match: match[1] or "", regex))


def squeeze(text: str) -> str:
    return "".join(text.lower().split())


def zeroed(text: str) -> str:
    """Read every digit as 0. Bytes are translated many times faster than text beyond ASCII."""
    return text.encode().translate(ZEROS).decode()


def _longest_literal(regex: str) -> str:
    bare, groups = re.sub(r"\\.|\[(?:\\.|[^\]])*\]", "#", regex), 1
    while groups:
        bare, groups = re.subn(r"\([^()]*\)", "#", bare)
    return zeroed(max(re.split(r"\{[^}]*\}\??|.[?*]|[#.+^$]", bare), key=len))


def phrases(declared: str) -> Iterator[tuple[str, str]]:
    """Yield each phrase's regular expression and its literal."""
    for phrase in re.split(r"\n| \| ", declared):
        if regex := "".join(phrase.split()).replace("…", ".{0,160}?"):
            yield regex, _longest_literal(regex)


def _declared() -> Iterator[Pattern]:
    for weights in (("message", "exception"), *((each,) for each in get_args(Weight)[2:])):
        for cause, declaration in DECLARATIONS.items():
            for weight in weights:
                for regex, literal in phrases(getattr(declaration, weight)):
                    yield Pattern(cause, weight, regex, literal)


PATTERNS = tuple(_declared())
_COMMON = (
    *("error", "exception", "traceback", "fail", "kill", "memory", "signal", "exit", "timeout", "timedout"),
    *("watchdog", "nccl", "cuda", "terminat", "interrupt", "assert", "mismatch", "driver", "preempt"),
)
_ON_ANY_LINE = Literals(pattern.literal for pattern in PATTERNS if pattern.weight != "exception")
_LITERALS = Literals(pattern.literal for pattern in PATTERNS)
# A line with none of these words cannot begin an error.
_KEYWORDS = Literals((*_COMMON, *(pattern.literal for pattern in PATTERNS if pattern.weight != "exception")))


@cache
def _indexes() -> dict[str, list[int]]:
    """Return the places in `PATTERNS` of the patterns with each literal."""
    indexes: dict[str, list[int]] = {}
    for index, pattern in enumerate(PATTERNS):
        indexes.setdefault(pattern.literal, []).append(index)
    return indexes


def has_keyword(squeezed: str) -> bool:
    return _KEYWORDS.occur_in(zeroed(squeezed))


def pattern_literals(squeezed: str) -> Iterator[tuple[int, Pattern]]:
    """Yield each offset of the literal of a pattern that counts on any line, with that pattern."""
    for offset, literal in _ON_ANY_LINE.find(zeroed(squeezed)):
        for index in _indexes()[literal]:
            if PATTERNS[index].weight != "exception":
                yield offset, PATTERNS[index]


@lru_cache(maxsize=128)
def _possible(shape: str) -> tuple[Pattern, ...]:
    indexes = {index for _, literal in _LITERALS.find(shape) for index in _indexes()[literal]}
    indexes.update(_indexes().get("", ()))  # These patterns have no literal.
    return tuple(PATTERNS[index] for index in sorted(indexes))


def find_pattern(squeezed: str, in_exception: bool) -> Pattern | None:
    """Return the strongest pattern that matches the text."""
    for pattern in _possible(zeroed(squeezed)):
        if (in_exception or pattern.weight != "exception") and pattern.matches(squeezed):
            return pattern
    return None


def may_match(shape: str) -> bool:
    """Return whether a squeezed line could match a pattern, whichever digits its zeros stand for."""
    return any(
        pattern.weight != "exception" and re.search(_for_any_digits(pattern.regex), shape)
        for pattern in _possible(shape)
    )


@cache
def _for_any_digits(regex: str) -> str:
    return re.sub(r"(\{[\d,]+\})|\[[\d-]+\]|\d", lambda match: match[1] or "0", regex)
