"""What a run came to, and what might be tuned."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainmon.model.finding import Localized
from trainmon.model.point import Point
from trainmon.monitor.run.run import Run

LOW_UTILIZATION = 60
LOW_PRESSURE = 0.4
COSTLY_PHASE = 0.2
LONG_ENOUGH = 600.0  # In a run of fewer seconds, shares of time mean little.
STILL_IMPROVING = 0.9  # This is a share of the steps.
MAX_ADVICE = 6


@dataclass(frozen=True)
class Summary:
    best_loss: Point | None
    best_accuracy: Point | None
    duration: float | None  # This is of all its attempts together.
    seconds: dict[str, float]  # Keyed by activity, as far as it was watched.
    joules: float | None
    advice: list[Localized]


def summarize(run: Run) -> Summary:
    lifecycle, tracks = run.lifecycle, run.writers
    best_loss, best_accuracy = (
        next(
            (
                point
                for writer in tracks
                if writer.scalars.tag_of(role) and (point := writer.bests[role].point)
            ),
            None,
        )
        for role in ("eval_loss", "eval_accuracy")
    )
    duration = (
        max(0.0, lifecycle.last_alive - lifecycle.began - lifecycle.time_spent.away)
        if lifecycle.last_alive and lifecycle.began
        else None
    )
    launched = lifecycle.relaunches[-1] if lifecycle.relaunches else 0.0
    current = (each for each in reversed(lifecycle.findings.episodes) if each.time >= launched)
    first_advice = (episode.finding.advice[0] for episode in current if episode.finding.advice)
    latest = next((point for writer in tracks if (point := writer.scalars.last("eval_loss"))), None)
    advice = [*_on_evaluations(run, best_loss, latest), *_on_time(run), *first_advice]
    return Summary(
        best_loss,
        best_accuracy,
        duration,
        dict(lifecycle.time_spent.seconds),
        run.resources.gpu_usage.joules,
        [*dict.fromkeys(advice)][:MAX_ADVICE],
    )


def _on_evaluations(run: Run, best: Point | None, latest: Point | None) -> Iterator[Localized]:
    if not (best and latest) or "overfitting" in run.lifecycle.findings.counts:
        return
    if best.step < STILL_IMPROVING * latest.step:
        yield Localized(
            f"The best evaluation was at step {best.step}: use that checkpoint, and consider stopping earlier.",
            f"最佳验证结果出现在第 {best.step} 步：请使用该检查点，并可考虑提前停止。",
        )
    elif run.lifecycle.state == "finished" and best == latest and run.primary and run.primary.evaluations > 2:
        yield Localized(
            "The last evaluation was the best, so a longer run may do better.",
            "最后一次验证结果最好，延长训练可能还有提升。",
        )


def _on_time(run: Run) -> Iterator[Localized]:
    seconds, usage = run.lifecycle.time_spent.seconds, run.resources.gpu_usage
    total = sum(seconds.values())
    if total < LONG_ENOUGH:
        return
    for phase, zh in (("eval", "评估"), ("checkpoint", "保存检查点")):
        if (share := seconds.get(phase, 0) / total) > COSTLY_PHASE:
            yield Localized(
                f"{share:.0%} of the time went to the {phase} phase: do it less often.",
                f"{zh}占用了 {share:.0%} 的时间：请降低其频率。",
            )
    if usage.readings and (busy := usage.utilization_sum / usage.readings) < LOW_UTILIZATION:
        yield Localized(
            f"The GPUs were {busy:.0f}% busy while training: try more DataLoader workers or a larger batch.",
            f"训练期间 GPU 平均利用率为 {busy:.0f}%：可尝试增加 DataLoader worker 数或增大 batch。",
        )
    if 0 < usage.pressure < LOW_PRESSURE:
        yield Localized(
            f"It needed at most {usage.pressure:.0%} of the GPU's memory: a larger micro-batch may be faster.",
            f"显存需求最高仅为 {usage.pressure:.0%}：增大 micro-batch 可能更快。",
        )
