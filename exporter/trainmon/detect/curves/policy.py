"""What goes wrong in reinforcement learning of language models, where the loss says nothing."""

import math
from collections import deque
from statistics import fmean, median

from trainmon.detect.curves.context import Context, CurveDetector
from trainmon.detect.curves.rewards import RewardCollapse
from trainmon.detect.curves.stretches import after, leading, sorted_windows
from trainmon.model.finding import Finding, Localized
from trainmon.model.lazy import Array, numpy

ALL_GROUPS = 0.99
EMPTY_POINTS, MAX_EMPTY_POINTS = 24, 200
MEAN_POINTS, MEAN_STEPS = 5, 40  # Fewer points do where they are far apart.
CHANCE = 1e-6  # A streak counts if a healthy run would have one as long with at most this probability.
MEMORY = 0.98  # Old steps are forgotten at this rate, as empty ones grow common once the task is solved.
TRUNCATED, NOT_TRUNCATED = 0.5, 0.3
HIGH_KL, KL_RATIO, KL_POINTS = 1.0, 10, 7


class Streak:
    """Empty steps in a row: those that teach nothing. A healthy run with small batches has many empty steps."""

    def __init__(self, *, of_means: bool) -> None:
        """With `of_means`, a point stands for all the steps since the last."""
        self.onset = 0
        self.too_long = False
        self._of_means = of_means
        self._length = 0
        self._sum, self._count = 1.0, 2.0  # Until more is known, half of the steps are taken to be empty.

    @property
    def share(self) -> float:
        """Return the share of the steps before this streak that were empty."""
        share = self._sum / self._count
        # An estimate from few points may be too low.
        return share + math.sqrt(share * (1 - share) / self._count) / 2 * (self._count > 2)

    def add(self, step: int, empty: float, expected: float = 0.0) -> None:
        """`empty` is a share of the point's groups. Another sign may say that `expected` of the steps are empty."""
        if empty < ALL_GROUPS:
            self._sum = (self._sum + self._length + max(0.0, empty)) * MEMORY
            self._count = (self._count + self._length + 1) * MEMORY
            self._length, self.too_long = 0, False
            return
        self.onset = self.onset if self._length else step
        self._length += 1
        steps = step - self.onset + 1
        needed = min(
            MAX_EMPTY_POINTS, math.log(CHANCE) / math.log(min(ALL_GROUPS, max(self.share, expected)))
        )
        long = self._length >= EMPTY_POINTS or (self._length >= MEAN_POINTS and steps >= MEAN_STEPS)
        self.too_long = long and (steps if self._of_means else self._length) >= needed

    def skim(self, points: int) -> None:
        """Add points that taught something, while there is no streak."""
        kept, limit = MEMORY**points, MEMORY / (1 - MEMORY)
        self._sum, self._count = self._sum * kept, limit + (self._count - limit) * kept

    @property
    def is_open(self) -> bool:
        return self._length > 0


class NoLearning(CurveDetector):
    kind = "no_learning"

    def __init__(self, context: Context, collapse: RewardCollapse) -> None:
        super().__init__(context)
        self.equal_rewards, self.no_gradient = Streak(of_means=True), Streak(of_means=False)
        self._collapse = collapse
        self.last_reward = math.nan
        self._good_points = 0

    def judge(self) -> None:
        if self._collapse.finding or not (self.equal_rewards.too_long or self.no_gradient.too_long):
            # One useful step among many empty ones is no recovery.
            self._good_points += 1
            if self._collapse.finding or self._good_points > 2 * EMPTY_POINTS:
                self.finding = None
            return
        self._good_points = 0
        if self.finding is None:
            self.finding = self._equal() if self.equal_rewards.too_long else self._frozen()

    def _equal(self) -> Finding:
        onset, reward = self.equal_rewards.onset, self.last_reward
        message = Localized(
            f"Since step {onset}, all answers to a prompt get the same reward (the mean is {reward:.3g}), so nothing is learnt.",
            f"自第 {onset} 步起，同一提示的所有回答奖励都相同（均值为 {reward:.3g}），模型学不到任何东西。",
        )
        solved = Localized(
            "If every answer is right, the task is solved: stop, or use harder prompts.",
            "若所有回答都正确，说明任务已被解决：请停止训练，或换用更难的提示。",
        )
        failing = Localized(
            "If no answer is right, check the reward function on a few real ones, and that they are not cut off too early.",
            "若全都不正确，请用几条真实回答检查奖励函数，并确认回答没有在给出结果前被截断。",
        )
        alike = Localized(
            "If the answers are all alike, raise the temperature or the number of generations.",
            "若回答几乎完全相同，请调高采样温度或增加每个提示的生成数量。",
        )
        advice = (solved, failing, alike) if reward > 0 else (failing, alike)
        return Finding("no_learning", "critical", onset, message, advice)

    def _frozen(self) -> Finding:
        onset = self.no_gradient.onset
        message = Localized(
            f"The gradient has been exactly 0 since step {onset}, so the model is not being updated.",
            f"梯度自第 {onset} 步起恒为 0，模型没有得到任何更新。",
        )
        advice = (
            Localized(
                "Check that the trained parameters, such as a LoRA adapter's, have `requires_grad=True`.",
                "确认待训练参数（如 LoRA 适配器）的 `requires_grad` 为 True。",
            ),
            Localized(
                "Check that rewards differ within a group, and that not every answer is masked for being cut off.",
                "确认同组回答的奖励存在差异，且回答没有因被截断而全部被屏蔽。",
            ),
        )
        return Finding("no_learning", "critical", onset, message, advice)


class Truncation(CurveDetector):
    kind = "truncation"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._recent: deque[tuple[int, float]] = deque(maxlen=10)

    def add(self, step: int, share: float) -> None:
        recent = self._recent
        recent.append((step, min(1.0, max(0.0, share))))
        share = fmean(each for _, each in recent)
        enough = len(recent) == recent.maxlen or (len(recent) > 2 and step - recent[0][0] >= 20)
        if share < NOT_TRUNCATED:
            self.finding = None
        elif share > TRUNCATED and enough and not self.finding:
            onset = next(first for first, each in recent if each > TRUNCATED)
            message = Localized(
                f"{share:.0%} of the answers are cut off at the length limit, since step {onset}.",
                f"自第 {onset} 步起，{share:.0%} 的回答因达到长度上限而被截断。",
            )
            advice = (
                Localized(
                    "Raise the limit: `max_completion_length` in TRL and ms-swift, `data.max_response_length` in verl.",
                    "调高长度上限：TRL 和 ms-swift 的 `max_completion_length`，verl 的 `data.max_response_length`。",
                ),
                Localized(
                    "If the answers never end, check the end-of-text token and the chat template.",
                    "若回答始终不结束，请检查结束符（EOS）和对话模板。",
                ),
            )
            self.finding = Finding("truncation", "warning", onset, message, advice)


class KlExplosion(CurveDetector):
    kind = "kl_explosion"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._recent: deque[tuple[int, float]] = deque(maxlen=KL_POINTS)
        self._lowest = math.inf

    def add(self, step: int, kl: float) -> None:
        recent = self._recent
        recent.append((step, kl))
        level = median(each for _, each in recent)  # Single batches are often far higher.
        self._lowest = min(self._lowest, abs(level))
        if level < HIGH_KL / 2:
            self.finding = None
        elif len(recent) > 4 and level > max(HIGH_KL, KL_RATIO * self._lowest) and not self.finding:
            onset = next(first for first, each in recent if each > HIGH_KL)
            message = Localized(
                f"The KL divergence from the reference model has reached {level:.3g}, since step {onset}.",
                f"与参考模型的 KL 散度自第 {onset} 步起升至 {level:.3g}。",
            )
            penalty = Localized(
                "Raise the KL penalty (`beta` in TRL, `kl_loss_coef` in verl), and read some answers for gibberish.",
                "加大 KL 惩罚（TRL 的 `beta`，verl 的 `kl_loss_coef`），并查看回答是否已变成乱码。",
            )
            self.finding = Finding(
                "kl_explosion", "warning", onset, message, (self._context.lower_the_rate(), penalty)
            )

    def calm(self, values: Array) -> int:
        if self.finding or len(self._recent) < KL_POINTS:
            return 0
        known = after((each for _, each in self._recent), values)
        limit = max(HIGH_KL, KL_RATIO * min(self._lowest, float(known.min())))
        return max(0, leading(known <= limit) - KL_POINTS)

    def skim(self, steps: Array, values: Array) -> None:
        known = after((each for _, each in self._recent), values)[1:]
        # A median is lower than the lowest so far only if most of its window is.
        lower = numpy.convolve(known < self._lowest, numpy.ones(KL_POINTS), "valid") > KL_POINTS / 2
        levels = sorted_windows(known, KL_POINTS, lower)[:, KL_POINTS // 2]
        self._lowest = float(abs(levels).min(initial=self._lowest))
        self._recent.extend(zip(steps[-KL_POINTS:].tolist(), values[-KL_POINTS:].tolist(), strict=True))


class Policy:
    def __init__(self, context: Context) -> None:
        self._collapse = RewardCollapse(context)
        self._no_learning = NoLearning(context, self._collapse)
        self._truncation, self._kl = Truncation(context), KlExplosion(context)
        self.detectors = [self._collapse, self._no_learning, self._truncation, self._kl]
        self._knows_share = False

    def add(self, role: str, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        no_learning = self._no_learning
        self._collapse.of_language_model |= role not in ("reward", "grad_norm")
        if role == "reward":
            self._collapse.add(step, value)
            no_learning.last_reward = value
            no_learning.judge()
        elif role == "grad_norm":
            no_learning.no_gradient.add(step, value == 0, no_learning.equal_rewards.share)
        elif role == "equal_rewards":
            self._knows_share = True
            no_learning.equal_rewards.add(step, value)
        elif role == "reward_spread" and not self._knows_share:
            no_learning.equal_rewards.add(step, value == 0)
        elif role == "answer_length":
            self._collapse.add_length(value)
        elif role == "truncated":
            self._truncation.add(step, value)
        elif role == "kl":
            self._kl.add(step, value)

    def calm(self, role: str, values: Array) -> int:
        """Only long runs need this, and those log few of the roles."""
        no_learning = self._no_learning
        if no_learning.finding or no_learning.equal_rewards.too_long or no_learning.no_gradient.is_open:
            return 0
        if role == "grad_norm":
            return leading(values != 0)
        return (
            self._collapse.calm(values) if role == "reward" else self._kl.calm(values) if role == "kl" else 0
        )

    def skim(self, role: str, steps: Array, _times: Array, values: Array) -> None:
        if role == "reward":
            self._collapse.skim(steps, values)
            self._no_learning.last_reward = float(values[-1])
        elif role == "grad_norm":
            self._no_learning.no_gradient.skim(len(values))
        else:
            self._kl.skim(steps, values)
