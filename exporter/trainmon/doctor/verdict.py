"""The result of a check."""

from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    level: Literal["ok", "note", "problem"]
    text: str  # A problem's text ends with the fix.
    details: tuple[str, ...] = ()
