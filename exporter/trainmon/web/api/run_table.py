"""Runs side by side: one row a run, with its score, chosen metrics, and the settings that differ."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from trainmon.model.point import json_number
from trainmon.model.run import STATES, Setting
from trainmon.model.run_status import NO_NOTES, Notes, RunRow
from trainmon.model.score import Score
from trainmon.web.api.overview_json import list_item_json

METRIC, SETTING = "metric:", "setting:"
MAX_CHOICES = 2000
# These say only where a run writes or what it is called, which its name already tells.
LABELS = re.compile(
    r"(?:.*[._])?(?:(?:out(?:put)?|log(?:ging)?|save|work)_?dir|(?:run|exp(?:eriment)?)_name)"
)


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
    differing = [SETTING + name for name in _differing(rows)]
    shown = [
        key
        for key in differing
        if key not in query.hidden and not LABELS.fullmatch(key.removeprefix(SETTING))
    ]
    columns = [*dict.fromkeys([*query.columns, *shown[: query.settings]])]
    metrics = sorted({tag for row in rows for tag in row.scalars})[:MAX_CHOICES]
    best = _best(rows)
    return {
        "count": len(rows),
        "columns": columns,
        "choices": [key for key in (*(METRIC + tag for tag in metrics), *differing) if key not in columns],
        "scores": [each._asdict() for each in _scores(rows)],
        "rows": [
            list_item_json(row, notes.get(row.id, NO_NOTES))
            | {"score": _json(row.best_score), "score_tag": row.score and row.score.tag}
            | {"best": row.name in best, "cells": [_json(_cell(row, key)) for key in columns]}
            for row in _sorted(rows, notes, query)[: query.limit]
        ],
    }


def _differing(rows: Sequence[RunRow]) -> list[str]:
    """Settings with several values come first, and then those that only some of the runs have."""
    known = [row.settings for row in rows if row.settings]
    values: defaultdict[str, set[Setting]] = defaultdict(set)
    for name, value in set().union(*(each.items() for each in known)):
        values[name].add(value)
    holders = Counter(name for each in known for name in each)
    names = (name for name, found in values.items() if len(found) > 1 or holders[name] < len(known))
    return sorted(names, key=lambda name: (len(values[name]) == 1, -holders[name], name))[:MAX_CHOICES]


def _scores(rows: Sequence[RunRow]) -> list[Score]:
    return [score for score, _ in Counter(row.score for row in rows if row.score).most_common()]


def _badness(row: RunRow) -> float | None:
    if row.score is None or row.best_score is None or not math.isfinite(row.best_score):
        return None
    return row.best_score if row.score.mode == "min" else -row.best_score


def _best(rows: Sequence[RunRow]) -> set[str]:
    """A run is compared only with those that have the same score, and one alone is not the best."""
    by_score: defaultdict[Score | None, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if (badness := _badness(row)) is not None:
            by_score[row.score][row.name] = badness
    bounds = ((each, min(each.values()), max(each.values())) for each in by_score.values())
    return {name for each, low, high in bounds for name, badness in each.items() if badness == low < high}


def _cell(row: RunRow, key: str) -> Setting:
    if key.startswith(METRIC):
        return row.scalars.get(key.removeprefix(METRIC))
    if key.startswith(SETTING):
        return row.settings.get(key.removeprefix(SETTING))
    own = {"step": row.step, "loss": row.loss, "updated": row.updated and -row.updated}
    return own.get(key)


def _sorted(rows: Sequence[RunRow], notes: Mapping[str, Notes], query: TableQuery) -> list[RunRow]:
    """A run with no value, or with NaN, comes last in either direction."""
    scores = {score: place for place, score in enumerate(_scores(rows))}

    def order(row: RunRow) -> tuple[object, ...] | None:
        if query.sort == "name":
            return _in_order(notes.get(row.id, NO_NOTES).title or row.name)
        if query.sort == "state":
            return row.health != "critical", row.health != "warning", STATES.index(row.state)
        if query.sort == "score":
            badness = _badness(row)
            return None if badness is None or row.score is None else (scores[row.score], badness)
        return _in_order(_cell(row, query.sort))

    keyed = [(order(row), row) for row in sorted(rows, key=lambda row: -(row.updated or 0))]
    known = sorted((each for each in keyed if each[0]), key=lambda each: each[0] or (), reverse=query.reverse)
    ordered = [row for _, row in known] + [row for key, row in keyed if not key]
    if query.by_folder:  # Each folder stands where its first run would.
        folders = {folder: place for place, folder in enumerate(dict.fromkeys(map(_folder, ordered)))}
        ordered.sort(key=lambda row: folders[_folder(row)])
    return ordered


def _folder(row: RunRow) -> str:
    return row.name.rpartition("/")[0]


def _in_order(value: Setting) -> tuple[object, ...] | None:
    """Numbers come before text, also when a command line gave them as text. `trial2` comes before `trial10`."""
    if value is None:
        return None
    try:
        return None if math.isnan(number := float(value)) else (0, number)
    except ValueError:
        parts = re.split(r"(\d+(?:\.\d+)?)", str(value).lower())
        return 1, [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _json(value: Setting) -> Setting:
    return json_number(value) if isinstance(value, float) else value
