"""The page's cards: each trouble that nobody has dismissed, with those of one cause on one card."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from trainmon.model.notes import NO_NOTES, Notes
from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import RunListItem, Trouble


def troubles_json(
    items: Iterable[RunListItem], notes: Mapping[str, Notes], active: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """What can still be saved comes first. `active` are the findings that may have a silence."""
    groups: defaultdict[tuple[object, ...], list[tuple[str, Trouble]]] = defaultdict(list)
    for item in items:
        dismissed = notes.get(item.name, NO_NOTES).dismissed
        for trouble in item.troubles:
            finding = trouble.finding
            live = finding.active and item.state not in OUTCOMES
            if live or trouble.raised > dismissed.get(finding.kind, 0):
                alone = item.name if live and finding.severity == "critical" else ""
                key = live, finding.severity, finding.unresolved, trouble.likeness, alone
                groups[key].append((item.name, trouble))
    silences = {(each["run"], each["kind"]): each for each in active}
    cards = [_card(key, members, silences) for key, members in groups.items()]
    return sorted(
        cards,
        key=lambda card: (
            card["severity"],
            not card["live"],
            not card["unresolved"],
            -card["runs"][0]["raised"],
        ),
    )


def _card(
    key: tuple[object, ...],
    members: list[tuple[str, Trouble]],
    active: Mapping[tuple[str, str], Mapping[str, Any]],
) -> dict[str, Any]:
    """The latest of the runs speaks for them all."""
    members.sort(key=lambda member: -member[1].raised)
    name, latest = members[0]
    card: dict[str, Any] = msgspec.to_builtins(latest.finding)
    card["title"], card["zh"]["title"] = latest.headline
    if len(members) == 1 and latest.finding.active:
        known = active.get((name, latest.finding.kind), {})
        card |= {"labels": known.get("labels"), "silence": known.get("silence")}
    runs = [{"run": name, "kind": each.finding.kind, "raised": each.raised} for name, each in members]
    return card | {"id": repr(key), "run": name, "live": key[0], "runs": runs}
