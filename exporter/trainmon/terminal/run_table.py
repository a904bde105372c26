"""Runs and GPUs for a terminal: what `inspect` and `status` print."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from trainmon.detect.amounts import duration
from trainmon.detect.console.advice import headline
from trainmon.model.finding import Localized
from trainmon.model.ranking import Scored, places, winners
from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import RunStatus
from trainmon.model.score import Score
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
HEALTHS = {
    "ok": (Localized("ok", "正常"), "green"),
    "warning": (Localized("warning", "警告"), "yellow"),
    "critical": (Localized("critical", "严重"), "red"),
}
RUN_TITLES = (
    Localized("Run", "任务"),
    Localized("State", "状态"),
    Localized("Health", "健康"),
    Localized("Step", "步数"),
    Localized("Time left", "剩余时间"),
    Localized("Loss", "损失"),
    Localized("Best score", "最佳得分"),
    Localized("Finding", "问题"),
)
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
    found = places({run.name: _scored(run) for run in runs})
    ranked = sorted(
        runs, key=lambda run: (True, *found.get(run.name, (math.inf,))) if run.state in OUTCOMES else (False,)
    )
    best = winners(found)
    return table(RUN_TITLES, [_row(run, language, is_best=run.name in best) for run in ranked], language)


def _scored(run: RunStatus) -> Scored:
    value, tag = run.metrics.get("best_score"), run.roles.get("score")
    score = Score(tag, run.score_mode) if tag and run.score_mode else None
    return score, None if isinstance(value, str) else value


def state_of(run: RunStatus) -> Localized:
    if run.stopped_by:
        return STOPPED
    return STATES[run.state] if run.watched or run.state in OUTCOMES else UNWATCHED


def _row(run: RunStatus, language: str, *, is_best: bool) -> list[Cell]:
    metrics = run.metrics
    step = "" if run.step is None else f"{run.step:,}"
    if run.step is not None and isinstance(total := metrics.get("planned_steps"), int | float) and total:
        step += f"/{total:,.0f} ({min(100, run.step * 100 // total):.0f}%)"
    left, score = metrics.get("eta_seconds"), metrics.get("best_score", metrics.get("score"))
    loss = None if "reward" in metrics else metrics.get("loss")  # An RL run's loss means nothing.
    unresolved = sorted((each for each in run.findings if each.unresolved), key=lambda each: each.severity)
    titles = [headline(each, run.cause).in_language(language) for each in unresolved]
    health, colour = HEALTHS[run.health or "ok"]
    # Where nothing was seen, nothing can be called well.
    known = run.health != "ok" or (state_of(run) != UNWATCHED and (loss is not None or score is not None))
    mark = BEST.in_language(language) * is_best
    return [
        Cell(run.name),
        Cell(state_of(run).in_language(language)),
        Cell(health.in_language(language), colour) if known else Cell(""),
        Cell(step),
        Cell(duration(left).in_language(language) if isinstance(left, int | float) and run.watched else ""),
        Cell("" if loss is None else report.number(loss)),
        Cell("" if score is None else f"{report.number(score)} ({run.roles.get('score', '')}){mark}"),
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
