"""The values of a metric, one for each evaluation, in bounded memory."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

MAX_GROUPS = 256


@dataclass
class Evaluation:
    step: int
    last_step: int
    last_time: float
    total: float = 0.0
    count: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.count


@dataclass
class Batches:
    """An evaluation may be logged batch by batch, at one step or at a step that counts the batches."""

    latest: Evaluation | None = None
    usual: int | None = None  # The previous evaluation had this many batches.
    previous_step: int = -1  # The previous evaluation was at this step.
    trained_step: int = 0
    trained_at: float = math.inf
    training_gap: float = 0.0

    @property
    def is_whole(self) -> bool:
        return self.latest is not None and self.latest.count >= (self.usual or 1)

    def note_training(self, step: int, time: float) -> None:
        if (step, time) != (self.trained_step, self.trained_at):
            self.trained_step, self.trained_at, self.training_gap = step, time, time - self.trained_at

    def add(self, step: int, time: float, value: float) -> Evaluation | None:
        """Add a batch. If it begins an evaluation, return the one before."""
        latest, before = self.latest, None
        if not (latest and self._continues(latest, step, time)):
            if before := latest:
                self.usual, self.previous_step = before.count, before.step
            latest = self.latest = Evaluation(step, step, time)
        elif self.usual == 1 and step == latest.last_step:
            return None  # Another set is evaluated under the same name, such as the test set at the end.
        elif step != latest.last_step:  # The step counts batches, so it is not a training step.
            known = self.trained_at <= time
            latest.step = self.trained_step if known else max(latest.step, self.previous_step + 1)
        latest.last_step, latest.last_time = step, time
        latest.total += value
        latest.count += 1
        return before

    def _continues(self, latest: Evaluation, step: int, time: float) -> bool:
        gap = time - latest.last_time  # It is 0 in a log with no clock.
        # The training loss may come from another file, all of which has been read.
        no_training = (gap > 0 and self.trained_at <= latest.last_time) or gap < self.training_gap / 2
        return step == latest.last_step or (step == latest.last_step + 1 and no_training)


class Best(NamedTuple):
    value: float
    step: int
    next_step: int | None = None


class Group(NamedTuple):
    """A summary of consecutive evaluations."""

    first_step: int
    mean: float
    evaluations: int
    best: Best


class Evaluations:
    """Lower values are better, so a metric that should rise is added with its sign turned."""

    def __init__(self) -> None:
        self.batches = Batches()
        self._groups: list[Group] = []
        self._group_size = 1

    def add(self, step: int, time: float, value: float) -> None:
        if before := self.batches.add(step, time, value):
            self._store(self._with(before))

    def groups(self) -> list[Group]:
        return self._with(self.batches.latest) if self.batches.latest else []

    def _with(self, latest: Evaluation) -> list[Group]:
        # A resume discards the groups at later steps.
        earlier = [group for group in self._groups if group.first_step < latest.step]
        return [*earlier, Group(latest.step, latest.mean, 1, Best(latest.mean, latest.step))]

    def _store(self, groups: list[Group]) -> None:
        if len(groups) > 1 and groups[-2].evaluations < self._group_size:
            groups[-2:] = [merged(groups[-2:])]
        if len(groups) > MAX_GROUPS:
            groups = [merged(groups[start : start + 2]) for start in range(0, len(groups), 2)]
            self._group_size *= 2
        self._groups = groups


def merged(groups: list[Group]) -> Group:
    index, best = min(enumerate(group.best for group in groups), key=lambda each: each[1].value)
    if best.next_step is None and index + 1 < len(groups):
        best = best._replace(next_step=groups[index + 1].first_step)
    evaluations = sum(group.evaluations for group in groups)
    mean = fmean(group.mean * (group.evaluations / evaluations) for group in groups) * len(groups)
    return Group(groups[0].first_step, mean, evaluations, best)
