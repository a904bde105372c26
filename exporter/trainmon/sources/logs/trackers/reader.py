"""What W&B's and SwanLab's records have in common, once each has been translated."""

import os
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from trainmon.model.logs import Exited, ParsedBatch, Points, TrackerInfo
from trainmon.model.point import SeriesBuilder
from trainmon.model.push_protocol import MAX_TAG_LENGTH
from trainmon.model.run import Plan, Setting
from trainmon.model.secrets import MASK, MAX_SETTINGS, safe_settings
from trainmon.sources.logs.reader import LATEST_TIME
from trainmon.sources.logs.trackers.framing import BLOCK_BYTES, Framing, Header
from trainmon.sources.logs.trackers.steps import Steps
from trainmon.sources.schema import Field

TIME = {"seconds": (1, Field.TYPE_INT64), "nanos": (2, Field.TYPE_INT32)}
MAX_OUTPUT_BYTES = 2**17
OUTPUT_SLACK = 5.0  # A job may log once more after it has printed its error.
EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@(?:[\w-]{1,63}\.){1,8}[A-Za-z]{2,24}\b")


class TrackerReader(ABC):
    header: Header

    def __init__(self) -> None:
        self.name: str | None = None  # It is empty if the run has none, and None until that is known.
        self.steps = Steps()
        self.exit: Exited | None = None
        self.trained = False
        self._framing = Framing(self.header)
        self._points = SeriesBuilder()
        self._settings: dict[str, dict[str, Setting]] = {}  # Each key has its value flattened.
        self._settings_changed = False
        self._totals: tuple[int | None, float | None] = (None, None)
        self._time = self._row_time = self._file_time = 0.0
        self._output: deque[tuple[float, bytes]] = deque()
        self._output_bytes = 0

    @abstractmethod
    def translate(self, payload: bytes) -> None:
        """Pass on what one record holds."""

    def holds_back(self, size: int) -> bool:
        """Whether the writer flushes only when a buffer is full."""
        return True

    def after_stretch(self, file: BinaryIO) -> None:  # noqa: B027
        """Take what the records point to."""

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        records = self._framing.read(file, offset, size)
        content = ParsedBatch(damaged=records.damaged)
        if records.end == offset:
            return content, offset
        self._file_time = os.fstat(file.fileno()).st_mtime
        for payload in records.payloads:
            try:
                self.translate(payload)
            except (DecodeError, RecursionError):
                content.damaged += 1
        self.after_stretch(file)
        series, self._points = self._points.build(), SeriesBuilder()
        content.events = [Points(series, self.steps.reached if series else None)]
        content.time, content.unit = self._time or None, self.steps.unit
        content.tracker = TrackerInfo(self.name or "", self.holds_back(size))
        if self.name is not None or self._row_time or content.damaged:
            content.first_tag, content.plan = "", self._new_plan()
        # The last row may follow the exit, so the exit waits until the file has been written out.
        if self.exit and records.last and size % BLOCK_BYTES != 0:
            before, after = self._printed(after=False), self._printed(after=True)
            content.events.append(
                replace(self.exit, trained=self.trained, output_before=before, output_after=after)
            )
        return content, records.end

    def note_time(self, time: float) -> float:
        """Return a record's time. One that is missing or absurd is replaced by the latest."""
        if not 0 < time < LATEST_TIME:
            return self._time or self._file_time
        self._time = max(self._time, time)
        return time

    def add_row(self, row: Mapping[str, float], own_step: int, time: float) -> None:
        time = self.note_time(time)
        for tag, step, value in self.steps.place(row, own_step):
            self._points.add(tag[:MAX_TAG_LENGTH], step, time, value)
            self._row_time = time
        while self._output and self._output[0][0] < self._row_time - OUTPUT_SLACK:
            self._output_bytes -= len(self._output.popleft()[1])

    def add_output(self, data: bytes, time: float) -> None:
        time = self.note_time(time)
        if data := data[-MAX_OUTPUT_BYTES:]:
            self._output.append((time, data))
            self._output_bytes += len(data)
        while self._output_bytes > MAX_OUTPUT_BYTES:
            self._output_bytes -= len(self._output.popleft()[1])

    def set_setting(self, key: str, value: object) -> None:
        if key in self._settings or len(self._settings) < MAX_SETTINGS:
            self._settings[key] = {
                without_emails(name): without_emails(each) if isinstance(each, str) else each
                for name, each in safe_settings({key: value}).items()
            }
            self._settings_changed = True

    def remove_setting(self, key: str) -> None:
        self._settings_changed |= self._settings.pop(key, None) is not None

    def _new_plan(self) -> Plan | None:
        flat = [item for each in self._settings.values() for item in each.items()]
        settings = dict(flat[:MAX_SETTINGS])
        totals = self.steps.totals(settings)
        changed = self._settings_changed or totals != self._totals
        self._totals, self._settings_changed = totals, False
        return Plan(*totals, config=settings) if changed else None

    def _printed(self, *, after: bool) -> bytes:
        printed = b"".join(each for time, each in self._output if (time >= self._row_time) == after)
        return without_emails(text(printed)).encode()


def without_emails(text: str) -> str:
    return EMAIL.sub(MASK, text) if "@" in text else text


def seconds(time: Any) -> float:
    return float(time.seconds + time.nanos / 1e9)


def text(data: bytes) -> str:
    return data.decode(errors="replace")
