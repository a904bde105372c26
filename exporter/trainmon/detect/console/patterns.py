"""Finding the declared phrases in a line."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby
from typing import Literal, NamedTuple, get_args

from trainmon.detect.console.causes import DECLARATIONS
from trainmon.model.diagnosis import Cause

# Each weight is a field of `Declaration`.
Weight = Literal["message", "exception", "fatal_signal", "stop_signal", "secondary", "exit_code"]
_ZEROS = str.maketrans("123456789", "0" * 9)


class Pattern(NamedTuple):
    cause: Cause
    weight: Weight
    regex: str  # It is compiled on first use: most are never needed, and the trainer imports this.
    literal: str  # Every match contains this text, with its digits read as 0.


def squeeze(text: str) -> str:
    return "".join(text.lower().split())


def _longest_literal(regex: str) -> str:
    bare, groups = re.sub(r"\\.|\[(?:\\.|[^\]])*\]", "#", regex), 1
    while groups:
        bare, groups = re.subn(r"\([^()]*\)", "#", bare)
    return max(re.split(r"\{[^}]*\}\??|.[?*]|[#.+^$]", bare), key=len).translate(_ZEROS)


def _declared() -> Iterator[Pattern]:
    for weights in (("message", "exception"), *((each,) for each in get_args(Weight)[2:])):
        for cause, declaration in DECLARATIONS.items():
            for weight in weights:
                for phrase in re.split(r"\n| \| ", getattr(declaration, weight)):
                    if regex := "".join(phrase.split()).replace("…", ".{0,160}?"):
                        yield Pattern(cause, weight, regex, _longest_literal(regex))


PATTERNS = tuple(_declared())
_COMMON = (
    *("error", "exception", "traceback", "fail", "kill", "memory", "signal", "exit", "timeout", "timedout"),
    *("watchdog", "nccl", "cuda", "terminat", "interrupt", "assert", "mismatch", "driver", "preempt"),
)
# A line with none of these words cannot begin an error.
_ERROR_KEYWORDS = _COMMON + tuple(
    {
        pattern.literal
        for pattern in PATTERNS
        if pattern.weight != "exception" and not any(w in pattern.literal for w in _COMMON)
    }
)


@cache
def _keyword_regex(more: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(_trie_regex(sorted({*_ERROR_KEYWORDS, *more})))


def _trie_regex(words: list[str]) -> str:
    """Build a regex for sorted words that tries each shared prefix once, which is several times faster."""
    if not words[0]:
        return ""
    groups = groupby(words, key=lambda word: word[0])
    return (
        "(?:"
        + "|".join(re.escape(first) + _trie_regex([word[1:] for word in group]) for first, group in groups)
        + ")"
    )


def has_keyword(squeezed: str, extra: tuple[str, ...] = ()) -> bool:
    return bool(_keyword_regex(extra).search(squeezed.translate(_ZEROS)))


@lru_cache(maxsize=128)
def _possible(shape: str) -> tuple[Pattern, ...]:
    return tuple(pattern for pattern in PATTERNS if pattern.literal in shape)


def find_pattern(squeezed: str, in_exception: bool) -> Pattern | None:
    """Return the strongest pattern that matches the text."""
    for pattern in _possible(squeezed.translate(_ZEROS)):
        if (in_exception or pattern.weight != "exception") and re.search(pattern.regex, squeezed):
            return pattern
    return None


def may_match(shape: str) -> bool:
    """Return whether a squeezed line could match a pattern, whichever digits its zeros stand for."""
    return has_keyword(shape) and any(
        pattern.weight != "exception" and re.search(_for_any_digits(pattern.regex), shape)
        for pattern in _possible(shape)
    )


@cache
def _for_any_digits(regex: str) -> str:
    return re.sub(r"(\{[\d,]+\})|\[[\d-]+\]|\d", lambda match: match[1] or "0", regex)
