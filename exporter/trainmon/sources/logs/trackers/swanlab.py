"""The records of SwanLab's `run-ID.swanlab`, and the settings in the file beside it."""

from pathlib import Path
from typing import Any, BinaryIO

from trainmon.model.logs import Exited
from trainmon.sources.logs.settings import SettingsFile
from trainmon.sources.logs.trackers.framing import Header
from trainmon.sources.logs.trackers.reader import TIME, TrackerReader, seconds, text
from trainmon.sources.logs.trackers.steps import MAX_TAGS
from trainmon.sources.schema import Field, Schema, message_class

SCHEMA: Schema = {
    "Record": {
        "start": (10, "Start"),
        "finish": (11, "Finish"),
        "column": (12, "Column"),
        "scalar": (13, "Scalar"),
        "log": (16, "Log"),
        "save": (20, "Save"),
    },
    "Start": {"name": (4, Field.TYPE_BYTES), "resume": (11, Field.TYPE_INT32), "started_at": (12, "Time")},
    "Finish": {"state": (1, Field.TYPE_INT32), "error": (2, Field.TYPE_BYTES), "finished_at": (3, "Time")},
    "Column": {
        "column_class": (1, Field.TYPE_INT32),
        "column_key": (3, Field.TYPE_BYTES),
        "x_axis": (13, Field.TYPE_BYTES),
    },
    "Scalar": {
        "key": (1, Field.TYPE_BYTES),
        "step": (2, Field.TYPE_INT64),
        "timestamp": (4, "Time"),
        "value": (5, "Value"),
    },
    "Value": {"number": (1, Field.TYPE_DOUBLE)},
    "Log": {"line": (1, Field.TYPE_BYTES), "timestamp": (3, "Time")},
    "Save": {"type": (5, Field.TYPE_INT32)},
    "Time": TIME,
}
Record = message_class("trainmon.swanlab", SCHEMA, ())
HEADER = Header("SwanLab", b":SWL\xd6\xe1", (2,))
SYSTEM_COLUMN, SYSTEM_PREFIX = 2, "__swanlab__"
CONFIG_SAVE = 1
EXITS = {
    1: Exited("finished"),
    2: Exited("failed", "SwanLab recorded a crash"),
    3: Exited("stopped"),
}


class SwanLabReader(TrackerReader):
    header = HEADER

    def __init__(self) -> None:
        super().__init__()
        self._system: set[str] = set()
        self._config_saved = False
        # Each value is a record of its own, and the real step may be the last of its row.
        self._row: dict[str, float] = {}
        self._row_at = (0, 0.0)  # These are its step and its time.

    def translate(self, payload: bytes) -> None:
        for field, value in Record.FromString(payload).ListFields():
            if field.name not in ("scalar", "column"):
                self._close_row()
            if field.name == "scalar":
                self._add_scalar(value)
            elif field.name == "column":
                if value.column_class != SYSTEM_COLUMN:
                    self.steps.define(text(value.column_key), text(value.x_axis))
                elif len(self._system) < MAX_TAGS:
                    self._system.add(text(value.column_key))
            elif field.name == "log":
                self.add_output(value.line + b"\n", seconds(value.timestamp))
            elif field.name == "save":
                self._config_saved |= value.type == CONFIG_SAVE
            elif field.name == "start":
                self.name, self.steps.resumed = text(value.name), bool(value.resume)
                self.note_time(seconds(value.started_at))
            elif field.name == "finish":
                self.add_output(value.error + b"\n", seconds(value.finished_at))
                self.exit = EXITS.get(value.state, Exited("ended"))

    def _add_scalar(self, scalar: Any) -> None:
        key, time = text(scalar.key), self.note_time(seconds(scalar.timestamp))
        system = key in self._system or key.startswith(SYSTEM_PREFIX)
        if system or key in self._row or scalar.step != self._row_at[0] or len(self._row) >= MAX_TAGS:
            self._close_row()
        if not system and scalar.HasField("value"):
            self._row[key], self._row_at = scalar.value.number, (scalar.step, time)
            self.trained |= key.endswith("train_runtime")  # Hugging Face's Trainer logs it at its end.

    def _close_row(self) -> None:
        if self._row:
            self.add_row(self._row, *self._row_at)
            self._row = {}

    def after_stretch(self, file: BinaryIO) -> None:
        if self._config_saved:
            self._config_saved = False
            config = SettingsFile(Path(file.name).parent / "files/config.yaml")
            config.refresh()
            for key, entry in config.values.items():
                if isinstance(entry, dict):
                    self.set_setting(key, entry.get("value"))
