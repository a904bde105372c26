"""What a check has to say."""

from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    level: Literal["ok", "note", "problem"]
    text: str  # of a problem, it ends with the fix
    details: tuple[str, ...] = ()
