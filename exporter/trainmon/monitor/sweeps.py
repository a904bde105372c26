"""The trainings of one command as a sweep: what each trial is called, and what they come to together."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev

from trainmon.model.finding import Localized, join
from trainmon.model.ranking import LAST_LOSS, OBJECTIVE, naming_settings, rank, standing_of
from trainmon.model.run import OUTCOMES, base_name
from trainmon.model.run_status import RunRow, Standing, Trial
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView

MAX_CAUSES = MAX_NAMED = 3
STATES = {
    "finished": Localized("{} finished", "{} 个完成"),
    "pruned": Localized("{} pruned", "{} 个被剪枝"),
    "stopped": Localized("{} stopped", "{} 个被停止"),
    "failed": Localized("{} failed", "{} 个失败"),
    "ended": Localized("{} ended with no word of how", "{} 个结果未知"),
    "running": Localized("{} still running", "{} 个仍在运行"),
}
NUMBERED = Localized("trial {}", "试验 {}")
COUNTS = Localized("{} trials: ", "共 {} 次试验：")
SOME_COUNTS = Localized("At least {} trials, of which {} are listed: ", "至少 {} 次试验，列出其中 {} 次：")
BEST = Localized("Best: {0}, with {1} {2:.4g}.", "最佳：{0}，{1} 为 {2:.4g}。")
LISTED_AS = Localized("It is listed as {}.", "它在列表中的名称是 {}。")
TIED_AS = Localized("They are listed as {}.", "它们在列表中的名称是 {}。")
MEASURES = {
    OBJECTIVE: Localized("the value", "目标值"),
    LAST_LOSS.tag: Localized("a last loss of", "最终损失"),
}
MEAN = Localized(
    "Over {0} of them, {1} averages {2:.4g} ± {3:.2g}.", "其中 {0} 次的 {1} 平均为 {2:.4g} ± {3:.2g}。"
)


class Sweeps:
    """It holds for one moment, and sums each sweep up once."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._members: defaultdict[str, list[Run]] = defaultdict(list)
        for run in runs:
            for key in run.sweeps:
                self._members[key].append(run)
        self._trials: dict[str, dict[str, Trial]] = {}

    def mark_trials(self) -> "Sweeps":
        """A trial must know that it is one when it is read from the history, without the others."""
        for run in (run for members in self._members.values() if len(members) > 1 for run in members):
            run.is_trial = True
        return self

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
    standings = [*map(standing_of, rows)]
    settings = naming_settings(standings)
    bearers = Counter(base_name(row.name) for row in rows)
    named = {row.id for row in rows if bearers[base_name(row.name)] == 1}
    labels = {
        row.id: _label(row, None if row.id in named else place, ", ".join(settings[row.id]))
        for place, row in enumerate(rows, 1)
    }
    listed = {row.id: Localized(row.name, row.name) for row in rows if row.id not in named}
    failed = [row for row, each in zip(rows, standings, strict=True) if each.result == "failed"]
    summary = [_counts(standings), *_result(standings, labels, listed), *_causes(failed, labels)]
    last = _last_to_end(runs)
    return {
        row.id: Trial(
            labels[row.id]
            if row.id in named
            else Localized(*(f"{base_name(row.name)}, {each}" for each in labels[row.id])),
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


def _label(row: RunRow, place: int | None, shown: str) -> Localized:
    """A trial with no `place` has a name of its own. Optuna and Hydra count from 0, and their numbers are kept."""
    en, zh = (row.name, row.name) if place is None else NUMBERED.format(row.settings.get("trial", place))
    return Localized(en + (shown and f" ({shown})"), zh + (shown and f"（{shown}）"))


def _counts(trials: Sequence[Standing]) -> Localized:
    counts, lead = Counter(each.result for each in trials), COUNTS.format(len(trials))
    numbers = [number for each in trials if isinstance(number := each.settings.get("trial"), int)]
    if numbers and (span := max(numbers) - min(numbers) + 1) > len(trials) == len(numbers):
        lead = SOME_COUNTS.format(f"{span:,}", len(trials))  # Very quick trials are not all listed.
    en, zh = zip(
        *(words.format(counts[state]) for state, words in STATES.items() if counts[state]), strict=True
    )
    return Localized(f"{lead.en}{', '.join(en)}.", f"{lead.zh}{'，'.join(zh)}。")


def _result(
    trials: Sequence[Standing], labels: dict[str, Localized], listed: dict[str, Localized]
) -> Iterator[Localized]:
    """`listed` has the runs' names, where their labels do not tell them."""
    places = {key: place for key, place in rank(trials).items() if not place.is_out}
    if not places:
        return
    first = next(iter(places.values()))
    tag, rivals = first.score.tag, {key: each for key, each in places.items() if each.score == first.score}
    what = MEASURES.get(tag, Localized(f"a best {tag} of", f"最佳 {tag}"))
    if best := [key for key, each in rivals.items() if each.is_best]:
        names = [listed[key] for key in best if key in listed]
        yield join(
            _filled(BEST, _some([labels[key] for key in best]), what, first.value),
            _filled(TIED_AS if names[1:] else LISTED_AS, _some(names)) if names else None,
        )
    elif len(values := [each.value for each in rivals.values()]) > 1:
        what = what._replace(en=what.en.replace("a ", "the ", 1).removesuffix(" of"))
        yield _filled(MEAN, len(values), what, fmean(values), stdev(values))


def _filled(text: Localized, *parts: Localized | float) -> Localized:
    en, zh = zip(*(each if isinstance(each, Localized) else (each, each) for each in parts), strict=True)
    return Localized(text.en.format(*en), text.zh.format(*zh))


def _some(labels: Sequence[Localized]) -> Localized:
    en, zh = zip(*labels[:MAX_NAMED], strict=True)
    more = f" … ({len(labels)})" * (len(labels) > MAX_NAMED)
    return Localized(", ".join(en) + more, "、".join(zh) + more)


def _causes(failed: Sequence[RunRow], labels: dict[str, Localized]) -> Iterator[Localized]:
    by_cause: defaultdict[Localized, list[Localized]] = defaultdict(list)
    for row in failed:
        if row.problem:
            by_cause[row.problem].append(labels[row.id])
    for cause, hit in sorted(by_cause.items(), key=lambda each: -len(each[1]))[:MAX_CAUSES]:
        yield _filled(Localized("{}: {}.", "{}：{}。"), cause, _some(hit))
