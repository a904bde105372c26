"""Runs side by side: which is best, and which settings set them apart."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from trainmon.model.run import OUTCOMES, TRIAL_BEST, TRIAL_VALUE, Setting
from trainmon.model.run_status import RECENT_RUNS, RunRow, Standing
from trainmon.model.score import Score

MAX_SETTINGS, MAX_NAMING = 2000, 3
# These say only where a run writes, what it is called or how it ended, which is shown anyway.
LABELS = re.compile(
    r"(?:.*[._])?(?:(?:out(?:put)?|log(?:ging)?|save|work)_?dir|(?:run|exp(?:eriment)?)_name)"
    r"|trial|command|pruned"
)
# Runs that differ only in these repeat one experiment, so none wins.
REPEATS = re.compile(r"(?i)(?:.*[._])?(?:k?fold|seed)(?:_?(?:id|idx|index))?")
OBJECTIVE, LAST_LOSS = "objective", Score("last loss", "min")


class Place(NamedTuple):
    """Places sort with the best first."""

    is_out: bool  # It has failed or was pruned, and cannot win.
    rarity: int  # The most common score comes first.
    badness: float
    score: Score
    value: float
    is_best: bool = False


def standing_of(row: RunRow) -> Standing:
    result: str = row.state
    if row.state not in OUTCOMES:
        result = "running"
    elif row.health == "critical":  # To reach its end with a NaN loss is no success.
        result = "failed"
    elif row.stopped_by:
        result = "stopped"
    elif row.settings.get("pruned") is True:
        result = "pruned"
    values = {
        OBJECTIVE: row.scalars.get(TRIAL_VALUE),
        TRIAL_BEST: row.scalars.get(TRIAL_BEST),
        LAST_LOSS.tag: row.loss,
        row.score.tag if row.score else "": row.best_score,
    }
    finite = {tag: value for tag, value in values.items() if value is not None and math.isfinite(value)}
    return Standing(row.id, result, row.score, finite, row.settings, row.sweeps)


def by_sweep(runs: Sequence[Standing]) -> dict[str, list[Standing]]:
    """Each run is a trial of the largest sweep that it shares. The runs that share none are under ""."""
    sizes = Counter(key for run in runs for key in run.sweeps)
    found = defaultdict(list)
    for run in runs:
        shared = (key for key in run.sweeps if sizes[key] > 1 or OBJECTIVE in run.values)
        found[max(shared, key=lambda key: (sizes[key], key), default="")].append(run)
    return found


def rank(runs: Sequence[Standing]) -> dict[str, Place]:
    """Return the places by id, the best first. Messages, the page and the terminal all take their winners from it.

    Each sweep has its own winner, and the other runs are rivals of each other.
    """
    found = {
        key: place
        for sweep, rivals in by_sweep(runs).items()
        for key, place in _places(rivals, is_sweep=bool(sweep))
    }
    order = [score for score, _ in Counter(each.score for each in found.values()).most_common()]
    found = {key: each._replace(rarity=order.index(each.score)) for key, each in found.items()}
    return dict(sorted(found.items(), key=lambda each: each[1]))


def _places(runs: list[Standing], *, is_sweep: bool) -> Iterator[tuple[str, Place]]:
    """A run is compared only with those that have the same score. If they all tie, none is the best."""
    shared = _shared_score(runs) if is_sweep else None
    by_score = defaultdict(list)
    for run in runs:
        if (score := shared or run.score) and score.tag in run.values:
            by_score[score].append(run)
    sound = {run.id for run in runs if run.result not in ("failed", "pruned")}
    is_survivor = is_sweep and len(sound) == 1 < len(runs)
    for score, rivals in by_score.items():
        sign, names = 1 if score.mode == "min" else -1, _varied(rivals)
        able = {sign * run.values[score.tag] for run in rivals if run.id in sound}
        has_winner = (len(able) > 1 or is_survivor) and not (names and all(map(REPEATS.fullmatch, names)))
        best = min(able, default=None) if has_winner else None
        for run in rivals:
            value, is_sound = run.values[score.tag], run.id in sound
            yield (
                run.id,
                Place(not is_sound, 0, sign * value, score, value, is_sound and sign * value == best),
            )


def _shared_score(trials: list[Standing]) -> Score | None:
    """Optuna's objective beats a trial's own score, and trials that have neither go by their last loss."""
    told = [each for each in trials if {OBJECTIVE, TRIAL_BEST} <= each.values.keys()]
    if not told:
        return None if any(each.score for each in trials) else LAST_LOSS
    # Optuna does not print its direction. A trial that fell short shows it, or else each has beaten the one before.
    told.sort(key=lambda each: in_order(each.settings.get("trial")) or ())
    shortfall = sum(each.values[TRIAL_BEST] - each.values[OBJECTIVE] for each in told)
    gain = shortfall or told[-1].values[OBJECTIVE] - told[0].values[OBJECTIVE]
    return Score(OBJECTIVE, "max" if gain > 0 else "min")


def recent(runs: Sequence[Standing]) -> list[str]:
    """Return the ids of the first runs and of their sweeps' winners, so that no lesser trial looks like the best."""
    first, places = {run.id for run in runs[:RECENT_RUNS]}, rank(runs)
    sweeps = (each for key, each in by_sweep(runs).items() if key and any(run.id in first for run in each))
    best = {run.id for each in sweeps for run in each if run.id in places and places[run.id].is_best}
    return [run.id for run in runs if run.id in first or run.id in best]


def _varied(runs: Sequence[Standing]) -> set[str]:
    """Return the settings that have different values. To be missing from a run is no difference."""
    pairs = {pair for run in runs for pair in run.settings.items() if pair[1] is not None}
    counts = Counter(name for name, _ in pairs)
    return {name for name, count in counts.items() if count > 1 and not LABELS.fullmatch(name)}


def naming_settings(trials: Sequence[Standing]) -> dict[str, list[str]]:
    """Return, by id, the few settings that set each trial apart, as `lr=0.01`."""
    names = [*filter(_varied(trials).__contains__, differing(trials))][:MAX_NAMING]
    return {
        each.id: [f"{name}={_short(each.settings[name])}" for name in names if name in each.settings]
        for each in trials
    }


def _short(value: Setting) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)[-30:]


def differing(runs: Sequence[Standing]) -> list[str]:
    """Return the settings that differ: first those that best explain the score, last those that some runs lack."""
    known, found = [run for run in runs if run.settings], rank(runs)
    ranks = {place: number for number, place in enumerate(dict.fromkeys(found.values()))}
    holders: defaultdict[str, defaultdict[Setting, list[str]]] = defaultdict(lambda: defaultdict(list))
    for run in known:
        for name, value in run.settings.items():
            holders[name][value].append(run.id)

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
