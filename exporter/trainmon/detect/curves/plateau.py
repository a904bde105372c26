"""A loss that has stopped falling, or never did."""

import math

from trainmon.detect.curves.block_means import BlockMeans
from trainmon.detect.curves.context import Context, CurveDetector
from trainmon.model.finding import Finding, Localized

MIN_POINTS, MIN_STEPS = 100, 500
FLAT = 0.003  # The middle third of the run and the last third differ by less.
RULED_OUT = 0.03  # The noise must be too small to hide a fall of this much.
CONVERGED = 0.1  # This is a share of the first loss.
BARELY_LEARNT = 0.9
ANNEALED = 0.3  # Below this share of the peak rate, a flat loss is what the schedule asks for.


class Plateau(CurveDetector):
    kind = "plateau"

    def __init__(self, context: Context, curve: BlockMeans) -> None:
        super().__init__(context)
        self._curve = curve
        self._level = 0.0

    def check(self, step: int) -> None:
        curve, context = self._curve, self._context
        if curve.points < MIN_POINTS or step - curve.blocks[0].first_step < MIN_STEPS:
            return
        size = len(curve.blocks) // 3
        *_, middle, last = curve.windows(size)
        error = curve.noise(size) * math.sqrt(2)
        if self.finding:
            if abs(last.mean - self._level) > RULED_OUT:
                self.finding = None
            return
        fall, share = middle.mean - last.mean, math.exp(last.mean - curve.blocks[0].mean)
        annealed = 0 < (context.learning_rate or 0) < ANNEALED * context.peak_learning_rate
        if annealed or context.warm_up_end > middle.first_step or share < CONVERGED:
            return
        if abs(fall) < max(FLAT, error / 2) and fall + 3 * error < RULED_OUT:
            self._level = last.mean
            self.finding = _finding(
                middle.first_step, math.exp(last.mean), underfitting=share > BARELY_LEARNT
            )


def _finding(onset: int, level: float, *, underfitting: bool) -> Finding:
    if underfitting:
        message = Localized(
            f"The loss has stayed near {level:.4g} from the start: the model is underfitting.",
            f"损失从一开始就停留在 {level:.4g} 附近：模型欠拟合。",
        )
        advice = Localized(
            "Check that the optimizer holds the parameters and that the labels match the inputs; "
            "then try a learning rate ten times higher or lower, or a larger model.",
            "确认优化器包含了待训练参数、标签与输入对应；再尝试把学习率调高或调低十倍，或换用更大的模型。",
        )
    else:
        message = Localized(
            f"The loss has stayed near {level:.4g} since step {onset}, which is two thirds of the run so far.",
            f"损失自第 {onset} 步起停留在 {level:.4g} 附近，已占目前训练的三分之二。",
        )
        advice = Localized(
            "Decay the learning rate, or stop and save the GPU time.",
            "衰减学习率，或提前停止以节省 GPU 时间。",
        )
    return Finding("plateau", "warning", onset, message, (advice,))
