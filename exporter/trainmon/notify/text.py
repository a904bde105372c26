"""A message as plain text that fits a chat, and in which nothing that a job wrote can mention or link."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from trainmon.model.finding import Localized
from trainmon.model.secrets import mask, mask_known_shapes
from trainmon.notify.message import DIGEST, Item, Message

RUN, HOST, RANK = Localized("Run: ", "任务："), Localized("Host: ", "主机："), Localized("Rank: ", "Rank：")
EVIDENCE, ALSO = Localized("Evidence: ", "依据："), Localized("Also: ", "另外：")
ADVICE, ACTION = Localized(" Next: ", "建议："), Localized("Done automatically: ", "已自动处理：")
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
    advice: int  # So many pieces of it are given.


PHONE_LENGTH = 600  # A phone shows so many characters at once.
# These go from longest to shortest. Further advice and the evidence are cut first.
LIMITS = (
    Limits(3, 20, 2000, 1000, 2),
    Limits(3, 10, 300, 1000, 2),
    Limits(3, 10, 240, 1000, 1),
    Limits(2, 10, 240, 500, 1),
    Limits(1, 10, 240, 500, 1),
    Limits(1, 5, 200, 300, 1),
    Limits(1, 1, 100, 150, 1),
    Limits(1, 0, 40, 40, 1),
)
_SENTENCE_END = re.compile(r"(?<=.{20}[.!?]) (?=[A-Z])|(?<=.{10}。)|\n")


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
    room = PHONE_LENGTH - len(title(message))
    for limits in LIMITS:
        text = "\n\n".join(_paragraphs(message, limits))
        fits_a_phone = len(text) < room or len(message.items) > 1 or limits.advice == 1
        if len(text.encode()) <= max_bytes and fits_a_phone:
            return text
    return text.encode()[: max(0, max_bytes - 3)].decode(errors="ignore") + "…"


def link_line(message: Message) -> str:
    return f"\n{DASHBOARD.in_language(message.language)}: {message.link}" if message.link else ""


def whole_text(message: Message, max_bytes: int) -> str:
    head, foot = title(message) + "\n", link_line(message)
    return head + body(message, max_bytes - len((head + foot).encode())) + foot


def _paragraphs(message: Message, limits: Limits) -> Iterator[str]:
    items, language = message.items, message.language
    is_list = len({item.advice for item in items}) == 1 and not any(
        item.evidence or item.report for item in items
    )
    if is_list and (len(items) > 1 or message.alerts[0].name == DIGEST) and not items[0].cause:
        yield _listed([[item] for item in items], language, limits.whole + limits.listed)
        yield "".join(
            [*(sanitize(each, limits.line) + "\n" for each in items[0].advice[:1]), _time(items[0])]
        )
        return
    groups = _by_cause(items)
    for group in groups[: limits.whole]:
        yield "\n".join(_lines(group, language, limits, message.title))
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


def _time(item: Item) -> str:
    return datetime.fromtimestamp(item.time).astimezone().strftime("%Y-%m-%d %H:%M %z")


def _lines(group: Sequence[Item], language: str, limits: Limits, title: str) -> Iterator[str]:
    """A lock screen shows only the first, so that has what happened and the most useful thing to do."""

    def labelled(label: Localized, text: str, length: int = limits.line) -> list[str]:
        return [label.in_language(language) + sanitize(text, length)] if text else []

    item = group[0]
    problem = sanitize(item.problem, limits.line, own_words=item.own_words)
    advice = item.advice[: limits.advice]
    lead, *rest = _SENTENCE_END.split(problem, maxsplit=1) if advice else [problem]
    is_named = len(group) == 1 and title.endswith(f" · {item.run}")
    yield "".join([lead, *labelled(ADVICE, advice[0] if advice else "")])
    if len(group) > 1:
        yield SAME_CAUSE.in_language(language).format(len(group)) + _names(group, language, limits.listed + 1)
    yield from labelled(FOR_EXAMPLE if len(group) > 1 else RUN, "" if is_named else item.run)
    yield from filter(None, map(str.strip, rest))
    yield from labelled(EVIDENCE, item.evidence, limits.evidence)
    yield from (sanitize(line, limits.line) for line in item.report if len(group) == 1)
    yield from labelled(ACTION, item.action)
    yield from labelled(ALSO, advice[1] if advice[1:] else "")
    yield " · ".join([*labelled(HOST, item.host), *labelled(RANK, item.rank), _time(item)])


def _summary_line(group: Sequence[Item], language: str) -> str:
    item = group[0]
    where = " · ".join(filter(None, (_names(group, language, 2), sanitize(item.host, 60))))
    prefix = f"{where}: " if where else ""
    return " ".join(
        f"- {prefix}{sanitize(item.problem, 140, own_words=item.own_words)} {sanitize(item.evidence, 80)}".split()
    )
