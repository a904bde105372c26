"""The state that Hugging Face's Trainer saves with each checkpoint, under the tags of its event files."""

import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from time import time as clock
from typing import Any, BinaryIO

from trainmon.model.logs import Ended, ParsedBatch, Points, Rewritten
from trainmon.model.point import SeriesBuilder
from trainmon.model.run import LOGGED_RATE, Mode, Plan, Setting
from trainmon.model.secrets import safe_settings
from trainmon.sources.logs.plans import whole
from trainmon.sources.logs.reader import WRITING_SECONDS
from trainmon.sources.logs.tables.trainers import scalars_of

MAX_ADAPTER_BYTES = 2**20
MAX_STATE_BYTES = 256 * 2**20
AFTERWARDS = 0.001
SAVED_SETTINGS = ("num_train_epochs", "train_batch_size")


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
                for tag, value in scalars_of(entry):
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
    logged = (each.get("learning_rate") for each in state["log_history"] if isinstance(each, dict))
    if rates := [each for each in logged if isinstance(each, float)]:
        settings[LOGGED_RATE] = float(f"{max(rates):.2g}")  # More digits would pass for the setting's own.
    with suppress(OSError), path.with_name("adapter_config.json").open("rb") as file:
        settings["peft"] = {
            key: sorted(value, key=str) if key.endswith("modules") and isinstance(value, list) else value
            for key, value in _entry(file.read(MAX_ADAPTER_BYTES)).items()
            if value is not None
        }
    return safe_settings(settings)


def _best_metric(state: dict[str, Any], history: list[Any]) -> tuple[str, Mode | None]:
    """The state has the value of `metric_for_best_model` and not its name, so find the evaluation with that value."""
    best, columns = state.get("best_metric"), defaultdict(list)
    for entry in history if isinstance(best, float) else ():
        if isinstance(entry, dict) and "train_runtime" in entry:
            break
        for tag, value in scalars_of(entry) if isinstance(entry, dict) else ():
            columns[tag].append(value)
    for tag, values in columns.items():
        if tag.startswith("eval/") and best in values:
            lowest, highest = best == min(values), best == max(values)
            return tag, None if lowest == highest else "min" if lowest else "max"
    return "", None


def is_trainer_state(head: bytes) -> bool:
    return b'"log_history": [' in head and b'"global_step":' in head and b"\n" in head[:4]


def _stopped_early(state: dict[str, Any]) -> bool:
    """Whether the Trainer ended before its total, as with `EarlyStoppingCallback`."""
    with suppress(LookupError, TypeError):
        if state["stateful_callbacks"]["TrainerControl"]["args"]["should_training_stop"] is True:
            return True
    return any(isinstance(entry, dict) and "train_runtime" in entry for entry in state["log_history"][-3:])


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
