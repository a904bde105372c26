"""Advice that names a checkpoint which exists."""

from collections.abc import Sequence
from dataclasses import replace

from trainmon.detect.amounts import duration
from trainmon.model.finding import Finding, Localized, join
from trainmon.model.run import Checkpoint

BEGAN_AGAIN = Localized(
    "After its restart, the job began again from step 0: it does not resume from a checkpoint.",
    "重启后任务又从第 0 步开始训练：它没有从检查点恢复。",
)


def saved_work(saved: Checkpoint, step: int | None, began: float, last_progress: float) -> Localized:
    """Say where a run that has failed can go on, and what it must do again."""
    lost = []
    if saved.step is not None and step is not None and (steps := step - saved.step) > 0:
        lost.append(Localized(f"{steps:,} step{'s' * (steps > 1)}", f"{steps:,} 步"))
    if saved.time and began < saved.time < last_progress - 1:
        lost.append(duration(last_progress - saved.time))
    en, zh = ", ".join(each.en for each in lost), "，".join(each.zh for each in lost)
    return join(
        Localized(f"Newest checkpoint: {saved.path}.", f"最新检查点：{saved.path}。"),
        Localized(f"Work lost since: {en}.", f"此后丢失的进度：{zh}。") if lost else None,
    )


def with_saved_checkpoint(finding: Finding, saved: Sequence[int] | None) -> Finding:
    """`saved` are the steps that have one, or None if that is not known."""
    if not (finding.checkpoint and saved):
        return finding
    how, step = finding.checkpoint
    first = keep(step, saved) if how == "at" else _resume(step, saved)
    return replace(finding, advice=(first, *finding.advice[1:]))


def keep(best: int, saved: Sequence[int] | None) -> Localized:
    if not saved or best in saved:
        return Localized(
            f"The best evaluation was at step {best}: use that checkpoint, and consider stopping earlier.",
            f"最佳验证结果出现在第 {best} 步：请使用该检查点，并可考虑提前停止。",
        )
    nearest = min(saved, key=lambda step: abs(step - best))
    return Localized(
        f"The best evaluation was at step {best}, which has no checkpoint; the nearest is checkpoint-{nearest}. "
        "`load_best_model_at_end=True` keeps the best.",
        f"最佳验证结果出现在第 {best} 步，但该步没有检查点；最接近的是 checkpoint-{nearest}。"
        "设置 `load_best_model_at_end=True` 可保留最佳检查点。",
    )


def _resume(onset: int, saved: Sequence[int]) -> Localized:
    if earlier := [step for step in saved if step < onset]:
        return Localized(f"Resume from checkpoint-{max(earlier)}.", f"从 checkpoint-{max(earlier)} 恢复。")
    return Localized(
        f"No checkpoint from before step {onset} is left, so start again.",
        f"第 {onset} 步之前的检查点已不存在，只能重新开始。",
    )
