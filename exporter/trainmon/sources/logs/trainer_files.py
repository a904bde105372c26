"""The JSON that Hugging Face's Trainer and LLaMA-Factory write, under the tags of their event files."""

import json
import os
import re
from collections.abc import Iterator
from time import time as clock
from typing import Any, BinaryIO

from trainmon.model.logs import ParsedBatch
from trainmon.model.point import SeriesBuilder
from trainmon.model.run import Plan
from trainmon.sources.logs.plans import whole

TRAINER_LOG = "trainer_log.jsonl"
TRAINER_STATE = "trainer_state.json"

BLOCK_BYTES = 2**20
MAX_STATE_BYTES = 256 * 2**20
WRITING_SECONDS = 60.0
DURATION = re.compile(r"(?:(\d{1,5}) days?, )?(\d{1,5}):(\d\d):(\d\d)")
NOT_SCALARS = ("step", "current_steps", "total_steps", "percentage")
RENAMED = {"lr": "learning_rate", "total_tokens": "num_input_tokens_seen"}


class TrainerLogReader:
    """A line for each log. Lines carry the time since the launch, and no clock time."""

    def __init__(self) -> None:
        self._launched: float | None = None
        self._elapsed = 0.0

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        file.seek(offset)
        block = file.read(min(BLOCK_BYTES, size - offset))
        *lines, rest = block.replace(b"\r", b"\n").split(b"\n")
        if _entry(rest) or len(rest) == BLOCK_BYTES:  # whole but for its line break, or too long to be ours
            lines, rest = [*lines, rest], b""
        content, points = ParsedBatch(first_tag=TRAINER_LOG, fallback=True), SeriesBuilder()
        for line in filter(bytes.strip, lines):
            entry = _entry(line)
            step = _step(entry.get("current_steps"))
            if step is None:
                content.damaged += 1
                continue
            content.time = self._time(entry, file, size)
            for tag, value in _scalars(entry):
                points.add(tag, step, content.time, value)
            total = whole(entry.get("total_steps"))
            content.plan = Plan(total) if total else content.plan
            content.finished = step == total and not any(key.endswith("loss") for key in entry)
        content.series = points.build()
        return content, offset + len(block) - len(rest)

    def _time(self, entry: dict[str, Any], file: BinaryIO, size: int) -> float:
        elapsed = _elapsed(entry)
        if self._launched is None or elapsed < self._elapsed:  # a resume appends, and counts from 0 again
            file.seek(max(0, size - 4096))
            last_lines = map(_entry, file.read(size - file.tell()).splitlines())
            last = next((each for each in reversed(list(last_lines)) if each), entry)
            self._launched = os.fstat(file.fileno()).st_mtime - _elapsed(last)
        self._elapsed = elapsed
        return min(self._launched + elapsed, os.fstat(file.fileno()).st_mtime)


class TrainerStateReader:
    """The whole history, written anew at each checkpoint. All that is new is dated by the file."""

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
                return ParsedBatch(), 0  # half written
            return ParsedBatch(first_tag=TRAINER_STATE, damaged=1), size
        total = whole(state.get("max_steps"))
        content = ParsedBatch(
            plan=Plan(total) if total else None, first_tag=TRAINER_STATE, time=time, fallback=True
        )
        content.timed = False
        continued = 0 < self._taken <= len(history) and repr(history[self._taken - 1]) == self._last
        points = SeriesBuilder()
        for entry in history[self._taken if continued else 0 :]:
            if isinstance(entry, dict) and (step := _step(entry.get("step"))) is not None:
                for tag, value in _scalars(entry):
                    points.add(tag, step, time, value)
        self._taken, self._last = len(history), repr(history[-1]) if history else None
        content.series = points.build()
        content.finished = total is not None and state.get("global_step") == total
        return content, size


def _entry(text: bytes) -> dict[str, Any]:
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return entry if isinstance(entry, dict) else {}


def _step(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**63 else None


def _elapsed(entry: dict[str, Any]) -> float:
    match = DURATION.match(str(entry.get("elapsed_time")))
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _scalars(entry: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if key not in NOT_SCALARS and (type(value) is float or (type(value) is int and abs(value) < 2**63)):
            side, _, name = key.partition("_")
            yield (
                (f"{side}/{name}" if side in ("eval", "test") else f"train/{RENAMED.get(key, key)}"),
                float(value),
            )
