"""Which step a logged value belongs to, and which setting gives the total of those steps."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from trainmon.model.run import Setting, StepUnit
from trainmon.model.tags import candidate, is_evaluation, words_of
from trainmon.sources.logs.plans import positive, whole

TRAINER_STEP = "train/global_step"
STEP_TOTALS = ("max_steps", "max_train_steps", "num_train_steps", "total_steps", "train_steps", "num_steps")
ITERATION_TOTALS = ("max_iters", "max_iter", "train_iters", "num_iterations")
# The keys that hold the real step, the best first. Each maps to the settings that may give its total.
STEP_KEYS = {
    TRAINER_STEP: STEP_TOTALS[:1],
    "trainer/global_step": ("max_steps", "trainer.max_steps"),
    "global_step": STEP_TOTALS[:4],
    "step": STEP_TOTALS,
    "train/step": STEP_TOTALS,
    "iter": ITERATION_TOTALS,
    "iteration": ITERATION_TOTALS,
}
OWN = ""  # This is the tracker's own counter, which counts calls of `log` unless the caller gave a step.
MAX_TAGS = 10_000
MAX_PATTERNS = 100


class Steps:
    def __init__(self) -> None:
        self.resumed = False
        self._defined: dict[str, str] = {}  # Each tag has the key that the job declared as its step.
        self._patterns: dict[str, str] = {}
        self._axes: dict[str, str] = {}  # A tag's axis is the key that first gave its step.
        self._last: dict[str, int] = {}  # Keyed by axis.
        self._loss_axis: str | None = None
        self._own_is_given = False

    def define(self, tag: str, key: str) -> None:
        table, limit = (self._patterns, MAX_PATTERNS) if "*" in tag else (self._defined, MAX_TAGS)
        if tag and key and len(table) < limit:
            table[tag] = key

    def place(self, row: Mapping[str, float], own: int) -> Iterator[tuple[str, int, float]]:
        """Yield the tag, the step and the value of each of a row's points."""
        expected = self._last.get(OWN, own if self.resumed else -1) + 1
        self._own_is_given |= own > expected
        self._last[OWN] = own
        declared = {*self._defined.values(), *self._patterns.values()}
        counters = {key: int(row[key]) for key in (*STEP_KEYS, *declared) if _is_count(row.get(key))}
        self._last |= counters
        best = next((key for key in STEP_KEYS if key in counters), OWN)
        for tag, value in row.items():
            if tag not in STEP_KEYS:
                yield tag, self._last[self._axes.get(tag) or self._choose(tag, best)], value

    def _choose(self, tag: str, best: str) -> str:
        axis = best or self._declared_for(tag)
        if not axis and is_evaluation(tag):
            axis = self._loss_axis or OWN  # An evaluation belongs to the training step before it.
        if len(self._axes) < MAX_TAGS:
            self._axes[tag] = axis
        if not self._loss_axis and (found := candidate(tag)) and found.role == "loss":
            self._loss_axis = axis
        return axis

    def _declared_for(self, tag: str) -> str:
        matching = (key for pattern, key in reversed(self._patterns.items()) if fnmatchcase(tag, pattern))
        key = self._defined.get(tag) or next(matching, OWN)
        return key if key in self._last else OWN

    @property
    def reached(self) -> int | None:
        """Return the job's own step, which may be logged without the loss."""
        return self._last[self._loss_axis] if self._loss_axis else None

    @property
    def unit(self) -> StepUnit:
        words = words_of(self._loss_axis or "")
        return "epoch" if "epoch" in words and "step" not in words else "step"

    def totals(self, settings: Mapping[str, Setting]) -> tuple[int | None, float | None]:
        """Return the total in steps, or else in epochs."""
        axis = self._loss_axis
        if axis is None:  # A job that logs no loss may still log its step.
            axis = next((key for key in STEP_KEYS if key in self._last), OWN)
        names = (
            (*STEP_TOTALS, *ITERATION_TOTALS)
            if axis == OWN and self._own_is_given
            else STEP_KEYS.get(axis, ())
        )
        found = {total for name in names if (total := whole(settings.get(name)))}
        # Settings that disagree, or one that the job has passed, count something else.
        if len(found) == 1 and self._last[axis] <= min(found) + 1:
            return min(found), None
        by_epoch = not found and axis == TRAINER_STEP and "train/epoch" in self._axes
        return None, positive(settings.get("num_train_epochs")) if by_epoch else None


def _is_count(value: float | None) -> bool:
    return value is not None and 0 <= value < 2**63 and value == int(value)
