"""A loss that is logged only in parts, such as `box_loss` and `cls_loss`, is their sum."""

import math
from collections.abc import Sequence

from trainmon.model.point import Series
from trainmon.model.tags import SUM, candidate, contenders, is_adversarial

ROUNDING = 1e-3
# Losses with these words, such as `g_loss` and `d_loss`, are each whole and must not be added up.
_SEPARATE = frozenset(
    # They belong to different networks,
    {"g", "d", "gen", "generator", "dis", "model", "teacher", "student", "baseline"}
    | {"value", "q", "qf", "vf", "pi"}  # or to the networks of one agent,
    | {"rank", "fold", "stage", "phase", "trial", "seed", "adam", "adamw", "sgd"}  # or to two trainings,
    | {"t", "v", "mae", "rmse"}  # or to two sets of data, or they are two measures of one error.
)


class LossParts:
    """Sums the parts that one writer logs."""

    def __init__(self) -> None:
        self._losses: dict[str, Series] = {}  # Each loss tag has its last point.
        self._is_adversarial = False
        self._summed: int | None = None  # This is the last step that has had its sum.

    def sum_of(self, batch: Sequence[Series]) -> list[Series]:
        """A step counts once every part has come, so that a batch which ends between two gives no low value."""
        new = {each.tag: each for each in batch if (found := candidate(each.tag)) and found.role == "loss"}
        self._is_adversarial = self._is_adversarial or any(is_adversarial(each.tag) for each in batch)
        before, self._losses = self._losses, self._losses | {tag: each.tail(-1) for tag, each in new.items()}
        if self._is_adversarial or not new or len(self._losses) < 2 or not (parts := self._parts()):
            return []
        points = [_points(before.get(tag)) | _points(new.get(tag)) for tag in parts]
        steps = [step for step in points[0] if step != self._summed and all(step in each for each in points)]
        if not steps or (len(steps) < 2 and not before):  # The first step's other parts may be yet to come.
            return []
        self._summed = steps[-1]
        times, values = (
            [points[0][step][0] for step in steps],
            [_total([each[step][1] for each in points]) for step in steps],
        )
        return [
            Series(parts[0].rpartition("/")[0] + "/" * ("/" in parts[0]) + "loss" + SUM, steps, times, values)
        ]

    def _parts(self) -> list[str]:
        candidates = {tag: found for tag in self._losses if (found := candidate(tag))}
        parts, words = contenders(candidates), [each.unknown for each in candidates.values()]
        are_siblings = (
            len({tag.rpartition("/")[0] for tag in parts}) == 1 and all(words) and len({*words}) == len(words)
        )
        are_separate = any(word in _SEPARATE for tag in parts for word in candidates[tag].unknown)
        return parts if len(parts) > 1 and are_siblings and not are_separate else []


def _total(values: list[float]) -> float:
    """One of them may be the sum of the others already, as `elbo_loss` is of `recon_loss` and `kl_loss`."""
    total = sum(values)
    others = len(values) - 1
    # Printed values are rounded. And where the other terms are nearly 0, two equal ones only look like a sum.
    is_whole = others > 1 and sum(math.isclose(each, total / 2, rel_tol=ROUNDING) for each in values) == 1
    return min(values, key=lambda each: abs(each - total / 2)) if is_whole else total


def _points(series: Series | None) -> dict[int, tuple[float, float]]:
    return (
        dict(zip(series.steps, zip(series.times, series.values, strict=True), strict=True)) if series else {}
    )
