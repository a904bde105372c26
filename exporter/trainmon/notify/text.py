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

# Look-alikes that no chat acts on. Chats make a link of any address, even in plain text.
_ACTIVE = re.compile(r"<(?=[^\s\d=])|@|://|\]\(|(?<=\bwww)\.|&(?=#?\w+;)", re.IGNORECASE)
_INERT = {"<": "＜", "@": "＠", "://": "[:]//", "](": "] (", ".": "[.]", "&": "＆"}


class Cut(NamedTuple):
    whole: int  # items told in full
    listed: int  # further ones, in a line each
    evidence: int  # characters
    line: int


# From the fullest to the barest. Evidence gives way first, since the advice is what gets acted on.
CUTS = (
    Cut(3, 20, 2000, 1000),
    Cut(3, 10, 500, 500),
    Cut(2, 10, 300, 500),
    Cut(1, 10, 500, 500),
    Cut(1, 5, 200, 300),
    Cut(1, 1, 100, 150),
    Cut(1, 0, 40, 40),
)


def inert(text: str, most: int) -> str:
    # Masked before it is clipped, or half a secret would no longer look like one.
    text = mask(text[: most + 1000]).strip()
    text = text if len(text) <= most else text[: most - 1] + "…"
    text = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    return _ACTIVE.sub(lambda found: _INERT[found[0]], text).replace("\n", "\n  ")


def title(message: Message) -> str:
    """It starts with our name, which a bot that filters by keyword can be given."""
    return "[trainmon] " + " ".join(inert(message.title, 100).split())


def body(message: Message, most_bytes: int) -> str:
    for cut in CUTS:
        text = "\n\n".join(_paragraphs(message, cut))
        if len(text.encode()) <= most_bytes:
            return text
    return text.encode()[: max(0, most_bytes - 3)].decode(errors="ignore") + "…"


def link_line(message: Message) -> str:
    return f"\n\n{getattr(DASHBOARD, message.language)}: {message.link}" if message.link else ""


def whole_text(message: Message, most_bytes: int) -> str:
    head, foot = title(message) + "\n\n", link_line(message)
    return head + body(message, most_bytes - len((head + foot).encode())) + foot


def _paragraphs(message: Message, cut: Cut) -> Iterator[str]:
    items, language = message.items, message.language
    # Many alerts with the same advice are one story and a list.
    whole = 1 if len({item.advice for item in items}) == 1 and not items[-1].evidence else cut.whole
    for item in items[:whole]:
        yield "\n".join(_lines(item, language, cut))
    listed = [_brief(item) for item in items[whole : whole + cut.listed]]
    if (left := len(items) - whole - cut.listed) > 0:
        listed.append(getattr(MORE, language).format(left))
    if listed:
        yield "\n".join(listed)


def _lines(item: Item, language: str, cut: Cut) -> Iterator[str]:
    def labelled(fields: Sequence[tuple[Localized, str]], most: int) -> Iterator[str]:
        return (getattr(label, language) + inert(text, most) for label, text in fields if text)

    time = datetime.fromtimestamp(item.time).astimezone().strftime("%Y-%m-%d %H:%M:%S %z")
    yield from labelled([(RUN, item.run), (HOST, item.host), (RANK, item.rank), (TIME, time)], cut.line)
    yield inert(item.problem, cut.line)
    yield from labelled([(EVIDENCE, item.evidence)], cut.evidence)
    yield from labelled([(ACTION, item.action)], cut.line)
    if item.advice:
        yield getattr(ADVICE, language)
        yield from (f"{number}. {inert(each, cut.line)}" for number, each in enumerate(item.advice, 1))


def _brief(item: Item) -> str:
    where = " · ".join(inert(part, 60) for part in (item.run, item.host) if part)
    return " ".join(
        f"- {where}{': ' * bool(where)}{inert(item.problem, 120)} {inert(item.evidence, 80)}".split()
    )
