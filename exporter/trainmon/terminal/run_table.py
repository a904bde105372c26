"""Runs and GPUs for a terminal: what `inspect` and `status` print."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from trainmon.detect.amounts import duration
from trainmon.detect.console.advice import headline
from trainmon.model.finding import Localized
from trainmon.model.ranking import LAST_LOSS, MAX_NAMING, Place, by_sweep, naming_settings, rank
from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import RunStatus
from trainmon.notify import report
from trainmon.terminal.layout import Cell, plain, table

STATES = {
    "running": Localized("running", "训练中"),
    "paused": Localized("paused", "已暂停"),
    "stalled": Localized("stalled", "已卡住"),
    "finished": Localized("finished", "已完成"),
    "failed": Localized("failed", "已失败"),
    "ended": Localized("ended", "已结束"),
}
STOPPED, UNWATCHED = Localized("stopped", "已停止"), Localized("not watched", "未监控")
PRUNED = Localized("pruned", "已剪枝")
HEALTHS = {
    "ok": (Localized("ok", "正常"), "green"),
    "warning": (Localized("warning", "警告"), "yellow"),
    "critical": (Localized("critical", "严重"), "red"),
}
HEALTH = Localized("Health", "健康")
RUN_TITLES = (
    Localized("Run", "任务"),
    Localized("State", "状态"),
    HEALTH,
    Localized("Step", "步数"),
    Localized("Time left", "剩余时间"),
    Localized("Loss", "损失"),
)
BEST_OF = Localized("Best {}", "最佳 {}")
BEST_SCORE, FINDING = Localized("Best score", "最佳得分"), Localized("Finding", "问题")
SETTINGS, UNTITLED = Localized("Settings", "配置"), Localized(" ", " ")
ACTIVITIES = {
    "starting": "启动",
    "training": "训练",
    "data_wait": "等待数据",
    "eval": "评估",
    "checkpoint": "保存检查点",
    "stalled": "卡住",
    "paused": "暂停",
    "redone": "重复训练",
    "between_attempts": "两次启动之间",
    "unseen": "未监控",
}
BEST = Localized(" ← best", " ← 最佳")
MAX_LISTED_TAGS = 8


def runs_table(runs: Sequence[RunStatus], language: str) -> Iterator[str]:
    """Runs that are over are ranked by their score, after those that still train."""
    standings = [run.standing for run in runs if run.standing]
    places, settings = rank(standings), dict[str, list[str]]()
    for trials in (trials for sweep, trials in by_sweep(standings).items() if sweep):
        settings |= naming_settings(trials)
    order = {key: number for number, key in enumerate(places)}
    ranked = sorted(runs, key=lambda run: order.get(run.id, len(order)) if run.state in OUTCOMES else -1)
    tags = {each.score.tag for each in places.values() if each.score != LAST_LOSS}
    rows = [
        _row(run, language, places.get(run.id), settings.get(run.id, []), names_score=len(tags) > 1)
        for run in ranked
    ]
    score = BEST_OF.format(*tags) if len(tags) == 1 else BEST_SCORE
    # Each setting has a column, so that a narrow terminal can drop some. They share one title.
    titles = (*RUN_TITLES, score, SETTINGS, *[UNTITLED] * (MAX_NAMING - 1), FINDING)
    first, *others = range(titles.index(SETTINGS), titles.index(FINDING))
    # The health, which the finding tells too, makes room for the setting that matters most.
    spare = [*reversed(others), RUN_TITLES.index(HEALTH), first] if any(settings.values()) else []
    return table(titles, rows, language, spare)


def state_of(run: RunStatus) -> Localized:
    if run.stopped_by:
        return STOPPED
    if run.standing and run.standing.result == "pruned":
        return PRUNED
    return STATES[run.state] if run.watched or run.state in OUTCOMES else UNWATCHED


def _row(
    run: RunStatus, language: str, place: Place | None, settings: list[str], *, names_score: bool
) -> list[Cell]:
    metrics = run.metrics
    step = "" if run.step is None else f"{run.step:,}"
    if run.step is not None and isinstance(total := metrics.get("planned_steps"), int | float) and total:
        step += f"/{total:,.0f} ({min(100, run.step * 100 // total):.0f}%)"
    left, score = metrics.get("eta_seconds"), ""
    loss = None if "reward" in metrics else metrics.get("loss")  # An RL run's loss means nothing.
    mark = BEST.in_language(language) if place and place.is_best else ""
    if place and place.score != LAST_LOSS:
        score, mark = report.number(place.value) + f" ({place.score.tag})" * names_score + mark, ""
    unresolved = sorted((each for each in run.findings if each.unresolved), key=lambda each: each.severity)
    titles = [headline(each, run.cause).in_language(language) for each in unresolved]
    health, colour = HEALTHS[run.health or "ok"]
    # Where nothing was seen, nothing can be called well.
    known = run.health != "ok" or (state_of(run) != UNWATCHED and (loss is not None or "score" in metrics))
    return [
        Cell(run.name),
        Cell(state_of(run).in_language(language)),
        Cell(health.in_language(language), colour) if known else Cell(""),
        Cell(step),
        Cell(duration(left).in_language(language) if isinstance(left, int | float) and run.watched else ""),
        Cell("" if loss is None else report.number(loss) + mark),
        Cell(score),
        *map(Cell, [*settings, *[""] * (MAX_NAMING - len(settings))]),
        Cell(", ".join(titles), colour if titles else None),
    ]


def run_notes(run: RunStatus, language: str, summary: Mapping[str, Any] | None = None) -> Iterator[str]:
    """Yield a run's findings with their advice, and its report if it is over."""

    def say(text: Localized) -> str:
        return plain(f"  {text.in_language(language)}")

    for role, tags in run.ambiguous.items():
        listed = ", ".join(tags[:MAX_LISTED_TAGS]) + (", …" if len(tags) > MAX_LISTED_TAGS else "")
        yield say(
            Localized(
                f"No {role}: {listed} compete. Choose one with `--tags {role}=NAME`.",
                f"无法确定 {role}：候选有 {listed}。请用 `--tags {role}=NAME` 指定一个。",
            )
        )
    given = set()
    for finding in run.findings:
        words = finding.in_language(language)
        where = (
            ""
            if finding.step is None
            else Localized(" at step {:,}", "（第 {:,} 步）").in_language(language).format(finding.step)
        )
        over = Localized(" (over)", "（已消失）").in_language(language) if finding.cleared is not None else ""
        colour = "red" if finding.severity == "critical" else "yellow"
        yield plain(f"  {finding.kind}{where}{over}: ", colour) + plain(words.message)
        yield from (plain(f"    > {line}") for line in finding.evidence.splitlines())
        yield from (plain(f"    - {advice}") for advice in words.advice if advice not in given)
        given.update(words.advice)
    yield from map(say, filter(None, [report.best(run)]))
    yield from map(say, report.report_lines(run, run.findings))
    yield from map(say, _summary(run, summary) if summary else ())
    tips = (advice.in_language(language) for advice in (run.report.advice if run.report else ()))
    yield from (plain(f"    - {tip}") for tip in tips if tip not in given)


def _summary(run: RunStatus, summary: Mapping[str, Any]) -> Iterator[Localized]:
    for role in ("eval_loss", "eval_accuracy"):
        if (best := summary[f"best_{role}"]) and run.roles.get(role) != run.roles.get("score"):
            yield report.best_of(report.NAMES[role], best["value"], best["step"])
    if spent := {
        name: timedelta(seconds=round(min(each, 1e12))) for name, each in summary["account"].items()
    }:
        en = ", ".join(f"{name} {each}" for name, each in spent.items())
        zh = "，".join(f"{ACTIVITIES.get(name, name)} {each}" for name, each in spent.items())
        yield Localized(f"Time: {en}.", f"时间分布：{zh}。")
    if summary["joules"]:
        energy = f"{summary['joules'] / 3.6e6:.3g} kWh"
        yield Localized(f"GPU energy: {energy}.", f"GPU 能耗：{energy}。")
