"""An evaluation that gets worse while the training loss falls."""

import math
from collections.abc import Mapping
from itertools import accumulate
from operator import sub
from statistics import fmean, median

from trainmon.detect.curves.block_means import BlockMeans, scatter
from trainmon.detect.curves.context import Context, CurveDetector
from trainmon.detect.curves.evaluations import Best, Evaluations, merged
from trainmon.model.finding import Finding, Localized
from trainmon.model.score import Score
from trainmon.model.tags import candidate

MIN_EVALUATIONS = 5
WINDOWS = 16  # More evaluations than this are averaged.
MIN_RISE = math.log(1.03)
DEVIATIONS = 3
# A training loss that has fallen this far is evidence too.
WIDE_GAP, WIDE_GAP_DEVIATIONS = math.log(3), 1.5
AMPLE_FALL = 0.1
LARGE_RISE, LASTING_EVALUATIONS = math.log(1.1), 8  # A smaller rise must last this many evaluations.
WANDER_FACTOR, MAX_WANDER = 1.5, 0.2


class Overfitting(CurveDetector):
    kind = "overfitting"

    def __init__(self, context: Context, followed: Mapping[Score, Evaluations]) -> None:
        super().__init__(context)
        self._followed = followed
        self._source: Score | None = None  # The finding is about this metric.
        self._came_first = False  # Evaluations in a file of their own may be read before any training loss.

    def add(self, score: Score, step: int, time: float, value: float, training: BlockMeans) -> None:
        self._came_first = not training.blocks
        evaluations = self._followed[score]
        evaluations.add(step, time, value if score.mode == "min" else -value)
        if evaluations.batches.is_whole:
            self._judge(score, training)

    def catch_up(self, training: BlockMeans) -> None:
        if self._came_first and training.blocks:
            self._came_first = False
            for score in self._followed:
                self._judge(score, training)

    def _judge(self, score: Score, training: BlockMeans) -> None:
        order = list(self._followed)
        if self._source not in order:  # Another metric has become the score.
            self.finding = None
        if self.finding and self._source in order[: order.index(score)]:
            return
        if not (groups := self._followed[score].groups()):
            return
        losses = _as_ratios([group.mean for group in groups], score)
        size = math.ceil(len(losses) / WINDOWS)
        means = [
            fmean(losses[start : start + size]) for start in range(len(losses) % size, len(losses), size)
        ]
        if means[-1] == min(means):
            if self._source == score:
                self.finding = None
        elif _has_parted(means, scatter(losses) / math.sqrt(size), self._ratios(training), averaged=size > 1):
            self.finding, self._source = _finding(score, merged(groups).best, groups[-1].best.value), score

    def _ratios(self, training: BlockMeans) -> list[float]:
        means = [block.mean for block in training.blocks]
        return _as_shares(means) if self._context.signed and means else means


def _as_ratios(values: list[float], score: Score) -> list[float]:
    """Return the values on a scale where a difference of 0.03 means 3% worse."""
    sign = 1 if score.mode == "min" else -1
    if all(sign * value >= 0 for value in values) and any(values):
        least = max(map(abs, values)) * (1e-12 if sign > 0 else 1e-3)
        return [sign * math.log(max(least, math.ulp(0), sign * value)) for value in values]
    return _as_shares(values)


def _as_shares(values: list[float]) -> list[float]:
    """A loss that goes below zero has no ratios, so a change is measured against how far it has come."""
    span = max(values) - min(values)
    return [value / span if 0 < span < math.inf else 0.0 for value in values]


def _has_parted(means: list[float], error: float, training: list[float], *, averaged: bool) -> bool:
    """Whether the evaluation loss has risen since its best while the training loss fell."""
    best, recent = means.index(min(means)), means[-3:]
    if len(means) < MIN_EVALUATIONS or best >= len(means) - 3:
        return False
    if min(recent) < means[best] + MIN_RISE / 3 or recent[-1] < min(recent[:-1]):
        return False
    # With many evaluations the test is repeated often and the lowest window is a lucky one.
    floor = fmean(means[max(0, best - 1) : best + 2]) if averaged else means[best]
    rise, fall = median(recent) - floor, _fall_over_last(training, 1 - (best + 1) / len(means))
    noise = max(scatter(means), error)
    deviations = WIDE_GAP_DEVIATIONS if fall > WIDE_GAP else DEVIATIONS
    if best >= len(means) * 2 / 3 - 1 and len(means) > 9:  # So short a rise may be noise.
        deviations *= 2
    if rise < LARGE_RISE and fall < WIDE_GAP and len(means) - best <= LASTING_EVALUATIONS:
        return False
    # A curve that has risen before, and then reached a new best, wanders.
    wandered = max(map(sub, means[: best + 1], accumulate(means, min)))
    return rise > max(MIN_RISE, deviations * noise, WANDER_FACTOR * min(wandered, MAX_WANDER)) and fall > min(
        rise / 2, AMPLE_FALL
    )


def _fall_over_last(means: list[float], share: float) -> float:
    """Return the training loss's fall over the last `share` of the run, minus two standard errors.

    It takes a share and no step, since evaluations may count epochs where training counts steps.
    """
    if len(means) < 3:
        return 0.0
    then, reach = max(0, round(len(means) * (1 - share)) - 1), max(1, len(means) // 10)
    fall = fmean(means[max(0, then - reach + 1) : then + 1]) - fmean(means[-reach:])
    return fall - 2 * scatter(means) * math.sqrt(2 / reach)


def _finding(score: Score, best: Best, now: float) -> Finding:
    sign = 1 if score.mode == "min" else -1
    step, onset, now, value = best.step, best.next_step or best.step, sign * now, sign * best.value
    is_loss = (found := candidate(score.tag)) and found.role == "eval_loss"
    name = Localized("The evaluation loss", "验证损失") if is_loss else Localized(score.tag, f" {score.tag} ")
    verb = Localized("risen", "升至") if sign > 0 else Localized("fallen", "降至")
    message = Localized(
        f"{name.en} has {verb.en} to {now:.4g} while the training loss falls. "
        f"The best so far is {value:.4g}, at step {step}.",
        f"训练损失仍在下降，而{name.zh}已{verb.zh} {now:.4g}。目前最佳为第 {step} 步的 {value:.4g}。",
    )
    advice = (
        Localized(
            f"Keep the checkpoint of step {step}, and stop early.", f"保留第 {step} 步的检查点，并提前停止。"
        ),
        Localized(
            "To go further, add data, augmentation, dropout or weight decay.",
            "若想继续提升，可增加数据、数据增强、dropout 或权重衰减。",
        ),
    )
    return Finding("overfitting", "warning", onset, message, advice, checkpoint=("at", step))
