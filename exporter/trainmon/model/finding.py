"""Something noticed in a run."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal[
    "spike",
    "divergence",
    "non_finite",
    "collapse",
    "plateau",
    "overfitting",
    "gradient_explosion",
    "gradient_vanishing",
    "reward_collapse",
    "no_learning",
    "truncation",
    "kl_explosion",
    "stall",
    "slowdown",
    "data_wait",
    "straggler",
    "gpu_unused",
    "memory_growth",
    "disk_filling",
    "shared_logdir",
    "guard",
    "custom",
    "failure",
]
Severity = Literal["warning", "critical"]

GATHER_SECONDS = 5.0  # A message waits this long, so that related events can share it.


class Localized(NamedTuple):
    """Words for a person, in both languages."""

    en: str
    zh: str

    def in_language(self, language: str) -> str:
        return self.zh if language == "zh" else self.en

    def format(self, *values: object) -> "Localized":
        return Localized(self.en.format(*values), self.zh.format(*values))


class KindInfo(NamedTuple):
    title: Localized
    # A lasting kind concerns the trained model, so it still counts for a run's health after the end.
    lasting: bool = True


KINDS: dict[Kind, KindInfo] = {
    "spike": KindInfo(Localized("Loss spike", "损失尖峰")),
    "divergence": KindInfo(Localized("Divergence", "损失发散")),
    "non_finite": KindInfo(Localized("NaN or Inf", "NaN 或 Inf")),
    "collapse": KindInfo(Localized("Loss collapse", "损失归零")),
    "plateau": KindInfo(Localized("Plateau", "损失不再下降")),
    "overfitting": KindInfo(Localized("Overfitting", "过拟合")),
    "gradient_explosion": KindInfo(Localized("Exploding gradient", "梯度爆炸")),
    "gradient_vanishing": KindInfo(Localized("Vanishing gradient", "梯度消失")),
    "reward_collapse": KindInfo(Localized("Reward collapse", "奖励崩塌")),
    "no_learning": KindInfo(Localized("No learning signal", "没有学习信号")),
    "truncation": KindInfo(Localized("Truncated answers", "回答被截断")),
    "kl_explosion": KindInfo(Localized("KL explosion", "KL 散度爆炸")),
    "stall": KindInfo(Localized("Stall", "训练卡住")),
    "slowdown": KindInfo(Localized("Slowdown", "速度变慢"), lasting=False),
    "data_wait": KindInfo(Localized("Waiting for data", "等待数据"), lasting=False),
    "straggler": KindInfo(Localized("Slow rank", "慢 rank"), lasting=False),
    "gpu_unused": KindInfo(Localized("GPU not used", "未使用 GPU"), lasting=False),
    "memory_growth": KindInfo(Localized("Memory growth", "内存增长"), lasting=False),
    "disk_filling": KindInfo(Localized("Disk filling", "磁盘将满"), lasting=False),
    "shared_logdir": KindInfo(Localized("Shared directory", "目录冲突"), lasting=False),
    "guard": KindInfo(Localized("Memory guard", "显存保护"), lasting=False),
    "custom": KindInfo(Localized("Message from the trainer", "训练代码的消息"), lasting=False),
    "failure": KindInfo(Localized("Failure", "训练失败")),
}


def join(*texts: Localized | None) -> Localized:
    """Join sentences into one text."""
    return Localized(" ".join(text.en for text in texts if text), "".join(text.zh for text in texts if text))


@dataclass(frozen=True)
class Finding:
    kind: Kind
    severity: Severity
    step: int | None  # This is the step of the onset.
    message: Localized
    advice: tuple[Localized, ...] = ()
    evidence: str = ""  # This is a line of the job's own output, or its stacks.
    action: Localized | None = None  # This says what was done about it automatically.
    # The note is added to the message, unless the signs from other nodes overrule it.
    local_note: Localized | None = None
    # The checkpoint that the first advice points to. The advice is reworded once the saved steps are known.
    checkpoint: tuple[Literal["at", "before"], int] | None = None
    saved_work: Localized | None = None  # A failure names the checkpoint that was the newest then.
