"""A loss that is no longer a loss: not finite, or stuck at zero."""

import math
from collections import deque
from statistics import median

from trainmon.detect.curves.context import (
    CLIP,
    RECOVERY_POINTS,
    USE_BF16,
    Context,
    CurveDetector,
    resume_before,
)
from trainmon.detect.curves.stretches import leading
from trainmon.model.finding import Finding, Localized
from trainmon.model.lazy import Array

LASTING_POINTS = 3  # One bad batch may do no harm, as when a loss scaler skips its step.
ZEROS = 5
ZEROS_WITH_NAN_GRADIENT = 3
ZEROS_WITH_NO_GRADIENT = 30
VISIBLE_LOSS = 0.005  # From below this, a loss may only have been rounded to zero.

CHECK_BATCH = Localized(
    "Check that batch for NaN inputs or labels that are all masked, and the loss for log(0) or a division by zero.",
    "检查该批数据是否含 NaN 或标签全被屏蔽，以及损失中是否有 log(0) 或除零。",
)


class NonFinite(CurveDetector):
    kind = "non_finite"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._finite_points: int | None = None  # They are counted from the last bad training loss.
        self._in_a_row = 0

    def add(self, step: int, loss: float, rank: int | None = None) -> None:
        if math.isfinite(loss):
            if self._finite_points is not None:
                self._in_a_row, self.tentative = 0, True
                self._finite_points += 1
                if self._finite_points == RECOVERY_POINTS:
                    self._finite_points = self.finding = None
            return
        if self._finite_points is None:
            before = self._context.loss
            en, zh = (f" on rank {rank}", f"（rank {rank}）") if rank else ("", "")
            message = Localized(
                f"The loss is {loss} at step {step}{en}"
                + ("." if before is None else f"; it was {before:.4g}."),
                f"第 {step} 步的损失为 {loss}{zh}" + ("。" if before is None else f"，此前为 {before:.4g}。"),
            )
            advice = (resume_before(step), self._context.lower_the_rate(), USE_BF16, CHECK_BATCH)
            self.finding = Finding(
                "non_finite", "critical", step, message, advice, checkpoint=("before", step)
            )
        self._finite_points, self._in_a_row = 0, self._in_a_row + 1
        self.tentative = self._in_a_row < LASTING_POINTS

    def calm(self, losses: Array) -> int:
        return len(losses) if self._finite_points is None else 0

    def add_evaluation(self, step: int, loss: float) -> None:
        """A NaN evaluation is only a warning: one empty batch causes it, and does the model no harm."""
        if self._finite_points is not None:
            return
        if math.isfinite(loss):
            self.finding = None
        elif self.finding is None:
            message = Localized(
                f"The evaluation loss is {loss} at step {step}.", f"第 {step} 步的验证损失为 {loss}。"
            )
            self.finding = Finding("non_finite", "warning", step, message, (CHECK_BATCH, USE_BF16))


class Collapse(CurveDetector):
    kind = "collapse"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: deque[float] = deque(maxlen=ZEROS)
        self._onset = 0
        self._zeros = 0
        self._longest_harmless = 0

    def add(self, step: int, loss: float) -> None:
        if loss != 0:
            self._longest_harmless = max(self._longest_harmless, self._zeros)
            self._zeros, self.finding = 0, None
            self._before.append(loss)
            return
        self._onset = self._onset if self._zeros else step
        self._zeros += 1
        if not self.finding and self._zeros >= self._zeros_needed():
            self.finding = self._finding()

    def calm(self, losses: Array) -> int:
        return 0 if self._zeros else leading(losses != 0)

    def skim(self, losses: Array) -> None:
        self._before.extend(losses[-ZEROS:].tolist())

    def _zeros_needed(self) -> float:
        context = self._context
        if context.grad_norm is not None and not math.isfinite(context.grad_norm):
            return max(ZEROS_WITH_NAN_GRADIENT, 3 * self._longest_harmless)
        if not self._before:  # GRPO starts at zero too, but has a gradient.
            return (
                ZEROS_WITH_NO_GRADIENT
                if context.grad_norm == 0 and not (context.gradients_flowed or context.is_policy)
                else math.inf
            )
        if not context.meant_to_fall or median(self._before) < VISIBLE_LOSS:
            return math.inf
        return max(ZEROS, 10 * self._longest_harmless)  # A hinge loss is often zero.

    def _finding(self) -> Finding:
        was = f"{median(self._before):.4g}" if self._before else ""
        message = Localized(
            f"The loss has been exactly 0 since step {self._onset}{was and f'; it was {was}'}. "
            "This is how Hugging Face's Trainer logs NaN.",
            f"损失自第 {self._onset} 步起恒为 0{was and f'，此前为 {was}'}。Hugging Face Trainer 会把 NaN 记为 0。",
        )
        labels = Localized(
            "If the gradient norm is finite, check that the labels are not all masked, truncated away or part of the input.",
            "若梯度范数正常，请检查标签是否全被屏蔽、被截断，或泄漏到了输入中。",
        )
        advice = (resume_before(self._onset), USE_BF16, self._context.lower_the_rate(), CLIP, labels)
        return Finding(
            "collapse", "critical", self._onset, message, advice, checkpoint=("before", self._onset)
        )
