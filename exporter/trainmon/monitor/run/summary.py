"""What a run came to, and what might be tuned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainmon.detect.checkpoints import keep, with_saved_checkpoint
from trainmon.detect.settled_advice import advice_that_fits
from trainmon.model.finding import Finding, Localized
from trainmon.model.point import Point
from trainmon.model.score import may_be_score
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.step_timing import LOST
from trainmon.monitor.run.writer import RUNTIME

LOW_UTILIZATION = 60
LOW_PRESSURE = 0.4
COSTLY_PHASE = 0.2
LONG_ENOUGH = 600.0  # In a run of fewer seconds, shares of time mean little.
STILL_IMPROVING = 0.9  # This is a share of the steps.
LESS_LIKELY = -1.0  # Below this DPO reward, the chosen answers have become far less likely.
MAX_ADVICE = 6
OF_THE_SETUP = ("data_wait", "straggler", "memory_growth")  # The next launch would have these again.
OF_ITS_SETTINGS = ("non_finite", "divergence", "collapse")  # A trial's own settings cause these.
ONLY_A_TRIAL = Localized(
    "It is one trial of a sweep, so there is nothing to resume. If many go this way, narrow the range.",
    "这只是参数搜索中的一次试验，无需恢复。若多次出现，请缩小搜索范围。",
)


@dataclass(frozen=True)
class Summary:
    best_loss: Point | None
    best_accuracy: Point | None
    best_score: Point | None
    duration: float | None  # This is of all its attempts together.
    seconds: dict[str, float]  # Keyed by activity, as far as it was watched.
    account: dict[str, float]  # These parts add up to its whole time, that between attempts included.
    goodput: float | None
    lost_gpu_hours: float | None
    joules: float | None
    advice: list[Localized]


def summarize(run: Run) -> Summary:
    lifecycle, writers = run.lifecycle, run.writers
    best_loss, best_accuracy, best_score = (
        next(filter(None, (writer.best(role) for writer in writers)), None)
        for role in ("eval_loss", "eval_accuracy", "score")
    )
    duration = (
        max(0.0, lifecycle.last_alive - lifecycle.began - lifecycle.time_spent.away)
        if lifecycle.last_alive and lifecycle.began
        else None
    )
    # Files show neither the time before their first point nor, for checkpoints, any time at all.
    if not run.pushers and (runtime := _last(run, RUNTIME)) is not None and 0 < runtime < math.inf:
        duration = runtime if lifecycle.attempt == 1 else max(runtime, duration or 0)
    duration = duration if duration or run.pushers else None  # A file's one time is no duration.
    launched = lifecycle.relaunches[-1] if lifecycle.relaunches else 0.0
    current = (each for each in reversed(lifecycle.findings.episodes) if each.time >= launched)
    # The summary does not name what has passed, so its advice would stand there with no reason.
    current = (each for each in current if not each.cleared or each.finding.kind in OF_THE_SETUP)
    findings = (advised(run, episode.finding) for episode in current)
    advice = [*_on_evaluations(run), *_on_time(run), *(each.advice[0] for each in findings if each.advice)]
    account = lifecycle.time_spent.account(duration) if lifecycle.alertable else {}
    gpus = len(run.resources.gpu_usage.gpus)
    return Summary(
        best_loss,
        best_accuracy,
        best_score,
        duration,
        dict(lifecycle.time_spent.seconds),
        account,
        goodput_of(run),
        gpus * sum(account.get(name, 0.0) for name in LOST) / 3600 if gpus else None,
        run.resources.gpu_usage.joules,
        [*dict.fromkeys(advice_that_fits(advice, run.plan.config))][:MAX_ADVICE],
    )


def advised(run: Run, finding: Finding) -> Finding:
    """Return the finding with the advice that fits its run."""
    if run.is_trial and finding.kind in OF_ITS_SETTINGS:
        others = finding.advice[1:] if finding.checkpoint else finding.advice  # The first is to resume.
        return replace(finding, advice=(ONLY_A_TRIAL, *others))
    return with_saved_checkpoint(finding, run.checkpoints)


def goodput_of(run: Run) -> float | None:
    """Return the share of the time that was seen which went into steps that were kept."""
    account = run.lifecycle.time_spent.account() if run.lifecycle.alertable and run.tells_phases else {}
    return account["training"] / sum(account.values()) if "training" in account else None


def _last(run: Run, *tags: str) -> float | None:
    found = (writer.scalars.by_tag.get(tag) for writer in run.writers for tag in tags)
    return next((each.last.value for each in found if each), None)


def _on_evaluations(run: Run) -> Iterator[Localized]:
    # DPO's implicit reward starts at 0, and is the change in the chosen answers' log-likelihood times beta.
    chosen = _last(run, "eval/rewards/chosen", "train/rewards/chosen", "rewards/chosen") or 0.0
    if chosen < LESS_LIKELY:
        yield Localized(
            f"The chosen answers have become far less likely (their reward is {chosen:.3g}), which a falling loss hides. "
            "Read some answers; if they are worse, lower the learning rate, raise beta, or add an SFT loss.",
            f"被选回答的似然已大幅下降（其奖励为 {chosen:.3g}），而损失下降掩盖了这一点。"
            "请查看一些回答；若质量变差，可降低学习率、调大 beta 或加入 SFT 损失。",
        )
    writer = next((each for each in run.writers if each.scalars.score), None)
    if not (writer and may_be_score(writer.scalars.tag_of("score") or "")):
        return
    best, latest = writer.best("score"), writer.latest_score()
    if not (best and latest) or "overfitting" in run.lifecycle.findings.open:
        return
    well = run.lifecycle.state == "finished" and run.lifecycle.health != "critical" and chosen >= LESS_LIKELY
    if best.step < STILL_IMPROVING * latest.step:
        yield keep(best.step, run.checkpoints)
    elif well and best.step == latest.step and writer.evaluations > 2:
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
