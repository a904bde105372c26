"""The dictionaries that Hugging Face's Trainer, LLaMA-Factory and ms-swift log, under their event files' tags."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from time import time as clock
from typing import Any, BinaryIO

from trainmon.model.logs import Ended, ParsedBatch, Points, Rewritten
from trainmon.model.point import SeriesBuilder
from trainmon.model.run import Mode, Plan, Setting
from trainmon.model.secrets import safe_settings
from trainmon.model.tags import trainer_tag
from trainmon.sources.logs.plans import whole
from trainmon.sources.logs.reader import WRITING_SECONDS, RowEvents
from trainmon.sources.logs.tables.reader import TableReader

BLOCK_BYTES = 2**20
MAX_STATE_BYTES = 256 * 2**20
AFTERWARDS = 0.001
CLOCK_DURATION = re.compile(r"(?:(\d{1,5}) days?, )?(\d{1,5}):(\d\d):(\d\d)")
UNIT_DURATION = re.compile(r"(?:(\d{1,5})d )?(?:(\d{1,5})h )?(?:(\d\d?)m )?(\d\d?)s")
# These are ms-swift's, Megatron-SWIFT's and LLaMA-Factory's, in their several releases.
COUNTERS = ("global_step/max_steps", "current_steps", "iteration", "global_step", "step")
NOT_SCALARS = (*COUNTERS, "total_steps", "percentage")
SAVED_SETTINGS = ("num_train_epochs", "train_batch_size")
RENAMED = {"lr": "learning_rate", "total_tokens": "num_input_tokens_seen"}


class JsonLinesReader:
    """A line for each log. A line may carry the time since the launch, but never the time of day."""

    def __init__(self) -> None:
        self._launched: float | None = None
        self._elapsed = 0.0
        self._rows = RowEvents()
        self._last: dict[str, Any] = {}
        self._table: TableReader | None = None

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        file.seek(offset)
        block = file.read(min(BLOCK_BYTES, size - offset))
        *lines, rest = block.replace(b"\r", b"\n").split(b"\n")
        # It lacks only its line break, or is too long to be ours.
        if _entry(rest) or len(rest) == BLOCK_BYTES:
            lines, rest = [*lines, rest], b""
        content = ParsedBatch(clock="relative")
        entries = [*map(_entry, filter(bytes.strip, lines))]
        if self._table or (not offset and any(entries) and not any(map(_position, entries))):
            self._table = self._table or TableReader()  # It reads any other shape, or says why it cannot.
            return self._table.read(file, offset, size)
        for entry in entries:
            is_copy, self._last = entry == self._last and "elapsed_time" not in entry, entry
            if is_copy and entry:  # Two ranks have written it.
                continue
            if _position(entry):
                _add_entry(content, self._rows, entry, self._time(entry, file, size))
                content.clock = "relative" if "elapsed_time" in entry or len(lines) == 1 else "file"
            elif not entry or "current_steps" in entry:  # ms-swift ends with summaries of another shape.
                content.damaged += 1
        content.events = self._rows.take() if content.time else []
        content.first_tag = "" if content.time or content.damaged else None
        return content, offset + len(block) - len(rest)

    def _time(self, entry: dict[str, Any], file: BinaryIO, size: int) -> float:
        elapsed, modified = _elapsed(entry), os.fstat(file.fileno()).st_mtime
        if elapsed is None:
            return modified
        if self._launched is None or elapsed < self._elapsed:  # A resume appends, and counts from 0 again.
            file.seek(max(0, size - 4096))
            last_lines = map(_entry, reversed(file.read(size - file.tell()).splitlines()))
            self._launched = modified - next(filter(None, map(_elapsed, last_lines)), elapsed)
        self._elapsed = elapsed
        return min(self._launched + elapsed, modified)


class TrainerStateReader:
    """The whole history, written again at each checkpoint. All that is new is dated by the file."""

    def __init__(self) -> None:
        self._taken = 0
        self._last: str | None = None

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        if offset or size > MAX_STATE_BYTES:
            return ParsedBatch(damaged=int(size > offset)), size
        file.seek(0)
        state = _entry(file.read(size))
        history = state.get("log_history")
        time = os.fstat(file.fileno()).st_mtime
        if not isinstance(history, list):
            if clock() - time < WRITING_SECONDS:
                return ParsedBatch(), 0  # It is half written.
            return ParsedBatch(first_tag="", damaged=1), size
        total = whole(state.get("max_steps"))
        content = ParsedBatch(first_tag="", time=time, clock="file")
        saved = _saved_settings(state, Path(file.name))
        content.plan = Plan(total, None, None, {}, *_best_metric(state, history), saved) if total else None
        content.stride = whole(state.get("save_steps")) or 1
        continued = 0 < self._taken <= len(history) and repr(history[self._taken - 1]) == self._last
        points = SeriesBuilder()
        for entry in history[self._taken if continued else 0 :]:
            if isinstance(entry, dict) and (step := _step(entry.get("step"))) is not None:
                for tag, value in _scalars(entry):
                    points.add(tag, step, time, value)
                if "train_runtime" in entry:  # What is evaluated next must be seen to come after training.
                    time = content.time = time + AFTERWARDS
            else:
                content.damaged += 1
        self._taken, self._last = len(history), repr(history[-1]) if history else None
        reached = _step(state.get("global_step"))
        content.events = [*([] if continued else [Rewritten()]), Points(points.build(), reached)]
        if (total is not None and reached == total) or _stopped_early(state):
            content.events.append(Ended("said"))
        return content, size


def _saved_settings(state: dict[str, Any], path: Path) -> dict[str, Setting]:
    """The Trainer keeps its other arguments in a pickle, which cannot be read without running it."""
    settings = {name: state[name] for name in SAVED_SETTINGS if name in state}
    with suppress(OSError), path.with_name("adapter_config.json").open("rb") as file:
        settings["peft"] = {
            key: sorted(value, key=str) if key.endswith("modules") and isinstance(value, list) else value
            for key, value in _entry(file.read(BLOCK_BYTES)).items()
            if value is not None
        }
    return safe_settings(settings)


def _best_metric(state: dict[str, Any], history: list[Any]) -> tuple[str, Mode | None]:
    """The state has the value of `metric_for_best_model` and not its name, so find the evaluation with that value."""
    best, columns = state.get("best_metric"), defaultdict(list)
    for entry in history if isinstance(best, float) else ():
        if isinstance(entry, dict) and "train_runtime" in entry:
            break
        for tag, value in _scalars(entry) if isinstance(entry, dict) else ():
            columns[tag].append(value)
    for tag, values in columns.items():
        if tag.startswith("eval/") and best in values:
            lowest, highest = best == min(values), best == max(values)
            return tag, None if lowest == highest else "min" if lowest else "max"
    return "", None


def is_trainer_state(head: bytes) -> bool:
    return b'"log_history": [' in head and b'"global_step":' in head and b"\n" in head[:4]


def is_trainer_log(head: bytes) -> bool:
    lines = head.splitlines()[:2]  # The first may be a comment.
    return any(not _entry(line).keys().isdisjoint(COUNTERS[:2]) for line in lines)


def _stopped_early(state: dict[str, Any]) -> bool:
    """Whether the Trainer ended before its total, as with `EarlyStoppingCallback`."""
    with suppress(LookupError, TypeError):
        if state["stateful_callbacks"]["TrainerControl"]["args"]["should_training_stop"] is True:
            return True
    return any(isinstance(entry, dict) and "train_runtime" in entry for entry in state["log_history"][-3:])


def _add_entry(content: ParsedBatch, rows: RowEvents, entry: dict[str, Any], time: float) -> None:
    step, total = _position(entry) or (0, None)
    rows.add(step, time, _scalars(entry), trains="loss" in entry)
    content.time, rows.total = time, total or rows.total
    content.plan = Plan(total) if total else content.plan
    # LLaMA-Factory logs the Trainer's summary as a line with no loss, also after an early stop.
    no_loss = not any(key.endswith("loss") for key in entry)
    summary = "current_steps" in entry and no_loss and (step == total or "epoch" in entry)
    if summary or "train_runtime" in entry:
        rows.end = "said"


def _position(entry: dict[str, Any]) -> tuple[int, int | None] | None:
    """Return a line's step and total."""
    counter = next((entry[key] for key in COUNTERS if key in entry), None)
    if match := re.fullmatch(r"(\d{1,18})/(\d{1,18})", str(counter)):
        return int(match[1]), whole(match[2])
    step = _step(counter)
    return None if step is None else (step, whole(entry.get("total_steps")))


def _entry(text: bytes) -> dict[str, Any]:
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return entry if isinstance(entry, dict) else {}


def _step(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"\d{1,18}(\.0*)?", value):
        return int(value.partition(".")[0])
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**63 else None


def _elapsed(entry: dict[str, Any]) -> float | None:
    text = str(entry.get("elapsed_time"))
    if not (match := CLOCK_DURATION.match(text) or UNIT_DURATION.match(text)):
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _scalars(entry: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if isinstance(value, str):  # Transformers 5 shows its numbers in quotes.
            with suppress(ValueError):
                value = float(value)
        if key not in NOT_SCALARS and (type(value) is float or (type(value) is int and abs(value) < 2**63)):
            yield trainer_tag(RENAMED.get(key, key)), float(value)
