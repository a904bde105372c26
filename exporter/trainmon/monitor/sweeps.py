"""The trainings of one command as a sweep: what each trial is called, and what they come to together."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev

from trainmon.model.finding import Localized
from trainmon.model.ranking import LABELS, differing, places_of
from trainmon.model.run import OUTCOMES, TRIAL_BEST, TRIAL_VALUE, Setting, base_name
from trainmon.model.run_status import RunRow, Trial
from trainmon.model.score import Score
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView

MAX_SETTINGS = MAX_CAUSES = MAX_NAMED = 3
REPEATS = re.compile(r"(?i)(?:.*[._])?(?:k?fold|seed)(?:_?(?:id|idx|index))?")  # Such trials have no winner.
STATES = {
    "finished": Localized("{} finished", "{} 个完成"),
    "failed": Localized("{} failed", "{} 个失败"),
    "ended": Localized("{} ended with no word of how", "{} 个结果未知"),
    "running": Localized("{} still running", "{} 个仍在运行"),
}
NUMBERED = Localized("trial {}", "试验 {}")
COUNTS = Localized("{} trials: ", "共 {} 次试验：")
BEST = Localized("Best: {0}, with {1} {2:.4g}.", "最佳：{0}，{1} 为 {2:.4g}。")
MEAN = Localized("Over {0} of them, {1} is {2:.4g} ± {3:.2g}.", "其中 {0} 次的 {1} 为 {2:.4g} ± {3:.2g}。")


class Sweeps:
    """It holds for one moment, and sums each sweep up once."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._members: defaultdict[str, list[Run]] = defaultdict(list)
        for run in runs:
            for key in run.sweeps:
                self._members[key].append(run)
        self._trials: dict[str, dict[str, Trial]] = {}

    def trial_of(self, view: RunView) -> Trial | None:
        key = max(view.sweeps, key=lambda each: len(self._members[each]), default="")
        if len(self._members[key]) < 2:
            return None
        if key not in self._trials:
            self._trials[key] = _trials(
                sorted(self._members[key], key=lambda run: run.lifecycle.began or run.since)
            )
        return self._trials[key].get(view.id)


def _trials(runs: list[Run]) -> dict[str, Trial]:
    rows = [RunView(run).row() for run in runs]
    # One that only some trials have, such as the first one's command, sets none apart.
    names = [
        name
        for name in differing(rows)
        if name != "command"
        and not LABELS.fullmatch(name)
        and len({row.settings.get(name) for row in rows} - {None}) > 1
    ]
    bearers = Counter(base_name(row.name) for row in rows)
    named = {row.name for row in rows if bearers[base_name(row.name)] == 1}
    labels = {
        row.name: _label(row, None if row.name in named else place, names[:MAX_SETTINGS])
        for place, row in enumerate(rows, 1)
    }
    summary = [_counts(rows), *_result(rows, labels, names), *_causes(rows, labels)]
    last = _last_to_end(runs)
    return {
        row.id: Trial(
            labels[row.name]
            if row.name in named
            else Localized(*(f"{base_name(row.name)}, {each}" for each in labels[row.name])),
            row.id == last and row.state in OUTCOMES,
            summary,
        )
        for row in rows
    }


def _last_to_end(runs: list[Run]) -> str | None:
    """Return its id. A trial that only its files tell of has ended before those that report."""
    reporting = [run for run in runs if run.pushers] or runs
    ends = {
        run.id: run.lifecycle.ended or math.inf
        for run in reversed(reporting)
        if not (run.launcher and run.launcher.end and run.launcher.end.is_followed)
    }
    return max(ends, key=ends.__getitem__, default=None)


def _label(row: RunRow, place: int | None, names: Sequence[str]) -> Localized:
    """A trial with no `place` has a name of its own. Optuna and Hydra count from 0, and their numbers are kept."""
    shown = ", ".join(f"{name}={_short(row.settings[name])}" for name in names if name in row.settings)
    en, zh = (row.name, row.name) if place is None else NUMBERED.format(row.settings.get("trial", place))
    return Localized(en + (shown and f" ({shown})"), zh + (shown and f"（{shown}）"))


def _short(value: Setting) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)[-30:]


def _outcome(row: RunRow) -> str:
    """A trial that has gone to its end with a NaN loss is no success."""
    return "running" if row.state not in OUTCOMES else "failed" if row.health == "critical" else row.state


def _counts(rows: Sequence[RunRow]) -> Localized:
    counts, lead = Counter(map(_outcome, rows)), COUNTS.format(len(rows))
    en, zh = zip(
        *(words.format(counts[state]) for state, words in STATES.items() if counts[state]), strict=True
    )
    return Localized(f"{lead.en}{', '.join(en)}.", f"{lead.zh}{'，'.join(zh)}。")


def _result(
    rows: Sequence[RunRow], labels: dict[str, Localized], names: Sequence[str]
) -> Iterator[Localized]:
    sound = [row for row in rows if _outcome(row) in ("finished", "ended")]
    # Optuna has said which is best, by a value that the job need not have printed.
    best = next((row.scalars[TRIAL_BEST] for row in reversed(rows) if TRIAL_BEST in row.scalars), None)
    for row in (row for row in rows if best is not None and row.scalars.get(TRIAL_VALUE) == best):
        yield _best(labels[row.name], Localized("the value", "目标值"), best)
        return
    found = places_of(sound)
    ranked = sorted((row for row in sound if row.name in found), key=lambda row: found[row.name])
    if ranked and (score := ranked[0].score):
        what, values = (
            _name_of(score),
            {row.name: row.best_score or 0.0 for row in ranked if row.score == score},
        )
    else:
        losses = {row.name: row.loss for row in sound if row.loss is not None and math.isfinite(row.loss)}
        what, values = (
            Localized("a last loss of", "最终损失"),
            dict(sorted(losses.items(), key=lambda each: each[1])),
        )
    if len(values) > 1 and names and all(map(REPEATS.fullmatch, names)):
        figures = fmean(values.values()), stdev(values.values())
        en = what.en.removeprefix("a ").removesuffix(" of")
        yield Localized(
            MEAN.en.format(len(values), f"the {en}", *figures), MEAN.zh.format(len(values), what.zh, *figures)
        )
    elif len({*values.values()}) > 1 or (values and len(sound) < len(rows)):
        name, value = next(iter(values.items()))
        yield _best(labels[name], what, value)


def _name_of(score: Score) -> Localized:
    return Localized(f"a best {score.tag} of", f"最佳 {score.tag}")


def _best(label: Localized, what: Localized, value: float | None) -> Localized:
    return Localized(BEST.en.format(label.en, what.en, value), BEST.zh.format(label.zh, what.zh, value))


def _causes(rows: Sequence[RunRow], labels: dict[str, Localized]) -> Iterator[Localized]:
    by_cause: defaultdict[Localized, list[Localized]] = defaultdict(list)
    for row in rows:
        if row.problem and _outcome(row) == "failed":
            by_cause[row.problem].append(labels[row.name])
    for cause, hit in sorted(by_cause.items(), key=lambda each: -len(each[1]))[:MAX_CAUSES]:
        en, zh = zip(*hit[:MAX_NAMED], strict=True)
        more = f" … ({len(hit)})" * (len(hit) > MAX_NAMED)
        yield Localized(f"{cause.en}: {', '.join(en)}{more}.", f"{cause.zh}：{'、'.join(zh)}{more}。")
