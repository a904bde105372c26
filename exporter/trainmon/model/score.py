"""A run's headline metric: which tag it is, and which way is better."""

import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from trainmon.model.run import Mode, Plan
from trainmon.model.tags import SUMMARY, is_evaluation, trainer_tag, words_of

_LOWER_IS_BETTER = frozenset(
    {
        "loss",
        "error",
        "err",
        "wer",
        "cer",
        "ter",
        "eer",
        "mse",
        "rmse",
        "mae",
        "mape",
        "nll",
        "ppl",
        "perplexity",
    }
    | {"fid", "lpips", "bpb", "bpc", "distance", "误差"}
)
# Frameworks keep their best checkpoint by these: Ultralytics, MMEngine, Detectron2, timm, verl and TRL.
_OWN_SCORES = [
    re.compile(each)
    for each in (
        r"metrics/mAP(?:50-95(?:\(B\))?|_0\.5:0\.95)",
        r"(?:\w+/)?coco/bbox_mAP|bbox/AP|(?:val/)?mIoU",
        r"(?i)(?:eval|val)[_/](?:accuracy/)?top_?1|metrics/accuracy_top1|accuracy/top1",
        r"val-core/.+/mean@\d+|val/test_score/.+|eval/reward",
    )
]


class Score(NamedTuple):
    tag: str
    mode: Mode


def usual_mode(tag: str) -> Mode:
    return "max" if _LOWER_IS_BETTER.isdisjoint(words_of(tag)) else "min"


@lru_cache(maxsize=8192)
def may_be_score(tag: str) -> bool:
    return not tag.endswith(SUMMARY) and (
        is_evaluation(tag) or any(each.fullmatch(tag) for each in _OWN_SCORES)
    )


def wanted_scores(globs: Iterable[str], plan: Plan) -> Iterator[tuple[str, Mode | None]]:
    """Yield what the user and the framework's settings ask for, in that order."""
    if plan.score:
        yield plan.score, plan.mode
    yield from ((glob, None) for glob in globs)
    if (key := plan.config.get("metric_for_best_model")) and isinstance(key, str):
        modes: dict[str, Mode] = {"true": "max", "false": "min"}
        tag = trainer_tag(key if key.startswith("eval_") else f"eval_{key}")
        yield tag, modes.get(str(plan.config.get("greater_is_better")).lower())


def chosen_score(wanted: Iterable[tuple[str, Mode | None]], tags: Collection[str]) -> Score | None:
    """A name matches however its words are joined, so `eval_f1` finds `eval/f1`."""
    for name, mode in wanted:
        found = (
            [name]
            if name in tags
            else [tag for tag in tags if fnmatchcase(tag, name) or words_of(tag) == words_of(name)]
        )
        if len(found) == 1:
            return Score(found[0], mode or usual_mode(found[0]))
    for pattern in _OWN_SCORES:
        if len(found := [*filter(pattern.fullmatch, tags)]) == 1:
            return Score(found[0], "max")
    return None
