"""The result of a check."""

from typing import Literal, NamedTuple

from trainmon.model.finding import Localized


class Verdict(NamedTuple):
    level: Literal["ok", "note", "problem"]
    text: Localized  # A problem's text ends with the fix.
    details: tuple[Localized, ...] = ()


def ok(en: str, zh: str, *details: Localized) -> Verdict:
    return Verdict("ok", Localized(en, zh), details)


def note(en: str, zh: str, *details: Localized) -> Verdict:
    return Verdict("note", Localized(en, zh), details)


def problem(en: str, zh: str, *details: Localized) -> Verdict:
    return Verdict("problem", Localized(en, zh), details)
