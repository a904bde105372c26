"""Runs side by side: one row a run, with its score, chosen metrics, and the settings that differ."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from trainmon.model.point import json_number
from trainmon.model.ranking import LABELS, LAST_LOSS, Place, differing, in_order, rank, standing_of
from trainmon.model.run import STATES, Setting
from trainmon.model.run_status import NO_NOTES, Notes, RunRow
from trainmon.model.score import Score
from trainmon.web.api.overview_json import list_item_json

METRIC, SETTING = "metric:", "setting:"
LOWEST, HIGHEST = "min:", "max:"  # A metric's column has its last value.
MAX_CHOICES = 2000


class TableQuery(msgspec.Struct, forbid_unknown_fields=True):
    runs: list[str] | None = None  # None means all.
    sort: str = "score"  # It is a column's key. Its best or lowest value comes first.
    reverse: bool = False
    columns: Annotated[list[str], msgspec.Meta(max_length=100)] = []  # These are shown as well.
    hidden: list[str] = []
    settings: Annotated[int, msgspec.Meta(ge=0)] = 8  # So many of those that differ are shown.
    by_folder: bool = False
    limit: Annotated[int, msgspec.Meta(ge=1)] = 100


def table_json(rows: Sequence[RunRow], notes: Mapping[str, Notes], query: TableQuery) -> dict[str, Any]:
    if query.runs is not None:
        wanted = set(query.runs)
        rows = [row for row in rows if row.name in wanted]
    standings = {row.id: standing_of(row) for row in rows}
    places, names = rank([*standings.values()]), differing([*standings.values()])
    settings = [SETTING + name for name in names]
    # The command is long, and repeats the settings. It is shown only if nothing else tells the runs apart.
    telling = [name for name in names if not LABELS.fullmatch(name)] or {"command"}.intersection(names)
    shown = [SETTING + name for name in telling if SETTING + name not in query.hidden]
    columns = [*dict.fromkeys([*query.columns, *shown[: query.settings]])]
    metrics = sorted({tag for row in rows for tag in row.scalars})[:MAX_CHOICES]
    scores = [*dict.fromkeys(each.score for each in places.values() if each.score != LAST_LOSS)]
    return {
        "count": len(rows),
        "columns": columns,
        "ranged": sorted({tag for row in rows for tag in row.ranges})[:MAX_CHOICES],
        "descending": _best_is_highest(query.sort, scores) != query.reverse,
        "without_settings": sum(not row.settings for row in rows),
        "more_settings": len(shown[query.settings :]),
        "choices": [key for key in (*(METRIC + tag for tag in metrics), *settings) if key not in columns],
        "scores": [each._asdict() for each in scores],
        "rows": [
            list_item_json(row, notes.get(row.id, NO_NOTES))
            | _place_json(places.get(row.id))
            | {"result": standings[row.id].result, "cells": [_json(_cell(row, key)) for key in columns]}
            for row in _sorted(rows, places, notes, query)[: query.limit]
        ],
    }


def _place_json(place: Place | None) -> dict[str, Any]:
    """The last loss has a column of its own."""
    tag, value = (place.score.tag, place.value) if place and place.score != LAST_LOSS else (None, None)
    return {"score": value, "score_tag": tag, "best": bool(place and place.is_best)}


def _best_is_highest(key: str, scores: Sequence[Score]) -> bool:
    return (
        key == "updated"
        or key.startswith(HIGHEST)
        or (key == "score" and bool(scores) and scores[0].mode == "max")
    )


def _cell(row: RunRow, key: str) -> Setting:
    if key.startswith(METRIC):
        return row.scalars.get(key.removeprefix(METRIC))
    if key.startswith((LOWEST, HIGHEST)):
        return row.ranges.get(key[len(LOWEST) :], (None, None))[key.startswith(HIGHEST)]
    if key.startswith(SETTING):
        return row.settings.get(key.removeprefix(SETTING))
    own = {"step": row.step, "loss": row.loss, "updated": row.updated and -row.updated}
    return own.get(key)


def _sorted(
    rows: Sequence[RunRow], places: Mapping[str, Place], notes: Mapping[str, Notes], query: TableQuery
) -> list[RunRow]:
    """A run with no value, or with NaN, comes last in either direction."""

    def order(row: RunRow) -> tuple[object, ...] | None:
        if query.sort == "name":
            return in_order(notes.get(row.id, NO_NOTES).title or row.name)
        if query.sort == "state":
            return row.health != "critical", row.health != "warning", STATES.index(row.state)
        if query.sort == "score":
            return places.get(row.id)
        value = _cell(row, query.sort)
        return in_order(-value if query.sort.startswith(HIGHEST) and isinstance(value, float) else value)

    keyed = [(order(row), row) for row in sorted(rows, key=lambda row: -(row.updated or 0))]
    known = sorted((each for each in keyed if each[0]), key=lambda each: each[0] or (), reverse=query.reverse)
    ordered = [row for _, row in known] + [row for key, row in keyed if not key]
    if query.by_folder:  # Each folder stands where its first run would.
        folders = {folder: place for place, folder in enumerate(dict.fromkeys(map(_folder, ordered)))}
        ordered.sort(key=lambda row: folders[_folder(row)])
    return ordered


def _folder(row: RunRow) -> str:
    return row.name.rpartition("/")[0]


def _json(value: Setting) -> Setting:
    return json_number(value) if isinstance(value, float) else value
