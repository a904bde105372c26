"""The records of W&B's `run-ID.wandb`. The one that holds the user's e-mail address is never decoded."""

import json
from collections.abc import Iterator
from typing import Any

from trainmon.model.logs import Exited
from trainmon.sources.logs.trackers.framing import BLOCK_BYTES, Header
from trainmon.sources.logs.trackers.reader import TIME, TrackerReader, seconds, text
from trainmon.sources.schema import Field, Schema, message_class

_KINDS = {
    "history": (2, "History"),
    "summary": (3, Field.TYPE_BYTES),
    "old_output": (4, "Output"),
    "config": (5, "Config"),
    "stats": (7, "Stats"),
    "metric": (12, "Metric"),
    "output": (13, "Output"),
    "run": (17, "Run"),
    "exit": (18, "Exit"),
    "logger": (27, "Logger"),
}
SCHEMA: Schema = {
    "Record": _KINDS,
    "History": {"item": (1, "Item"), "step": (2, "Step")},
    "Item": {
        "key": (1, Field.TYPE_BYTES),
        "nested_key": (2, Field.TYPE_BYTES),
        "integer": (5, Field.TYPE_SINT64),
        "number": (6, Field.TYPE_DOUBLE),
        "json": (8, Field.TYPE_BYTES),
        "value_json": (16, Field.TYPE_BYTES),
    },
    "Step": {"num": (1, Field.TYPE_INT64)},
    "Output": {"timestamp": (2, "Time"), "line": (3, Field.TYPE_BYTES)},
    "Logger": {"line": (1, Field.TYPE_BYTES)},
    "Config": {"update": (1, "Item"), "remove": (2, "Item")},
    "Stats": {"timestamp": (2, "Time")},
    "Metric": {
        "name": (1, Field.TYPE_BYTES),
        "glob_name": (2, Field.TYPE_BYTES),
        "step_metric": (4, Field.TYPE_BYTES),
    },
    "Run": {
        "config": (4, "Config"),
        "display_name": (8, Field.TYPE_BYTES),
        "start_time": (17, "Time"),
        "resumed": (18, Field.TYPE_BOOL),
    },
    "Exit": {
        "exit_code": (1, Field.TYPE_INT32),
        "not_complete": (3, Field.TYPE_BOOL),
        "relative_time_ms": (4, Field.TYPE_INT64),
    },
    "Time": TIME,
}
Record = message_class("trainmon.wandb", SCHEMA, ("item", "nested_key", "update", "remove"))
HEADER = Header("W&B", b":W&B\xe1\xbe", (0, 1))  # Version 1 may hold typed values alone.
CTRL_C = 255
NOT_FINITE = ("NaN", "Infinity", "-Infinity")
MAX_DEPTH = 8

Path = tuple[str, ...]


class WandbReader(TrackerReader):
    header = HEADER

    def __init__(self) -> None:
        super().__init__()
        self._started = 0.0
        self._rows = 0
        self._has_console = False

    def holds_back(self, size: int) -> bool:
        return size % BLOCK_BYTES == 0  # Older releases write whole blocks only.

    def translate(self, payload: bytes) -> None:
        for field, value in Record.FromString(payload).ListFields():
            if field.name == "history":
                self._add_history(value)
            elif field.name == "summary":
                self.trained |= b"train_runtime" in value  # Hugging Face's Trainer notes it at its end.
            elif field.name in ("output", "old_output"):
                self._has_console = True
                self.add_output(value.line, seconds(value.timestamp))
            elif field.name == "logger":
                self.add_output(value.line.rstrip(b"\n") + b"\n", 0)
            elif field.name == "stats":
                self.note_time(seconds(value.timestamp))
            elif field.name == "config":
                self._configure(value)
            elif field.name == "metric":
                self.steps.define(text(value.name or value.glob_name), text(value.step_metric))
            elif field.name == "run":
                self.name, self._started = text(value.display_name), self.note_time(seconds(value.start_time))
                self.steps.resumed |= value.resumed
                self._configure(value.config)
            elif field.name == "exit":
                self._end(value)

    def _add_history(self, history: Any) -> None:
        items = [(_path(item), _value(item)) for item in history.item]
        # An image or a histogram may arrive taken apart, with its width and size as numbers of their own.
        media = {path[:-1] for path, _ in items if len(path) > 1 and path[-1] == "_type"}
        row = {
            ".".join(leaf): number
            for path, value in items
            if not (media and any(path[:length] in media for length in range(1, len(path))))
            for leaf, number in _numbers(path, value)
        }
        own = row.get("_step", history.step.num if history.HasField("step") else self._rows)
        self._rows += 1
        scalars = {tag: value for tag, value in row.items() if not tag.startswith("_")}
        self.add_row(scalars, int(own) if 0 <= own < 2**63 else self._rows, row.get("_timestamp", 0))

    def _configure(self, config: Any) -> None:
        for item in config.update:
            if (path := _path(item))[0] != "_wandb":
                self.set_setting(".".join(path), _value(item))
        for item in config.remove:
            self.remove_setting(".".join(_path(item)))

    def _end(self, record: Any) -> None:
        if self._started and record.relative_time_ms:
            self.note_time(self._started + record.relative_time_ms / 1000)
        if record.exit_code == CTRL_C and not self._has_console:
            self.exit = Exited("stopped")  # With a console, the traceback tells it from `sys.exit(255)`.
        elif record.exit_code:
            self.exit = Exited("failed", f"exit status {record.exit_code}")
        else:
            self.exit = Exited("ended" if record.not_complete else "finished")


def _path(item: Any) -> Path:
    return tuple(map(text, item.nested_key)) or (text(item.key),)


def _value(item: Any) -> object:
    if item.HasField("number"):
        return item.number
    if item.HasField("integer"):
        return item.integer
    try:
        return json.loads(item.value_json or item.json)
    except (ValueError, RecursionError):
        return None


def _numbers(path: Path, value: object) -> Iterator[tuple[Path, float]]:
    if (
        type(value) is float
        or (type(value) is int and abs(value) < 1e300)
        or (isinstance(value, str) and value in NOT_FINITE)
    ):
        yield path, float(value)
    elif isinstance(value, dict) and "_type" not in value and len(path) < MAX_DEPTH:
        for key, inner in value.items():
            yield from _numbers((*path, text(key.encode(errors="replace"))), inner)
