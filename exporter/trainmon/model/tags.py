"""What tags mean, worked out from their words so that frameworks we have never seen mostly work."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from trainmon.model.secrets import SECRET_METRIC

# The last value of each of these is exported as it was logged.
PLAIN_ROLES = ("loss", "eval_loss", "accuracy", "eval_accuracy", "learning_rate", "grad_norm", "epoch")
ROLES = (
    *PLAIN_ROLES,
    "epoch_progress",
    "samples_per_second",
    "tokens_per_second",
    "samples_total",
    "tokens_total",
    "reward",
    "score",
)
# The names in TRL, verl, OpenRLHF and ms-swift, the best first. They are matched exactly, since "clip ratio" has two
# meanings.
POLICY_TAGS = {
    "reward": "critic/score/mean reward rollout/reward_mean critic/rewards/mean objective/scores ppo/mean_scores "
    "env/reward_mean rollout/ep_rew_mean charts/episodic_return",
    "equal_rewards": "frac_reward_zero_std",
    "reward_spread": "group_reward_std critic/advantages/max reward_std rollout/reward_std",
    "kl": "kl actor/kl_loss actor/reward_kl_penalty critic/kl",
    "answer_length": "completions/mean_length completion_length response_length/mean response_length "
    "rollout/response_length_mean",
    "truncated": "completions/clipped_ratio response_length/clip_ratio rollout/truncated_rate response_clip_ratio",
}
# These are MMEngine's, Detectron2's, timm's, Paddle's, torchtitan's, nanoGPT's and verl's.
TIMING_TAGS = {
    "data_seconds": "data_time Data data reader_cost avg_reader_cost",
    "step_seconds": "batch_time time Time batch_cost avg_batch_cost",
    "data_percent": "time_metrics/data_loading(%)",
    "mfu": "mfu mfu(%) bf16_mfu perf/mfu/actor",
}
_EXACT = {
    tag: (role, rank)
    for role, tags in (POLICY_TAGS | TIMING_TAGS).items()
    for rank, tag in enumerate(tags.split())
}

# Each known word maps to its other spellings.
_SPELLINGS = {
    "loss": "losses 损失函数 损失",
    "accuracy": "acc accuracies 准确率 正确率 准确度 精度",
    "lr": "lrs 学习率 学习速率",
    "grad": "grads gradient gradients 梯度",
    "norm": "norms 范数 模长",
    "epoch": "epochs 轮次 轮数 每轮 轮 周期",
    "step": "steps batch batches minibatch inner iter iters iteration iterations 批次 每步 迭代 步",
    "train": "training trn tr 训练集 训练",
    "val": "valid validation validate eval evaluation evaluate evaluating validating dev cv 验证集 验证 评估",
    "test": "testing predict 测试集 测试",
    "total": "tot combined overall all global 总计 总体 总",
    "mean": "avg average reduced running smooth smoothed ema 平均",
    "samples": "sample images image imgs img examples 样本数 样本 图片",
    "tokens": "token tok toks 词元数 词元",
    "second": "sec secs s 每秒 秒",
    "seen": "consumed processed trained cumulative 累计 已处理",
    "progress": "进度",
    "scale": "scaler scaling 缩放",
    "weight": "weights 权重",
    "best": "最佳 最优",
    "max": "最大",
    "min": "最小",
    # These say nothing about which quantity it is.
    "": "metric metrics scalar scalars summary summaries stats charts data log logs info misc current per "
    "lm input n num of optim optimizer trainer throughput speed 当前 值 吞吐量 吞吐 速度",
}
_WORD = {spelling: word for word, others in _SPELLINGS.items() for spelling in (word, *others.split())}
_CHINESE = re.compile("|".join(sorted((s for s in _WORD if not s.isascii()), key=len, reverse=True)))
_PHRASES = (
    (re.compile(r"\blearn(ing)? ?rates?\b"), "lr"),
    (re.compile(r"\b(g|grad)norm\b"), "grad norm"),
    (re.compile(r"\b(train|val|valid|eval|test|total|avg)(loss|acc)\b"), r"\1 \2"),
    (re.compile(r"每秒 (\S+)"), r"\1 second"),
    (re.compile(r"^metrics (?=accuracy top)"), "val "),  # Ultralytics names it this way.
    (re.compile(r"^l (?=total|[gd] )"), "loss "),  # BasicSR and its forks write `l_g_pix` and `l_pix`.
    (re.compile(r"^l (?=[a-z]{3})"), "loss l"),
    (re.compile(r"\btps\b"), "tokens second"),
    (re.compile(r"\bips\b"), "samples second"),
    (re.compile(r"\b(l 2|2 0)\b(?=.*norm)|(?<=norm )(l )?2\b"), ""),  # L2 is the default norm.
    (re.compile(r"^(?!.*acc)(val|eval|test) top 1$"), r"\1 accuracy"),  # timm names it this way.
    (re.compile(r"\btop 1\b|(?<=acc )1\b"), ""),  # Top-1 is the default accuracy.
    (re.compile(r"\bprogress or epoch\b"), "epoch"),
)
# A tag with one of these is about a quantity, and is not its current value.
_NOT_CURRENT = re.compile(
    "scale|ppl|perplexity|max|min|std|var|best|hparams?|hp|weight|coeff?|lambda|factor|ratio|decay|delta|"
    "time|count|threshold|clip|histogram|hist|skipped|nan|final|size|packets?|profit|pnl"
)
# Such a loss is added to the main one, so it is not the loss even when no other has that name.
_SIDE_TERMS = frozenset({"aux", "auxiliary", "z", "router", "balancing", "regularization", "penalty", "辅助"})
_ADVERSARIAL = frozenset(
    {
        "reward",
        "rewards",
        "rew",
        "episode",
        "episodic",
        "advantage",
        "advantages",
        "rollout",
        "actor",
        "critic",
    }
    | {"policy", "td", "discriminator", "disc", "gan", "adversarial", "奖励", "判别器"}
)
_QUALIFIERS = frozenset({"train", "val", "test", "total", "mean", "step", "epoch"})
MEAN = " (mean)"  # A printed value with this ending is a running mean.
SUMMARY = " (summary)"  # A tag with this ending sums up other printed values, so it has no role.
SUM = " (sum)"  # trainmon has added up the parts of this loss. A logged whole loss is preferred.
CHOSEN = (-1,)  # A tag that the user has named gets this rank.


class Candidate(NamedTuple):
    role: str
    unknown: frozenset[str]  # These words narrow the tag, as `box` does in `box_loss`.
    rank: tuple[int, ...]  # The lowest wins among tags with the same unknown words.


def trainer_tag(key: str) -> str:
    """Name a key of Hugging Face's Trainer as its event files do."""
    side, _, rest = key.partition("_")
    return f"{side}/{rest}" if side in ("eval", "test") and rest else f"train/{key}"


def words_of(tag: str) -> list[str]:
    text = unicodedata.normalize("NFKC", tag)
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    text = _CHINESE.sub(r" \g<0> ", text)
    text = " ".join(re.findall(r"[a-z]+|\d+|[^\W\d_a-z]+", text))
    for phrase, meaning in _PHRASES:
        text = phrase.sub(meaning, text)
    return [known for word in text.split() if (known := _WORD.get(word, word))]


@lru_cache(maxsize=8192)
def is_evaluation(tag: str) -> bool:
    return not {"val", "test"}.isdisjoint(words_of(tag))


@lru_cache(maxsize=8192)
def is_reward(tag: str) -> bool:
    return not {"reward", "rewards", "rew", "奖励"}.isdisjoint(words_of(tag))


@lru_cache(maxsize=8192)
def is_adversarial(tag: str) -> bool:
    """Return whether the tag marks reinforcement learning or a GAN, whose losses need not fall."""
    words = set(words_of(tag))
    # Preference training logs rewards too, but its loss is an ordinary one.
    return bool(words & _ADVERSARIAL) and not words & {"chosen", "rejected", "margins", "accuracy"}


@lru_cache(maxsize=8192)
def candidate(tag: str) -> Candidate | None:
    """Return the role that a tag could have."""
    if tag.endswith(SUMMARY):
        return None
    if tag.endswith(SUM):
        return Candidate("loss", frozenset(), (2,))
    if known := _EXACT.get(tag.removeprefix("train/")):
        return Candidate(known[0], frozenset(), (known[1],))
    if re.search(r"rewards/.+(?:/mean|/std|reward)$", tag):  # One reward function may be called accuracy.
        return None
    in_order, leaf = words_of(tag), words_of(tag.rpartition("/")[2])
    if "loss" not in leaf and not {"lr", "accuracy"}.isdisjoint(leaf):
        in_order = [word for word in in_order if word != "loss"]  # `Loss/learning_rate` has it as a heading.
    if in_order == ["actor", "pg", "loss"]:  # verl's policy loss stands for its several.
        in_order = ["mean", "loss"]
    words = frozenset(in_order)
    if any(map(_NOT_CURRENT.fullmatch, words)) or {"vs", "samples"} <= words:
        return None
    evaluation = bool(words & {"val", "test"})
    subject = _subject(in_order, evaluation)
    if subject is None:
        return None
    role, own_words = subject
    # Training is best seen at every step, evaluation over the whole set.
    coarse = "step" in words and "epoch" not in words if evaluation else "epoch" in words
    rank = ("test" in words, coarse, "total" not in words, "mean" in words, ("train" in words) == evaluation)
    if evaluation and "train" in words:  # The training set may be one of several that are evaluated.
        rank = (True, True, *rank[2:])
    return Candidate(
        role,
        words - own_words - _QUALIFIERS - {"vs"},
        (*rank, len(in_order), len(re.findall(r"[^\W_]+", tag))),
    )


def _subject(in_order: list[str], evaluation: bool) -> tuple[str, set[str]] | None:
    words = set(in_order)
    side = "eval_" if evaluation else ""
    if {"grad", "norm"} <= words:
        return None if evaluation else ("grad_norm", {"grad", "norm"})
    if "grad" in words:
        return None  # `grad_acc` means accumulation.
    if "loss" in words:
        return None if words & _SIDE_TERMS else (side + "loss", {"loss", "samples"})
    if words - {"train", "mean", "episode", "step"} in ({"reward"}, {"奖励"}):
        return "reward", words
    if "accuracy" in words:
        return side + "accuracy", {"accuracy"}
    if evaluation:
        return None
    if "lr" in words:
        return "learning_rate", {"lr", "samples"}
    # A count or a rate with any further word (per GPU, in billions) is on a scale that we cannot know.
    words -= {"train"}
    for unit in ("samples", "tokens"):
        if words - {"step", "mean", "total", "interval", "perf"} == {unit, "second"}:
            inverted = in_order.index("second") < in_order.index(unit)  # `sec/img` is an example.
            return None if inverted else (f"{unit}_per_second", words)
        if words in ({unit, "seen"}, {unit, "total"}, {unit, "seen", "total"}):
            return f"{unit}_total", words
    if words == {"epoch"}:
        return "epoch", words
    return ("epoch_progress", words) if words == {"epoch", "progress"} else None


@dataclass(frozen=True)
class TagRules:
    """The user's choices of tags, as glob patterns."""

    roles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def parse(cls, choices: Iterable[str]) -> "TagRules":
        """Read `ROLE=GLOB`, `include=GLOB` and `exclude=GLOB`."""
        globs: dict[str, tuple[str, ...]] = {}
        for choice in choices:
            role, _, glob = choice.partition("=")
            globs[role] = (*globs.get(role, ()), glob)
        include, exclude = globs.pop("include", ()), globs.pop("exclude", ())
        return cls(globs, include, exclude)

    def allows(self, tag: str) -> bool:
        return not (_matches(tag, self.exclude) or SECRET_METRIC.search(tag))

    def exports(self, tag: str) -> bool:
        return not self.include or _matches(tag, self.include)

    def candidate(self, tag: str) -> Candidate | None:
        # The score is chosen apart, so that its tag keeps any other role.
        for role, patterns in self.roles.items():
            if role != "score" and _matches(tag, patterns):
                return Candidate(role, frozenset(), CHOSEN)
        return candidate(tag)


def _matches(tag: str, patterns: Iterable[str]) -> bool:
    return any(tag == pattern or fnmatchcase(tag, pattern) for pattern in patterns)


def contenders(candidates: Mapping[str, Candidate]) -> list[str]:
    """Return the best tags for one role. More than one means that the role is ambiguous."""
    fewest = min((each.unknown for each in candidates.values()), key=len)
    if not all(fewest <= each.unknown for each in candidates.values()):
        return sorted(candidates)
    plainest = {tag: each.rank for tag, each in candidates.items() if each.unknown == fewest}
    best = min(plainest.values())
    return sorted(tag for tag, rank in plainest.items() if rank == best)
