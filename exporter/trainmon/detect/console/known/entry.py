"""A row in the tables of known errors. Its phrases are written as those in causes.py are."""

from typing import NamedTuple

from trainmon.model.diagnosis import Cause
from trainmon.model.finding import Localized


class Known(NamedTuple):
    key: str  # The history stores it, so it never changes.
    signature: str  # One of these phrases is in the error's message, and its line becomes the evidence.
    en: str
    zh: str
    near: str = ""  # One of these must also be in the message, the traceback or the lines just before.
    cause: Cause | None = None  # With None, the cause that was found stands.
    corrects: Cause | None = None  # The error looks like this cause, but is not.
    restart_cures: bool = False
    summary: Localized | None = None  # It replaces the cause's summary, where that would mislead.

    @property
    def fix(self) -> Localized:
        return Localized(self.en, self.zh)
