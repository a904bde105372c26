"""Runs side by side: one row a run, with its score, chosen metrics, and the settings that differ."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from trainmon.model.point import json_number
from trainmon.model.ranking import LABELS, differing, in_order, places_of, winners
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
    settings = [SETTING + name for name in differing(rows)]
    shown = [
        key for key in settings if key not in query.hidden and not LABELS.fullmatch(key.removeprefix(SETTING))
    ]
    columns = [*dict.fromkeys([*query.columns, *shown[: query.settings]])]
    metrics = sorted({tag for row in rows for tag in row.scalars})[:MAX_CHOICES]
    best = winners(places_of(rows))
    return {
        "count": len(rows),
        "columns": columns,
        "ranged": sorted({tag for row in rows for tag in row.ranges})[:MAX_CHOICES],
        "descending": _best_is_highest(query.sort, _scores(rows)) != query.reverse,
        "without_settings": sum(not row.settings for row in rows),
        "more_settings": len(shown[query.settings :]),
        "choices": [key for key in (*(METRIC + tag for tag in metrics), *settings) if key not in columns],
        "scores": [each._asdict() for each in _scores(rows)],
        "rows": [
            list_item_json(row, notes.get(row.id, NO_NOTES))
            | {"score": _json(row.best_score), "score_tag": row.score and row.score.tag}
            | {"best": row.name in best, "cells": [_json(_cell(row, key)) for key in columns]}
            for row in _sorted(rows, notes, query)[: query.limit]
        ],
    }


def _scores(rows: Sequence[RunRow]) -> list[Score]:
    return [score for score, _ in Counter(row.score for row in rows if row.score).most_common()]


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


def _sorted(rows: Sequence[RunRow], notes: Mapping[str, Notes], query: TableQuery) -> list[RunRow]:
    """A run with no value, or with NaN, comes last in either direction."""
    places = places_of(rows)

    def order(row: RunRow) -> tuple[object, ...] | None:
        if query.sort == "name":
            return in_order(notes.get(row.id, NO_NOTES).title or row.name)
        if query.sort == "state":
            return row.health != "critical", row.health != "warning", STATES.index(row.state)
        if query.sort == "score":
            return places.get(row.name)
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
