"""One message for one fault of a card, however many alerts and runs tell of it."""

from collections import defaultdict, deque
from collections.abc import Sequence

from trainmon.detect.amounts import duration, size
from trainmon.detect.console.causes import DECLARATIONS
from trainmon.detect.console.out_of_memory import holder_list
from trainmon.detect.gpu_faults import NOT_THE_CODE, remedy, what_failed
from trainmon.model.finding import Localized, join
from trainmon.model.gpu import CardFault, xid_kind
from trainmon.model.run_status import CardStatus, HitRun
from trainmon.notify.alert import Alert
from trainmon.notify.details import RunDetails
from trainmon.notify.message import Item, Links, Message

News = tuple[Alert, RunDetails | None]

MAX_RUNS = 12
LEVEL_BYTES = 2**25  # The driver's own memory moves by less.
STATES = {"failed": Localized("failed", "已失败"), "stalled": Localized("hung", "已卡住")}


def merge_faults(
    news: Sequence[News], told: deque[tuple[str, str, float]], language: str, links: Links
) -> tuple[list[Message], list[News]]:
    """Return the messages about faults that are new, and the news that no such message has covered.

    `told` gains the faults and their runs. A job that comes to a failed card later gets a message of its own.
    """
    new: dict[tuple[str, str, float], tuple[CardFault, list[HitRun], str]] = {}
    alerts = defaultdict(list)
    rest = []
    for alert, details in news:
        card = details.failed_card(alert) if details else None
        if not (details and card and card.fault and card.fault.needs != "nothing"):
            rest.append((alert, details))
        elif (key := ("card", f"{details.host} {card.index}", card.fault.since)) not in told:
            new[key] = card.fault, card.hit, details.host
            alerts[key].append(alert)
        elif details.run and not any(
            key in told for key in _keys_of(details.run.launch, details.run.step, card.fault)
        ):
            rest.append((alert, details))
    for key, (fault, runs, _) in new.items():
        told.extend([key, *(own for each in runs for own in _keys_of(each.launch, each.step, fault))])
    return [_message(*each, alerts[key], language, links) for key, each in new.items()], rest


def _keys_of(launch: str, step: int | None, fault: CardFault) -> list[tuple[str, str, float]]:
    """If a run trains on after a message about a card that still answers, its end is news."""
    return [("card", each, fault.since) for each in (f"{launch} {step}", *[launch] * (fault.state == "down"))]


def _message(
    fault: CardFault, runs: Sequence[HitRun], host: str, alerts: list[Alert], language: str, links: Links
) -> Message:
    title = DECLARATIONS["gpu_hardware"].summary.in_language(language)
    lines = (_run_list(runs), NOT_THE_CODE) if runs else ()
    meanings = dict.fromkeys(xid_kind(code).meaning for code in fault.xids)
    item = Item(
        fault.since,
        join(what_failed(fault), *lines).in_language(language),
        host=host,
        # The meanings are NVIDIA's terms, and have no translation.
        evidence="; ".join(meanings) if language == "en" else "",
        advice=(remedy(fault).in_language(language),),
    )
    title += f" · {runs[0].name}" if len(runs) == 1 else ""
    return Message(title, "bad", language, [item], links.to(alerts, (fault.since, fault.last)), alerts)


def _run_list(runs: Sequence[HitRun]) -> Localized:
    en, zh = [], []
    for run in sorted(runs, key=lambda each: each.name)[:MAX_RUNS]:
        step = None if run.step is None else Localized(f"step {run.step:,}", f"第 {run.step:,} 步")
        notes = [each for each in (STATES.get(run.state), step) if each]
        en.append(run.name + (f" ({', '.join(each.en for each in notes)})" if notes else ""))
        zh.append(run.name + (f"（{'，'.join(each.zh for each in notes)}）" if notes else ""))
    if more := len(runs) - len(en):
        en, zh = [*en, f"{more} more"], [*zh, f"另外 {more} 个任务"]
    return Localized(f"It has hit {', '.join(en)}.", f"受影响的任务：{'、'.join(zh)}。")


def memory_facts(card: CardStatus) -> list[Localized]:
    """Say who holds a full card, and whether it still fills."""
    facts = []
    if card.holders:
        en, zh = holder_list(card.holders)
        facts.append(Localized(f"It is held by {en}.", f"占用者：{zh}。"))
    if card.trend and card.trend[0] >= 1:
        time, growth = duration(card.trend[0]), card.trend[1]
        grown = Localized(
            f"It has grown by {size(growth)} in the last {time.en}.",
            f"最近 {time.zh}内增长了 {size(growth)}。",
        )
        level = Localized(f"It has not grown in the last {time.en}.", f"最近 {time.zh}内没有增长。")
        facts.append(grown if growth > LEVEL_BYTES else level)
    return facts
