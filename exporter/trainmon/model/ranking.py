"""Runs side by side: which is best, and which settings set them apart."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from trainmon.model.run import Setting
from trainmon.model.run_status import RunRow
from trainmon.model.score import Score

MAX_SETTINGS = 2000
# These say only where a run writes or what it is called, which its name already tells.
LABELS = re.compile(
    r"(?:.*[._])?(?:(?:out(?:put)?|log(?:ging)?|save|work)_?dir|(?:run|exp(?:eriment)?)_name)|trial"
)

Scored = tuple[Score | None, float | None]  # This is a run's score, and its best value.


def places(runs: Mapping[str, Scored]) -> dict[str, tuple[int, float]]:
    """Return keys that sort the runs with a score, the best first. The most common score comes first."""
    order = [score for score, _ in Counter(score for score, _ in runs.values()).most_common()]
    return {
        name: (order.index(score), value if score.mode == "min" else -value)
        for name, (score, value) in runs.items()
        if score and value is not None and math.isfinite(value)
    }


def winners(found: Mapping[str, tuple[int, float]]) -> set[str]:
    """A run is compared only with those that have the same score, and one alone is not the best."""
    by_score: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for name, (score, badness) in found.items():
        by_score[score][name] = badness
    bounds = ((each, min(each.values()), max(each.values())) for each in by_score.values())
    return {name for each, low, high in bounds for name, badness in each.items() if badness == low < high}


def places_of(rows: Sequence[RunRow]) -> dict[str, tuple[int, float]]:
    return places({row.name: (row.score, row.best_score) for row in rows})


def differing(rows: Sequence[RunRow]) -> list[str]:
    """Those that best explain the score come first, and last those that some of the runs merely lack."""
    known, found = [row for row in rows if row.settings], places_of(rows)
    ranks = {place: rank for rank, place in enumerate(sorted({*found.values()}))}
    holders: defaultdict[str, defaultdict[Setting, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in known:
        for name, value in row.settings.items():
            holders[name][value].append(row.name)

    def order(name: str) -> tuple[object, ...]:
        by_value = holders[name]
        values = sorted(by_value, key=lambda each: in_order(each) or ())
        groups = [[ranks[found[run]] for run in by_value[value] if run in found] for value in values]
        is_label = len(values) == len(known) > 2 and all((in_order(each) or (1,))[0] for each in values)
        return len(values) == 1, is_label, _roughness([*filter(None, groups)]), name

    names = (name for name, each in holders.items() if len(next(iter(each.values()))) < len(known))
    return sorted(names, key=order)[:MAX_SETTINGS]


def _roughness(groups: list[list[int]]) -> float:
    """Return the mean squared step in rank between neighbours in a setting, as a share of the ranks' variance.

    Unlike a correlation, this also finds a learning rate whose best value lies in the middle.
    """
    if len(groups) < 2 or not (variance := _variance(ranks := [each for group in groups for each in group])):
        return math.inf
    within = sum(2 * len(group) * _variance(group) for group in groups)
    between = sum((fmean(a) - fmean(b)) ** 2 + _variance(a) + _variance(b) for a, b in pairwise(groups))
    return round((within + between) / (len(ranks) - 1) / variance, 6)


def _variance(ranks: list[int]) -> float:
    mean = fmean(ranks)
    return fmean([(each - mean) ** 2 for each in ranks])


def in_order(value: Setting) -> tuple[object, ...] | None:
    """Numbers come before text, also when a command line gave them as text. `trial2` comes before `trial10`."""
    if value is None:
        return None
    try:
        return None if math.isnan(number := float(value)) else (0, number)
    except ValueError:
        parts = re.split(r"(\d+(?:\.\d+)?)", str(value).lower())
        return 1, [float(part) if index % 2 else part for index, part in enumerate(parts)]
