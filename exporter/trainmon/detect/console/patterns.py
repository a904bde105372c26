"""Finding the declared phrases in a line."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby
from typing import Literal, NamedTuple, get_args

from trainmon.detect.console.causes import DECLARATIONS
from trainmon.model.diagnosis import Cause

Weight = Literal["says", "raised", "kills", "stops", "echoes", "exits"]  # the fields of a declaration
_ZEROS = str.maketrans("123456789", "0" * 9)


class Pattern(NamedTuple):
    cause: Cause
    weight: Weight
    pattern: str  # compiled on first use: most never are, and the trainer's process imports this
    literal: str  # what every match holds, with its digits as 0


def squeeze(text: str) -> str:
    return "".join(text.lower().split())


def _longest_literal(pattern: str) -> str:
    bare, groups = re.sub(r"\\.|\[(?:\\.|[^\]])*\]", "#", pattern), 1
    while groups:
        bare, groups = re.subn(r"\([^()]*\)", "#", bare)
    return max(re.split(r"\{[^}]*\}\??|.[?*]|[#.+^$]", bare), key=len).translate(_ZEROS)


def _declared() -> Iterator[Pattern]:
    for weights in (("says", "raised"), *((each,) for each in get_args(Weight)[2:])):
        for cause, declaration in DECLARATIONS.items():
            for weight in weights:
                for phrase in re.split(r"\n| \| ", getattr(declaration, weight)):
                    if pattern := "".join(phrase.split()).replace("…", ".{0,160}?"):
                        yield Pattern(cause, weight, pattern, _longest_literal(pattern))


SIGNS = tuple(_declared())
_COMMON = (
    *("error", "exception", "traceback", "fail", "kill", "memory", "signal", "exit", "timeout", "timedout"),
    *("watchdog", "nccl", "cuda", "terminat", "interrupt", "assert", "mismatch", "driver", "preempt"),
)
# A line with none of these words cannot begin an error.
_ALARMING = _COMMON + tuple(
    {
        sign.literal
        for sign in SIGNS
        if sign.weight != "raised" and not any(w in sign.literal for w in _COMMON)
    }
)


@cache
def _finder(more: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(_tree(sorted({*_ALARMING, *more})))


def _tree(words: list[str]) -> str:
    """A pattern for sorted words that tries each shared beginning once, which is several times faster."""
    if not words[0]:
        return ""
    groups = groupby(words, key=lambda word: word[0])
    return (
        "(?:"
        + "|".join(re.escape(first) + _tree([word[1:] for word in rest]) for first, rest in groups)
        + ")"
    )


def is_alarming(squeezed: str, or_holds: tuple[str, ...] = ()) -> bool:
    return bool(_finder(or_holds).search(squeezed.translate(_ZEROS)))


@lru_cache(maxsize=128)
def _possible(shape: str) -> tuple[Pattern, ...]:
    return tuple(sign for sign in SIGNS if sign.literal in shape)


def find_sign(squeezed: str, in_exception: bool) -> Pattern | None:
    """The most telling sign in the text."""
    for sign in _possible(squeezed.translate(_ZEROS)):
        if (in_exception or sign.weight != "raised") and re.search(sign.pattern, squeezed):
            return sign
    return None


def may_hold_sign(shape: str) -> bool:
    """Whether a squeezed line could, whichever digits its zeros stand for."""
    return is_alarming(shape) and any(
        sign.weight != "raised" and re.search(_for_any_digits(sign.pattern), shape)
        for sign in _possible(shape)
    )


@cache
def _for_any_digits(pattern: str) -> str:
    return re.sub(r"(\{[\d,]+\})|\[[\d-]+\]|\d", lambda match: match[1] or "0", pattern)
