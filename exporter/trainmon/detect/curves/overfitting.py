"""An evaluation loss that rises while the training loss falls."""

import math
from statistics import fmean, median

from trainmon.detect.curves.block_means import BlockMeans, scatter
from trainmon.detect.curves.context import Context
from trainmon.detect.curves.curve_detector import CurveDetector
from trainmon.detect.curves.evaluations import Best, Evaluations, merged
from trainmon.model.finding import Finding, Localized

MIN_EVALUATIONS = 5
WINDOWS = 16  # More evaluations than this are averaged.
MIN_RISE = math.log(1.03)
DEVIATIONS = 3
# A training loss that has fallen this far is evidence too.
WIDE_GAP, WIDE_GAP_DEVIATIONS = math.log(3), 1.5
AMPLE_FALL = 0.1


class Overfitting(CurveDetector):
    kind = "overfitting"

    def __init__(self, context: Context, evaluations: Evaluations) -> None:
        super().__init__(context)
        self.evaluations = evaluations
        self._came_first = False  # Evaluations in a file of their own may be read before any training loss.

    def add(self, step: int, time: float, loss: float, training: BlockMeans) -> None:
        self._came_first = not training.blocks
        if self.evaluations.add(step, time, loss):
            self._judge(training)

    def catch_up(self, training: BlockMeans) -> None:
        if self._came_first and training.blocks:
            self._came_first = False
            self._judge(training)

    def _judge(self, training: BlockMeans) -> None:
        groups = self.evaluations.groups()
        losses = [group.mean for group in groups]
        size = math.ceil(len(losses) / WINDOWS)
        means = [
            fmean(losses[start : start + size]) for start in range(len(losses) % size, len(losses), size)
        ]
        if means[-1] == min(means):
            self.finding = None
        elif _has_parted(means, scatter(losses) / math.sqrt(size), training, averaged=size > 1):
            self.finding = _finding(merged(groups).best, groups[-1].best.loss)


def _has_parted(means: list[float], error: float, training: BlockMeans, *, averaged: bool) -> bool:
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
    return rise > max(MIN_RISE, deviations * noise) and fall > min(rise / 2, AMPLE_FALL)


def _fall_over_last(training: BlockMeans, share: float) -> float:
    """Return the training loss's fall over the last `share` of the run, minus two standard errors.

    It takes a share and no step, since evaluations may count epochs where training counts steps.
    """
    means = [block.mean for block in training.blocks]
    if len(means) < 3:
        return 0.0
    then, reach = max(0, round(len(means) * (1 - share)) - 1), max(1, len(means) // 10)
    fall = fmean(means[max(0, then - reach + 1) : then + 1]) - fmean(means[-reach:])
    return fall - 2 * training.noise(reach) * math.sqrt(2)


def _finding(best: Best, now: float) -> Finding:
    loss, step, onset = best.loss, best.step, best.next_step or best.step
    message = Localized(
        f"The evaluation loss has risen to {now:.4g} while the training loss falls. "
        f"The best so far is {loss:.4g}, at step {step}.",
        f"训练损失仍在下降，而验证损失已升至 {now:.4g}。目前最佳为第 {step} 步的 {loss:.4g}。",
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
    return Finding("overfitting", "warning", onset, message, advice)
