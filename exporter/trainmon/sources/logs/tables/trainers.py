"""The lines that LLaMA-Factory and ms-swift log, under the tags of their event files."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from trainmon.model.tags import trainer_tag
from trainmon.sources.logs.plans import whole
from trainmon.sources.logs.tables.columns import Row
from trainmon.sources.logs.tables.rows import Entry, History, count

FILE = r"trainer_log\.jsonl|logging\.jsonl"
CLOCK_DURATION = re.compile(r"(?:(\d{1,5}) days?, )?(\d{1,5}):(\d\d):(\d\d)")
UNIT_DURATION = re.compile(r"(?:(\d{1,5})d )?(?:(\d{1,5})h )?(?:(\d\d?)m )?(\d\d?)s")
# These are ms-swift's, Megatron-SWIFT's and LLaMA-Factory's, in their several releases.
COUNTERS = ("global_step/max_steps", "current_steps", "iteration", "global_step", "step")
NOT_SCALARS = (*COUNTERS, "total_steps", "percentage")
RENAMED = {"lr": "learning_rate", "total_tokens": "num_input_tokens_seen"}


def is_trainers(columns: list[str], path: Path) -> bool:
    """A file with one of the trainers' usual names may have any of the counters. Others need a distinctive one."""
    return not {*columns}.isdisjoint(COUNTERS if re.fullmatch(FILE, path.name) else COUNTERS[:2])


def is_trainer_log(head: bytes) -> bool:
    return re.match(rb'(?:.*\n)?.*\{.*"(?:global_step/max_steps|current_steps)":', head) is not None


class TrainerHistory(History):
    """A line may carry the time since the launch, but never the time of day."""

    def __init__(self, columns: list[str], path: Path) -> None:
        super().__init__(columns, path)
        self.unit = "step"
        self._total: int | None = None
        self._elapsed = 0.0
        self._last_row: Row = {}

    def add(self, row: Row) -> list[Entry] | None:
        counter = next((row[key] for key in COUNTERS if key in row), None)
        fraction = re.fullmatch(r"(\d{1,15})/(\d{1,15})", str(counter))
        if (step := int(fraction[1]) if fraction else count(counter)) is None:
            return None  # ms-swift ends with summaries of another shape.
        is_copy, self._last_row = row == self._last_row and "elapsed_time" not in row, row
        if is_copy:  # Two ranks have written it.
            return []
        self._total = whole(fraction[2] if fraction else row.get("total_steps")) or self._total
        # LLaMA-Factory logs the Trainer's summary as a line with no loss, also after an early stop.
        no_loss = not any(key.endswith("loss") for key in row)
        is_summary = "current_steps" in row and no_loss and (step == self._total or "epoch" in row)
        self._summed_up = is_summary or "train_runtime" in row or (self._summed_up and "loss" not in row)
        return [Entry(step, dict(scalars_of(row)), self._seconds(row), self._total, self.end)]

    def _seconds(self, row: Row) -> float | None:
        text = str(row.get("elapsed_time"))
        if not (match := CLOCK_DURATION.match(text) or UNIT_DURATION.match(text)):
            return None
        days, hours, minutes, seconds = map(int, match.groups("0"))
        before, self._elapsed = self._elapsed, ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        return self._elapsed - before if self._elapsed >= before else self._elapsed  # A resume counts from 0.

    @property
    def total(self) -> int | None:
        return self._total

    @property
    def finished(self) -> bool:
        return self._summed_up


def scalars_of(entry: Mapping[str, object]) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if isinstance(value, str):  # Transformers 5 shows its numbers in quotes.
            with suppress(ValueError):
                value = float(value)
        if key not in NOT_SCALARS and (type(value) is float or (type(value) is int and abs(value) < 2**63)):
            yield trainer_tag(RENAMED.get(key, key)), float(value)
