"""A long log read in stretches gives the findings that one point at a time gives."""

import numpy
import pytest

from trainmon.detect.curves import stretches
from trainmon.detect.curves.curves import Curves
from trainmon.model.point import Series
from trainmon.model.score import Score
from trainmon.monitor.run import curve_stats

POINTS = 14_000
FAULTS = {
    "spike": lambda part, rng: part * rng.uniform(1.2, 30),
    "creep": lambda part, rng: part * numpy.linspace(1, rng.uniform(1.1, 20), len(part)),
    "fall": lambda part, rng: part * rng.choice([0.6, 0.1, 1e-9]),
    "swing": lambda part, rng: part * (1 + 0.4 * (-1) ** numpy.arange(len(part))),
    "fixed": lambda part, rng: rng.choice([0, numpy.nan, numpy.inf, -1]),
}


def random_run(rng):
    count = numpy.arange(POINTS)
    steps = count - 300 * (count > rng.integers(3 * POINTS))
    times = count * rng.choice([0.0, 0.5, 0.5])
    level = 1 + 3 / (1 + count / rng.choice([20, 3000]))
    levels = {"loss": level, "grad_norm": level, "learning_rate": 1e-3 * numpy.minimum(count / 9000, 1)}
    if rng.random() < 0.35:
        levels |= {"reward": 5 - level, "kl": level * rng.choice([0.01, 1])}
    columns = {}
    for role, values in levels.items():
        values = values * rng.lognormal(
            0, 0 if role == "learning_rate" else rng.choice([0.01, 0.1, 0.4]), POINTS
        )
        for _ in range(rng.integers(4)):
            start = rng.integers(POINTS // 2, POINTS)
            part = slice(start, start + rng.choice([1, 8, 150, 3000]))
            values[part] = FAULTS[rng.choice([*FAULTS])](values[part], rng)
        columns[role] = Series(role, steps.tolist(), times.tolist(), values.tolist())
    evaluations = 2 + abs(count[::500] - rng.integers(2 * POINTS)) / 5000
    columns["eval_loss"] = Series(
        "eval_loss", steps[::500].tolist(), times[::500].tolist(), evaluations.tolist()
    )
    return columns


def changes(columns):
    curves, found = Curves(), []
    for time in curves.add(columns, {Score("eval_loss", "min"): columns["eval_loss"]}):
        found.append((time, [each.finding for detectors in curves.by_kind for each in detectors]))
    return found


@pytest.mark.parametrize("seed", range(8))
def test_the_findings_and_their_times_are_the_same(seed, monkeypatch):
    columns, singles = random_run(numpy.random.default_rng(seed)), []
    add = Curves._add
    monkeypatch.setattr(Curves, "_add", lambda *arguments: (singles.append(1), add(*arguments)))
    monkeypatch.setattr(stretches, "MIN_STRETCH", 8)
    skimmed = changes(columns)
    assert len(singles) < sum(map(len, columns.values()))
    monkeypatch.setattr(stretches, "MIN_STRETCH", 10**9)
    assert skimmed == changes(columns)


def test_a_step_that_goes_back_from_zero_is_a_resume():
    curves = Curves()
    for steps, loss in ((range(-20_000, 1), 1.0), (range(-100, 0), 1.1)):
        before = curves.by_kind
        list(curves.add({"loss": Series("loss", steps, [0.0] * len(steps), [loss] * len(steps))}, {}))
    assert curves.by_kind is not before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("role", ["learning_rate", "grad_norm", "kl"])
def test_the_largest_numbers_overflow_nothing(role, monkeypatch):
    values = [0.5] * 300 + [1e308, -1e308] + [0.5] * 298
    columns = {role: Series(role, range(600), range(600), values), "eval_loss": None}
    skimmed = changes(columns)
    monkeypatch.setattr(stretches, "MIN_STRETCH", 10**9)
    assert skimmed == changes(columns)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_reward_is_the_same(seed, monkeypatch):
    values = numpy.random.default_rng(seed).integers(50, size=500).astype(float).tolist()
    series, found = Series("reward", range(500), range(500), values), []
    for long in (100, 1000):
        monkeypatch.setattr(curve_stats, "LONG_SERIES", long)
        best = curve_stats.Best()
        best.add(series, series, numpy.inf)
        found.append((best.point("min"), best.point("max"), best.latest))
    assert found[0] == found[1]
