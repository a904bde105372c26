"""An evaluation loss that rises while the training loss falls."""

import math
from collections.abc import Iterator
from statistics import fmean, median

from trainmon.detect.curves.outline import Outline, scatter
from trainmon.model.finding import Change, Cleared, Finding, Text

LEAST_EVALUATIONS = 5
LEAST_RISE = math.log(1.03)
DEVIATIONS = 3
LEAST_TRAINING_FALL = 0.005
KEPT = 256


class Overfitting:
    def __init__(self) -> None:
        self._history: list[tuple[int, float]] = []  # steps and log losses
        self._open = False

    def add(self, step: int, loss: float, training: Outline) -> Iterator[Change]:
        history = self._history
        while history and history[-1][0] >= step:  # a resume, or the same model evaluated again
            history.pop()
        history.append((step, math.log(loss)))
        if len(history) > KEPT:
            history[:] = sorted({*history[::2], min(history, key=lambda each: each[1])})
        losses = [each for _, each in history]
        best = losses.index(min(losses))
        if self._open and best == len(losses) - 1:
            self._open = False
            yield Cleared("overfitting")
        elif _has_risen(losses, best) and _fell_over_last(training, 1 - (best + 1) / len(losses)):
            self._open = True
            yield _finding(history[best], history[best + 1][0], loss)

    def forget_episode(self) -> None:
        self._open = False


def _has_risen(losses: list[float], best: int) -> bool:
    span = max(3, len(losses) // 6)
    if len(losses) < LEAST_EVALUATIONS or len(losses) - 1 - best < span:
        return False
    recent = losses[-span:]
    # The best of many noisy values is a lucky one, so the rise is measured from its neighbourhood.
    reach = span // 4
    floor = median(losses[max(0, best - reach) : best + reach + 1])
    margin = max(LEAST_RISE, DEVIATIONS * scatter(losses))
    lasting = min(recent) > losses[best] + LEAST_RISE / 3 and recent[-1] >= min(recent[:-1])
    return lasting and median(recent) - floor > margin


def _fell_over_last(training: Outline, share: float) -> bool:
    """By share of the run, since evaluations may count epochs where training counts steps."""
    means = [block.mean for block in training.blocks]
    then, reach = max(0, round(len(means) * (1 - share)) - 1), max(1, len(means) // 10)
    if len(means) < 3:
        return False
    return fmean(means[max(0, then - reach + 1) : then + 1]) - fmean(means[-reach:]) > LEAST_TRAINING_FALL


def _finding(best: tuple[int, float], onset: int, now: float) -> Finding:
    step, loss = best[0], math.exp(best[1])
    message = Text(
        f"The evaluation loss has risen to {now:.4g} while the training loss falls. "
        f"The best so far is {loss:.4g}, at step {step}.",
        f"训练损失仍在下降，而验证损失已升至 {now:.4g}。目前最佳为第 {step} 步的 {loss:.4g}。",
    )
    advice = (
        Text(
            f"Keep the checkpoint of step {step}, and stop early.", f"保留第 {step} 步的检查点，并提前停止。"
        ),
        Text(
            "To go further, add data, augmentation, dropout or weight decay.",
            "若想继续提升，可增加数据、数据增强、dropout 或权重衰减。",
        ),
    )
    return Finding("overfitting", "warning", onset, message, advice)
