"""The evaluation losses of a run, one for each evaluation, in bounded memory."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

MAX_GROUPS = 256


class Best(NamedTuple):
    loss: float
    step: int
    next_step: int | None = None


class Group(NamedTuple):
    """A summary of consecutive evaluations."""

    first_step: int
    mean: float  # This is the mean of their logarithms.
    evaluations: int
    best: Best


@dataclass
class Batches:
    """An evaluation may be logged batch by batch, at one step or at a step that counts the batches."""

    step: int
    last_step: int
    last_time: float
    total: float = 0.0
    count: int = 0


class Evaluations:
    def __init__(self) -> None:
        self._groups: list[Group] = []
        self._group_size = 1
        self._latest: Batches | None = None  # It may get more batches, so it is in no group yet.
        self._usual_batches, self._previous_step = 1, -1
        self._trained_step, self._trained_at, self._training_gap = 0, math.inf, 0.0

    def note_training(self, step: int, time: float) -> None:
        self._trained_step, self._trained_at, self._training_gap = step, time, time - self._trained_at

    def add(self, step: int, time: float, loss: float) -> bool:
        """Add a batch, and return whether the evaluation has as many batches as the previous one."""
        latest = self._latest
        if not (latest and self._continues(latest, step, time)):
            self._usual_batches = latest.count if latest else 1
            self._previous_step = latest.step if latest else -1
            self._store(self.groups())
            latest = self._latest = Batches(step, step, time)
        elif step != latest.last_step:  # The step counts batches, so it is not a training step.
            known = self._trained_at <= time
            latest.step = self._trained_step if known else max(latest.step, self._previous_step + 1)
        latest.last_step, latest.last_time = step, time
        latest.total += loss
        latest.count += 1
        return latest.count == self._usual_batches

    def groups(self) -> list[Group]:
        if self._latest is None:
            return []
        step, loss = self._latest.step, max(self._latest.total / self._latest.count, math.ulp(0))
        # A resume discards the groups at later steps.
        earlier = [group for group in self._groups if group.first_step < step]
        return [*earlier, Group(step, math.log(loss), 1, Best(loss, step))]

    def _continues(self, latest: Batches, step: int, time: float) -> bool:
        # The training loss may come from another file, all of which has been read.
        no_training = self._trained_at <= latest.last_time or time - latest.last_time < self._training_gap / 2
        return step == latest.last_step or (step == latest.last_step + 1 and no_training)

    def _store(self, groups: list[Group]) -> None:
        if len(groups) > 1 and groups[-2].evaluations < self._group_size:
            groups[-2:] = [merged(groups[-2:])]
        if len(groups) > MAX_GROUPS:
            groups = [merged(groups[start : start + 2]) for start in range(0, len(groups), 2)]
            self._group_size *= 2
        self._groups = groups


def merged(groups: list[Group]) -> Group:
    index, best = min(enumerate(group.best for group in groups), key=lambda each: each[1].loss)
    if best.next_step is None and index + 1 < len(groups):
        best = best._replace(next_step=groups[index + 1].first_step)
    evaluations = sum(group.evaluations for group in groups)
    mean = fmean(group.mean * group.evaluations for group in groups) * len(groups) / evaluations
    return Group(groups[0].first_step, mean, evaluations, best)
