"""A run's figures in words: at its end, and in a line of a digest."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from trainmon.detect.amounts import duration
from trainmon.detect.checkpoints import BEGAN_AGAIN
from trainmon.model.finding import Localized, join
from trainmon.model.run_status import FindingStatus, RunStatus

BARS, NOT_FINITE = "▁▂▃▄▅▆▇█", "×"
MIN_BARS = 4
# A curve that spans more than this factor is drawn on a log scale, or its end would look flat.
WIDE_RANGE = 10
LEAST_SPAN = 0.05  # Changes under this share of the level are noise, and do not fill the bars' height.
NOTABLE_LOSS = 0.02  # This is a share of the run's time.
MAX_KINDS = 5
NAMES = {
    "reward": Localized("Reward", "奖励"),
    "loss": Localized("Loss", "损失"),
    "eval_loss": Localized("Evaluation loss", "验证损失"),
    "eval_accuracy": Localized("Evaluation accuracy", "验证准确率"),
}
LOST = {
    "stalled": Localized("stalls", "卡住"),
    "data_wait": Localized("waiting for data", "等待数据"),
    "redone": Localized("steps done twice", "重复训练"),
}


def number(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.4g}"


def sparkline(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    if len(values) < MIN_BARS or not known:
        return ""
    wide = min(known) > 0 and max(known) > WIDE_RANGE * min(known)
    scale = math.log if wide else float
    low, high = scale(min(known)), scale(max(known))
    span = max(high - low, 0 if wide else LEAST_SPAN * abs(high)) or 1
    return "".join(
        NOT_FINITE if value is None else BARS[round((scale(value) - low) / span * (len(BARS) - 1))]
        for value in values
    )


def score_name(run: RunStatus) -> Localized:
    tag = run.roles.get("score", "")
    return next((name for role, name in NAMES.items() if run.roles.get(role) == tag), Localized(tag, tag))


def last_numbers(run: RunStatus, *, after_best: bool = False) -> Localized | None:
    said = [] if run.step is None else [Localized(f"Step {run.step:,}.", f"第 {run.step:,} 步。")]
    total = run.metrics.get("planned_steps")
    if run.step is not None and isinstance(total, int | float) and run.step + 1 < total:
        said = [
            Localized(
                f"It stopped at step {run.step:,} of {total:,.0f}.",
                f"停在第 {run.step:,} 步（共 {total:,.0f} 步）。",
            )
        ]
    # An RL run's loss means nothing.
    roles = [role for role in NAMES if not (role == "loss" and "reward" in run.metrics)]
    named = {NAMES[role]: run.metrics.get(role) for role in roles} | {
        score_name(run): run.metrics.get("score")
    }
    if after_best and run.metrics.get("best_score") == named[score_name(run)]:
        del named[score_name(run)]
    for name, value in named.items():
        if value is not None:
            said.append(Localized(f"{name.en} {number(value)}.", f"{name.zh} {number(value)}。"))
    return join(*said) if said else None


def best(run: RunStatus) -> Localized | None:
    value, step = run.metrics.get("best_score"), run.metrics.get("best_score_step")
    return None if value is None or step is None else best_of(score_name(run), value, int(step))


def best_of(name: Localized, value: float | str, step: int) -> Localized:
    shown, where = number(value), f"{step:,}"
    english = name.en.lower() if name in NAMES.values() else name.en
    return Localized(
        f"Best {english}: {shown}, at step {where}.", f"最佳{_spaced(name.zh)}：{shown}（第 {where} 步）。"
    )


def time_taken(run: RunStatus) -> Localized | None:
    if not (run.report and run.report.duration and run.report.duration >= 1):
        return None
    took = duration(run.report.duration)
    if run.attempt > 1:
        return Localized(
            f"It ran for {took.en}, in {run.attempt} attempts.",
            f"共运行 {took.zh}，启动了 {run.attempt} 次。",
        )
    return Localized(f"It ran for {took.en}.", f"共运行 {took.zh}。")


def report_lines(run: RunStatus, told: Sequence[FindingStatus]) -> Iterator[Localized]:
    """`told` are the findings that the message gives in full."""
    if not run.report:
        return
    if taken := time_taken(run):
        yield taken
    if run.began_again:
        yield BEGAN_AGAIN
    for role, name in (("loss", NAMES["loss"]), ("score", score_name(run))):
        bars = sparkline(run.report.outlines.get(role, ()))
        if bars and not (role == "loss" and "reward" in run.metrics):
            yield Localized(f"{bars} {name.en}", f"{bars} {name.zh}")
    yield from _on_the_way([each for each in run.findings if each not in told])
    lost = sum(run.report.lost.values())
    if lost >= max(1, NOTABLE_LOSS * (run.report.duration or 0)):
        parts = [
            (LOST[name], duration(each))
            for name, each in run.report.lost.items()
            if each >= 1 and name in LOST
        ]
        en, zh = ", ".join(f"{a.en} {b.en}" for a, b in parts), "，".join(f"{a.zh} {b.zh}" for a, b in parts)
        if (hours := run.report.lost_gpu_hours or 0) >= 0.1:
            en, zh = f"{en} ({hours:.1f} GPU-hours)", f"{zh}（合 {hours:.1f} GPU 小时）"
        if parts:
            yield Localized(f"Time lost: {en}.", f"浪费的时间：{zh}。")


def _on_the_way(findings: Sequence[FindingStatus]) -> Iterator[Localized]:
    counts = Counter(each.kind for each in findings)
    first = {each.kind: each for each in reversed(findings)}
    en, zh = [], []
    for each in sorted(first.values(), key=lambda each: (each.severity, each.time))[:MAX_KINDS]:
        if (count := counts[each.kind]) > 1:
            note = Localized(f" ({count} times)", f"（{count} 次）")
        elif each.step is not None:
            note = Localized(f" (step {each.step:,})", f"（第 {each.step:,} 步）")
        else:
            note = Localized("", "")
        en.append(each.title + note.en)
        zh.append(each.zh.title + note.zh)
    if en:
        yield Localized(f"On the way: {', '.join(en)}.", f"过程中出现：{'、'.join(zh)}。")


def progress(run: RunStatus) -> Localized:
    """Return a live run's progress, time left, score and trouble, in one line."""
    parts = [Localized(each.title, each.zh.title) for each in run.findings if each.active]
    metrics = run.metrics
    if run.state == "paused":
        parts.append(Localized("paused", "已暂停"))
    if run.step is None:
        parts.append(Localized("no step yet", "尚无训练步"))
    elif isinstance(total := metrics.get("planned_steps"), int | float) and total:
        done = f"{run.step:,}/{total:,.0f}", f"{min(100, run.step * 100 // total):.0f}%"
        parts.append(Localized("step {} ({})".format(*done), "{} 步（{}）".format(*done)))
    else:
        parts.append(Localized(f"step {run.step:,}", f"第 {run.step:,} 步"))
    if isinstance(left := metrics.get("eta_seconds"), int | float):
        parts.append(Localized(f"{duration(left).en} left", f"还剩 {duration(left).zh}"))
    name, value = (
        (score_name(run), metrics["score"]) if "score" in metrics else (NAMES["loss"], metrics.get("loss"))
    )
    if value is not None:
        parts.append(Localized(f"{name.en} {number(value)}", f"{name.zh} {number(value)}"))
    return Localized(", ".join(each.en for each in parts), "，".join(each.zh for each in parts))


def _spaced(word: str) -> str:
    """Chinese text keeps a space before a Latin word."""
    return f" {word}" if word.isascii() else word
