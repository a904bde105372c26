"""The page's cards: each trouble that nobody has dismissed, with those of one cause on one card."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import NO_NOTES, Notes, RunListItem, Trouble

MAX_APART = 3  # So many runs with one cause still have a card each, on which each can be silenced.


class Member(NamedTuple):
    run: str
    id: str
    trouble: Trouble
    live: bool  # It goes on in a run that is not over, so it cannot be dismissed.
    labels: object
    silence: Any


def troubles_json(
    items: Iterable[RunListItem], notes: Mapping[str, Notes], active: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """What can still be saved comes first. `active` are the findings that may have a silence."""
    groups: defaultdict[tuple[object, ...], list[Member]] = defaultdict(list)
    alerts = {(each["run"], each["kind"]): each for each in active}
    for item in items:
        dismissed = notes.get(item.id, NO_NOTES).dismissed
        for trouble in item.troubles:
            finding = trouble.finding
            live = finding.active and item.state not in OUTCOMES
            if live or trouble.raised > dismissed.get(finding.kind, 0):
                alert = alerts.get((item.name, finding.kind), {}) if finding.active else {}
                member = Member(item.name, item.id, trouble, live, alert.get("labels"), alert.get("silence"))
                groups[_likeness(member)].append(member)
    cards = [
        _card(members)
        for group in groups.values()
        for members in ([group] if len(group) > MAX_APART else [[each] for each in group])
    ]
    return sorted(
        cards,
        key=lambda card: (
            card["severity"],
            not card["live"],
            not card["unresolved"],
            -card["runs"][0]["raised"],
        ),
    )


def _likeness(member: Member) -> tuple[object, ...]:
    finding = member.trouble.finding
    alone = member.run if member.live and finding.severity == "critical" else ""
    silence = member.silence and member.silence["id"]
    return member.live, finding.severity, finding.unresolved, member.trouble.likeness, silence, alone


def _card(members: list[Member]) -> dict[str, Any]:
    """The latest of the runs speaks for them all."""
    members.sort(key=lambda each: -each.trouble.raised)
    latest, alone = members[0], len(members) == 1
    card: dict[str, Any] = msgspec.to_builtins(latest.trouble.finding)
    card["title"], card["zh"]["title"] = latest.trouble.headline
    return card | {
        "id": repr((*_likeness(latest), latest.run if alone else "")),
        "run": latest.run,
        "live": latest.live,
        "labels": latest.labels if alone else None,
        "silence": latest.silence,
        "runs": [
            {"run": each.run, "id": each.id, "kind": card["kind"], "raised": each.trouble.raised}
            for each in members
        ],
    }
