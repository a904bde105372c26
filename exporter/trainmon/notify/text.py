"""A message as plain text that fits a chat, and in which nothing that a job wrote can mention or link."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from trainmon.model.finding import Localized
from trainmon.model.secrets import mask, mask_known_shapes
from trainmon.notify.message import DIGEST, Item, Message

RUN, HOST, RANK = Localized("Run: ", "任务："), Localized("Host: ", "主机："), Localized("Rank: ", "Rank：")
TIME, EVIDENCE = Localized("Time: ", "时间："), Localized("Evidence: ", "依据：")
ADVICE, ACTION = Localized("What to try:", "建议："), Localized("Done automatically: ", "已自动处理：")
DASHBOARD = Localized("Dashboard", "查看面板")
MORE = Localized("… and {} more", "……另有 {} 个")
SAME_CAUSE = Localized("{} runs, for the same cause: ", "{} 个任务，原因相同：")
FOR_EXAMPLE = Localized("For example: ", "例如：")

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


def sanitize(text: str, length: int, *, own_words: bool = False) -> str:
    # Mask before truncating, since half a secret is not recognised.
    text = (
        (mask_known_shapes if own_words else mask)(text[: length + 1000]).replace(" in <module>", "").strip()
    )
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
    return f"\n\n{DASHBOARD.in_language(message.language)}: {message.link}" if message.link else ""


def whole_text(message: Message, max_bytes: int) -> str:
    head, foot = title(message) + "\n\n", link_line(message)
    return head + body(message, max_bytes - len((head + foot).encode())) + foot


def _paragraphs(message: Message, limits: Limits) -> Iterator[str]:
    items, language = message.items, message.language
    is_list = len({item.advice for item in items}) == 1 and not any(
        item.evidence or item.report for item in items
    )
    if is_list and (len(items) > 1 or message.alerts[0].name == DIGEST) and not items[0].cause:
        yield _listed([[item] for item in items], language, limits.whole + limits.listed)
        yield "\n".join([_time_line(items[0], language), *_advice(items[0], language, limits)])
        return
    groups = _by_cause(items)
    for group in groups[: limits.whole]:
        yield "\n".join(_lines(group, language, limits))
    if others := groups[limits.whole :]:
        yield _listed(others, language, limits.listed)


def _by_cause(items: Sequence[Item]) -> list[list[Item]]:
    """The rarest cause comes first, so that it is not cut off behind a crowd."""
    groups: dict[str | int, list[Item]] = {}
    for index, item in enumerate(items):
        groups.setdefault(item.cause or index, []).append(item)
    return sorted(groups.values(), key=len)


def _listed(groups: Sequence[Sequence[Item]], language: str, most: int) -> str:
    lines = [_summary_line(group, language) for group in groups[:most]]
    if left := sum(map(len, groups[most:])):
        lines.append(MORE.in_language(language).format(left))
    return "\n".join(lines)


def _names(group: Sequence[Item], language: str, most: int) -> str:
    names = ", ".join(sanitize(item.run, 60) for item in group[:most])
    return names + (f" {MORE.in_language(language).format(len(group) - most)}" if len(group) > most else "")


def _time_line(item: Item, language: str) -> str:
    return TIME.in_language(language) + datetime.fromtimestamp(item.time).astimezone().strftime(
        "%Y-%m-%d %H:%M:%S %z"
    )


def _advice(item: Item, language: str, limits: Limits) -> Iterator[str]:
    if item.advice:
        yield ADVICE.in_language(language)
        yield from (f"{number}. {sanitize(each, limits.line)}" for number, each in enumerate(item.advice, 1))


def _lines(group: Sequence[Item], language: str, limits: Limits) -> Iterator[str]:
    def labelled(fields: Sequence[tuple[Localized, str]], length: int) -> Iterator[str]:
        return (label.in_language(language) + sanitize(text, length) for label, text in fields if text)

    item = group[0]
    if len(group) > 1:
        yield SAME_CAUSE.in_language(language).format(len(group)) + _names(group, language, limits.listed + 1)
    run = FOR_EXAMPLE if len(group) > 1 else RUN
    yield from labelled([(run, item.run), (HOST, item.host), (RANK, item.rank)], limits.line)
    yield _time_line(item, language)
    yield sanitize(item.problem, limits.line, own_words=item.own_words)
    yield from labelled([(EVIDENCE, item.evidence)], limits.evidence)
    yield from (sanitize(line, limits.line) for line in item.report if len(group) == 1)
    yield from labelled([(ACTION, item.action)], limits.line)
    yield from _advice(item, language, limits)


def _summary_line(group: Sequence[Item], language: str) -> str:
    item = group[0]
    where = " · ".join(filter(None, (_names(group, language, 2), sanitize(item.host, 60))))
    prefix = f"{where}: " if where else ""
    return " ".join(
        f"- {prefix}{sanitize(item.problem, 140, own_words=item.own_words)} {sanitize(item.evidence, 80)}".split()
    )
