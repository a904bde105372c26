"""The last value of each tag that one writer logs, and which tag plays which role."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from trainmon.model.point import Point, Series
from trainmon.model.run import Mode, Plan
from trainmon.model.score import Score, chosen_score, may_be_score, wanted_scores
from trainmon.model.tags import CHOSEN, Candidate, contenders
from trainmon.monitor.options import Options


@dataclass
class Scalar:
    last: Point
    count: int
    began: float  # This is the time of its first point.
    has_role: bool = True  # A mean over the whole run must not pass for the current loss or speed.


class Scalars:
    def __init__(self, options: Options) -> None:
        self.by_tag: dict[str, Scalar] = {}
        self.options, self._rules = options, options.tags
        self._candidates: dict[str, dict[str, Candidate]] = defaultdict(dict)
        self._wanted = [*wanted_scores(self._rules.roles.get("score", ()), Plan())]
        # Every push and scrape asks for dozens of roles, so the answers are kept until the tags change.
        self._contenders: dict[str, list[str]] = {}
        self._tags: dict[str, str | None] = {}

    def add(self, series: Series, *, has_role: bool = True) -> int:
        """Return how many points the cap on tags cost."""
        if scalar := self.by_tag.get(series.tag):
            scalar.last = series.last
            scalar.count += len(series)
            if series.tag in self._candidates["loss"] and len(self._candidates["loss"]) > 1:
                self._contenders.pop("loss", None)
                self._tags.pop("loss", None)
            return 0
        return self.admit(series.tag, Scalar(series.last, len(series), series.times[0], has_role))

    def admit(self, tag: str, scalar: Scalar) -> int:
        """Take a new tag, if the rules want it. Return how many points the cap on tags cost."""
        candidate = self._rules.candidate(tag) if scalar.has_role else None
        if not (self._rules.allows(tag) and (candidate or self._rules.exports(tag) or may_be_score(tag))):
            return 0
        dropped = 0
        if len(self.by_tag) >= self.options.max_tags:
            loser = self._displaced_by(candidate) if candidate else None
            if loser is None:
                return scalar.count
            dropped = self.forget(loser).count
        self.by_tag[tag] = scalar
        if candidate:
            self._candidates[candidate.role][tag] = candidate
        self._reconsider(candidate and candidate.role)
        return dropped

    def _reconsider(self, role: str | None) -> None:
        """Forget which tag has that role, and which is the score."""
        self._contenders.pop(role or "", None)
        self._tags.clear()
        vars(self).pop("score", None)

    def _displaced_by(self, newcomer: Candidate) -> str | None:
        """Canonical metrics come first: one that is likely to win takes the place of the newest other tag."""
        if newcomer.unknown and self._candidates[newcomer.role]:
            return None
        winners = {self.tag_of(role) for role in list(self._candidates)}
        return next((tag for tag in reversed(self.by_tag) if tag not in winners), None)

    def forget(self, tag: str) -> Scalar:
        roles = [role for role, candidates in self._candidates.items() if candidates.pop(tag, None)]
        self._reconsider(next(iter(roles), None))
        return self.by_tag.pop(tag)

    def contenders(self, role: str) -> list[str]:
        if role not in self._contenders:
            candidates = self._current_losses() if role == "loss" else self._candidates.get(role)
            self._contenders[role] = contenders(candidates) if candidates else []
        return self._contenders[role]

    def _current_losses(self) -> dict[str, Candidate]:
        """A loss is over once another has begun since its last point: a next fold, stage or script."""
        losses = self._candidates["loss"]
        losses = {tag: each for tag, each in losses.items() if each.rank == CHOSEN} or losses
        scalars = [self.by_tag[tag] for tag in losses]
        # A single point may be a summary.
        begun = [each.began for each in scalars if each.count > 1 and each.began <= each.last.time]
        latest = max(begun, default=-math.inf)
        return {tag: each for tag, each in losses.items() if self.by_tag[tag].last.time >= latest}

    def follow_plan(self, plan: Plan, *, pushed: bool = False) -> None:
        """A `pushed` score may be the user's own. One from a trainer's files gives way to `--tags`."""
        globs = self._rules.roles.get("score", ())
        first = () if pushed else ((glob, plan.mode if glob == plan.score else None) for glob in globs)
        if (wanted := [*first, *wanted_scores(globs if pushed else (), plan)]) != self._wanted:
            self._wanted = wanted
            self._reconsider(None)

    @cached_property
    def score(self) -> Score | None:
        """The headline metric is the user's, or else the framework's, or else the best that has a role."""
        if chosen := chosen_score(self._wanted, self.by_tag):
            return chosen
        fallbacks: tuple[tuple[str, Mode], ...] = (
            ("reward", "max"),
            ("eval_loss", "min"),
            ("eval_accuracy", "max"),
        )
        return next((Score(tag, mode) for role, mode in fallbacks if (tag := self.tag_of(role))), None)

    def tag_of(self, role: str) -> str | None:
        if role not in self._tags:
            tags = [self.score.tag] if role == "score" and self.score else self.contenders(role)
            self._tags[role] = tags[0] if len(tags) == 1 else None
        return self._tags[role]

    def last(self, role: str) -> Point | None:
        tag = self.tag_of(role)
        return None if tag is None else self.by_tag[tag].last

    def exported(self) -> dict[str, float]:
        return {tag: each.last.value for tag, each in self.by_tag.items() if self._rules.exports(tag)}
