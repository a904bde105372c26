"""Gradients that explode or vanish, seen in their norm or in a layer's histograms."""

import math
from collections import deque

from trainmon.detect.curves.context import CLIP, RECOVERY_POINTS, USE_BF16, Context, CurveDetector
from trainmon.detect.curves.stretches import after, leading, sorted_windows
from trainmon.model.finding import Finding, Kind, Localized
from trainmon.model.lazy import Array
from trainmon.model.point import Point, Spread
from trainmon.model.tags import words_of

USUAL_POINTS = 100
SUDDEN_RATIO = 10  # This is against the recent baseline.
GRADUAL_RATIO = 100  # This is against the opening baseline.
HIGH_IN_TEN = 3
# A loss scaler overflows on purpose: for its first steps, and whenever it tries a larger scale.
OVERFLOW_POINTS, OVERFLOW_STEPS = 5, 50
TINY, TINY_RATIO = 1e-7, 1e-5
CONVERGED = 0.1  # Below this share of the opening loss, small gradients are expected.

FAULTS: tuple[Kind, ...] = ("gradient_explosion", "gradient_vanishing")
WHOLE_MODEL = ""
VANISHING_ADVICE = (
    Localized(
        "Look for saturated or dead activations, and for a `detach` or frozen layers by mistake.",
        "检查激活函数是否饱和或失活，以及是否误用了 `detach` 或冻结了某些层。",
    ),
    Localized(
        "Add residual connections or normalisation, and in fp16 use loss scaling.",
        "加入残差连接或归一化层；使用 fp16 时请启用损失缩放。",
    ),
)


class GradientBaseline:
    """The usual size of one series of gradients. Histograms come seldom, so they need fewer points for a finding."""

    def __init__(self, opening_points: int, tiny_points: int) -> None:
        self.usual = 0.0
        self.onset = 0
        self._opening_points, self._tiny_points = opening_points, tiny_points
        self._opening: float | None = None
        self._sizes: deque[float] = deque(maxlen=USUAL_POINTS)
        self._high: deque[int | None] = deque(maxlen=10)  # A point that was high holds its step.
        self._odd = (0, 0)  # It has been tiny or not finite since this step, for this many points.
        self._count = 0

    def add(self, step: int, size: float) -> Kind | None:
        """Return what is wrong at this point, if anything."""
        tiny = size < max(TINY, TINY_RATIO * (self._opening or 0))
        if tiny or not math.isfinite(size):
            since, points = self._odd = (self._odd[0] if self._odd[1] else step, self._odd[1] + 1)
            self.onset = since
            if tiny:
                return "gradient_vanishing" if points >= self._tiny_points else None
            return (
                "gradient_explosion" if points >= OVERFLOW_POINTS and step - since >= OVERFLOW_STEPS else None
            )
        self._odd = (0, 0)
        high = self._opening is not None and size > min(
            SUDDEN_RATIO * self.usual, GRADUAL_RATIO * self._opening
        )
        self._high.append(step if high else None)
        if not high:
            self._learn(size)
        steps = [each for each in self._high if each is not None]
        self.onset = steps[0] if steps else step
        return "gradient_explosion" if len(steps) >= HIGH_IN_TEN else None

    def calm(self, sizes: Array) -> int:
        if (
            not self._opening
            or len(self._sizes) < USUAL_POINTS
            or any(each is not None for each in self._high)
        ):
            return 0
        usual = min(self.usual, sizes.min(), min(self._sizes))
        if sizes.max() > SUDDEN_RATIO * usual:  # That rough bound is too low.
            usual = min(self.usual, self._usuals(sizes).min(initial=math.inf))
        limit = min(SUDDEN_RATIO * usual, GRADUAL_RATIO * self._opening)
        return leading((sizes >= max(TINY, TINY_RATIO * self._opening)) & (sizes <= limit))

    def skim(self, sizes: Array) -> None:
        self._count += len(sizes[: -2 * USUAL_POINTS])
        self._sizes.extend(sizes[: -2 * USUAL_POINTS][-USUAL_POINTS:].tolist())
        last = sizes[-2 * USUAL_POINTS :]
        if len(usuals := self._usuals(last)):
            self.usual = max(float(usuals[-1]), (self._opening or 0) / 100)
        self._sizes.extend(last.tolist())
        self._count += len(last)
        self._odd = (0, 0)

    def _usuals(self, sizes: Array) -> Array:
        """Return the baselines that `_learn` would come to."""
        every = self._opening_points
        due = slice(every - self._count % every, None, every)
        return sorted_windows(after(self._sizes, sizes), USUAL_POINTS, due)[:, USUAL_POINTS * 9 // 10]

    @property
    def odd_points(self) -> int:
        return self._odd[1]

    def _learn(self, size: float) -> None:
        self._sizes.append(size)
        self._count += 1
        if self._count % self._opening_points == 0:
            # The baseline is near the top, since many batches may have next to no gradient.
            self.usual = sorted(self._sizes)[len(self._sizes) * 9 // 10]
            self._opening = self._opening or self.usual
            self.usual = max(self.usual, self._opening / 100)


class GradientFault(CurveDetector):
    """One kind of fault, which lasts while any layer has it."""

    def __init__(self, context: Context, kind: Kind) -> None:
        super().__init__(context)
        self.kind = kind
        self.calm_points: dict[str, int] = {}  # Each faulty tag counts its points since the fault.


class Gradients:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._learns_anyway = False
        self._baselines: dict[str, GradientBaseline] = {}
        self.faults = [GradientFault(context, kind) for kind in FAULTS]

    def add_norm(self, step: int, norm: float) -> None:
        if WHOLE_MODEL not in self._baselines:
            self._baselines[WHOLE_MODEL] = GradientBaseline(opening_points=10, tiny_points=20)
        self._judge(WHOLE_MODEL, step, norm)

    def calm(self, norms: Array) -> int:
        troubled = any(WHOLE_MODEL in fault.calm_points for fault in self.faults)
        return (
            0 if troubled or WHOLE_MODEL not in self._baselines else self._baselines[WHOLE_MODEL].calm(norms)
        )

    def skim(self, norms: Array) -> None:
        self._baselines[WHOLE_MODEL].skim(norms)

    def add_histogram(self, tag: str, step: int, spread: Spread) -> None:
        size = math.hypot(spread.mean, spread.std)
        if tag not in self._baselines:
            words = words_of(tag)
            # A bias before a normalisation has no gradient in a healthy model, nor has a frozen layer.
            if "grad" not in words or "bias" in words or size == 0:
                return
            self._baselines[tag] = GradientBaseline(opening_points=3, tiny_points=3)
        self._judge(tag, step, size)

    def _judge(self, tag: str, step: int, size: float) -> None:
        context, baseline = self._context, self._baselines[tag]
        found = baseline.add(step, size)
        converged = context.loss is not None and context.loss < CONVERGED * context.opening_loss
        if found == "gradient_vanishing" and (converged or not context.meant_to_fall):
            found = None
        # A mean of norms is NaN if the loss scaler overflowed once in it. Then the loss still falls.
        if found and not math.isfinite(size) and context.loss and tag == WHOLE_MODEL:
            self._learns_anyway |= bool(falling := context.is_falling(baseline.odd_points))
            found = None if self._learns_anyway or falling is None else found
        for fault in self.faults:
            if fault.kind == found:
                fault.finding = fault.finding or self._finding(fault.kind, tag, baseline, size)
                fault.calm_points[tag] = 0
            elif tag in fault.calm_points:
                fault.calm_points[tag] += 1
                if fault.calm_points[tag] == RECOVERY_POINTS:
                    del fault.calm_points[tag]
                if not fault.calm_points:
                    fault.finding = None

    def _finding(self, kind: Kind, tag: str, baseline: GradientBaseline, size: float) -> Finding:
        en, zh = (f"The gradient in {tag}", f"{tag} 的梯度") if tag else ("The gradient norm", "梯度范数")
        usual = f"{baseline.usual:.3g}" if baseline.usual else ""
        advice: tuple[Localized, ...]
        if kind == "gradient_vanishing":
            verbs, advice = ("fallen to", "降至"), VANISHING_ADVICE
        else:
            verbs, advice = ("reached", "达到"), (CLIP, self._context.lower_the_rate(), USE_BF16)
        message = Localized(
            f"{en} has {verbs[0]} {size:.3g} since step {baseline.onset}{usual and f'; it was about {usual}'}.",
            f"{zh}自第 {baseline.onset} 步起{verbs[1]} {size:.3g}{usual and f'，此前约为 {usual}'}。",
        )
        return Finding(kind, "warning", baseline.onset, message, advice)


def last_gradient_finding(norm: Point | None) -> Finding | None:
    """Judge a finished run's last gradient norm. A loss scaler overflows too rarely to be likely just there."""
    if norm is None or math.isfinite(norm.value) or norm.step <= OVERFLOW_STEPS:
        return None
    message = Localized(
        f"The last gradient norm, at step {norm.step}, is {norm.value}, so the weights are probably NaN.",
        f"最后一次记录的梯度范数（第 {norm.step} 步）为 {norm.value}，权重很可能已是 NaN。",
    )
    check = Localized(
        "Check the saved weights with `torch.isfinite`.", "用 `torch.isfinite` 检查已保存的权重。"
    )
    return Finding("non_finite", "critical", norm.step, message, (check, CLIP, USE_BF16))
