"""A message as plain text that fits a chat, and in which nothing that a job wrote can mention or link."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from trainmon.model.finding import Localized
from trainmon.model.secrets import mask
from trainmon.notify.message import Item, Message

RUN, HOST, RANK = Localized("Run: ", "任务："), Localized("Host: ", "主机："), Localized("Rank: ", "Rank：")
TIME, EVIDENCE = Localized("Time: ", "时间："), Localized("Evidence: ", "依据：")
ADVICE, ACTION = Localized("What to try:", "建议："), Localized("Done automatically: ", "已自动处理：")
DASHBOARD = Localized("Dashboard", "查看面板")
MORE = Localized("… and {} more", "……另有 {} 条")

# Markup is replaced by look-alikes that no chat acts on. Chats link any address, even in plain text.
_ACTIVE = re.compile(r"<(?=[^\s\d=])|@|://|\]\(|(?<=\bwww)\.|&(?=#?\w+;)", re.IGNORECASE)
_LOOKALIKES = {"<": "＜", "@": "＠", "://": "[:]//", "](": "] (", ".": "[.]", "&": "＆"}


class Limits(NamedTuple):
    whole: int  # This many items are shown in full.
    listed: int  # This many more get one line each.
    evidence: int  # This and `line` are in characters.
    line: int


# These go from longest to shortest. Evidence is cut first, since the advice is what gets acted on.
LIMITS = (
    Limits(3, 20, 2000, 1000),
    Limits(3, 10, 500, 500),
    Limits(2, 10, 300, 500),
    Limits(1, 10, 500, 500),
    Limits(1, 5, 200, 300),
    Limits(1, 1, 100, 150),
    Limits(1, 0, 40, 40),
)


def sanitize(text: str, length: int) -> str:
    # Mask before truncating, since half a secret is not recognised.
    text = mask(text[: length + 1000]).strip()
    text = text if len(text) <= length else text[: length - 1] + "…"
    text = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    return _ACTIVE.sub(lambda found: _LOOKALIKES[found[0]], text).replace("\n", "\n  ")


def title(message: Message) -> str:
    """Start the title with our name, which a bot's keyword filter can be set to."""
    return "[trainmon] " + " ".join(sanitize(message.title, 100).split())


def body(message: Message, max_bytes: int) -> str:
    for limits in LIMITS:
        text = "\n\n".join(_paragraphs(message, limits))
        if len(text.encode()) <= max_bytes:
            return text
    return text.encode()[: max(0, max_bytes - 3)].decode(errors="ignore") + "…"


def link_line(message: Message) -> str:
    return f"\n\n{getattr(DASHBOARD, message.language)}: {message.link}" if message.link else ""


def whole_text(message: Message, max_bytes: int) -> str:
    head, foot = title(message) + "\n\n", link_line(message)
    return head + body(message, max_bytes - len((head + foot).encode())) + foot


def _paragraphs(message: Message, limits: Limits) -> Iterator[str]:
    items, language = message.items, message.language
    # If all alerts have the same advice, show one in full and list the others.
    whole = 1 if len({item.advice for item in items}) == 1 and not items[-1].evidence else limits.whole
    for item in items[:whole]:
        yield "\n".join(_lines(item, language, limits))
    listed = [_summary_line(item) for item in items[whole : whole + limits.listed]]
    if (left := len(items) - whole - limits.listed) > 0:
        listed.append(getattr(MORE, language).format(left))
    if listed:
        yield "\n".join(listed)


def _lines(item: Item, language: str, limits: Limits) -> Iterator[str]:
    def labelled(fields: Sequence[tuple[Localized, str]], length: int) -> Iterator[str]:
        return (getattr(label, language) + sanitize(text, length) for label, text in fields if text)

    time = datetime.fromtimestamp(item.time).astimezone().strftime("%Y-%m-%d %H:%M:%S %z")
    yield from labelled([(RUN, item.run), (HOST, item.host), (RANK, item.rank), (TIME, time)], limits.line)
    yield sanitize(item.problem, limits.line)
    yield from labelled([(EVIDENCE, item.evidence)], limits.evidence)
    yield from labelled([(ACTION, item.action)], limits.line)
    if item.advice:
        yield getattr(ADVICE, language)
        yield from (f"{number}. {sanitize(each, limits.line)}" for number, each in enumerate(item.advice, 1))


def _summary_line(item: Item) -> str:
    where = " · ".join(sanitize(part, 60) for part in (item.run, item.host) if part)
    prefix = f"{where}: " if where else ""
    return " ".join(f"- {prefix}{sanitize(item.problem, 120)} {sanitize(item.evidence, 80)}".split())
