"""A message, before it is cut to any chat's size."""

from typing import Literal

import msgspec

from trainmon.notify.alert import Alert

Tone = Literal["bad", "good", "neutral"]
DIGEST = "Digest"  # A plain webhook knows the progress message by this alert name.


class Item(msgspec.Struct, frozen=True):
    """One alert, in the reader's language."""

    time: float
    problem: str
    run: str = ""
    host: str = ""
    rank: str = ""
    evidence: str = ""
    advice: tuple[str, ...] = ()
    action: str = ""
    report: tuple[str, ...] = ()  # These lines follow the problem.
    # The trainer wrote the problem for a person to read, so it is not masked as output is.
    own_words: bool = False
    cause: str = ""  # Crashes that share this are told as one.


class Message(msgspec.Struct, frozen=True):
    title: str
    tone: Tone
    language: str
    items: list[Item]
    link: str | None
    alerts: list[Alert]  # A plain webhook gets these too.
