"""Following one file as it grows."""

import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainmon.model.logs import MARK_BYTES, JobOutput, ParsedBatch, Points, Restarted, Rewritten
from trainmon.model.loss_parts import LossParts
from trainmon.model.run import Setting
from trainmon.model.secrets import safe_settings
from trainmon.sources.host.users import owner_of
from trainmon.sources.logs.formats import CONSOLE, Format, format_of
from trainmon.sources.logs.reader import LineReader, unpacker_of
from trainmon.sources.logs.settings import SettingsFile, settings_beside
from trainmon.sources.logs.tables.ultralytics import SummedEvents

CATCH_UP_SLACK = 600.0  # No writer holds its points back for longer.


class Stretch(NamedTuple):
    content: ParsedBatch
    written: float  # This is on our clock.
    offset: int
    part: int  # This many restarts lie before it in the file.
    grown: bool  # It was added after we had read the log to its end.
    at_end: bool


def add_sums(content: ParsedBatch, parts: LossParts) -> None:
    for each in content.events:
        if isinstance(each, Points):
            each.series.extend(parts.sum_of(each.series))


class Tail:
    def __init__(self, path: Path, log_format: Format | None = None, *, final: bool = False) -> None:
        """With `final`, the file is read only once."""
        self._final = final
        self.offset = self._part = 0
        self.only: JobOutput | None = None  # If this is set, nothing else of the file is read.
        self.path, self.user = path, ""
        self._format = log_format or format_of(path.name) or CONSOLE
        self._reader = self._format.reader()
        self._mark: bytes | None = None  # These bytes come just before the offset.
        self._summed = SummedEvents(path.parent) if self._format.source == "events" else None
        self._parts = LossParts()
        self._settings_files: list[SettingsFile] | None = None
        self._settings: dict[str, Setting] = {}
        self._caught_up_at: float | None = None
        self._last_time: float | None = None  # This is the last record's time, on the writer's clock.

    def move_to(self, path: Path) -> None:
        """Go on in a file that holds the whole log again, with what has been added."""
        self.path, self.offset, self._mark = path, 0, b""

    def read(self) -> Iterator[Stretch]:
        with self.path.open("rb") as file:
            status, mark = os.fstat(file.fileno()), self._mark
            self.user = owner_of(status)
            start, stop = (self.only.start, self.only.end) if self.only else (0, None)
            size = status.st_size if stop is None else min(stop, status.st_size)
            # The content decides, since rsync replaces a file with a longer copy of itself.
            if mark is None or os.pread(file.fileno(), len(mark), self.offset - len(mark)) != mark:
                self.offset = start if mark is None and start <= size else 0
                if self._format.rewritten:
                    self._mark = b""
                else:
                    self._reader, self._mark, self._last_time = self._format.reader(), None, None
            if (
                not self.offset
                and self._format.source != "events"
                and (command := unpacker_of(os.pread(file.fileno(), 8, 0)))
            ):
                raise OSError(errno.ENOTSUP, f"it is compressed: unpack it first, as with `{command}`")
            if isinstance(self._reader, LineReader):
                self._reader.final = self._final or stop is not None
            last_time = self._last_time
            while True:
                start = self.offset
                content, end = self._reader.read(file, start, size)
                if end == start:
                    break
                if self._mark is None and not content.rewritten:
                    content.events.insert(0, Rewritten())
                part = 0 if content.rewritten else self._part
                self._part = part + sum(isinstance(each, Restarted) for each in content.events)
                content.source = self._format.source
                content.settings = self._settings_beside() | content.settings
                if content.rewritten:
                    self._parts = LossParts()
                if not (self._summed and self._summed.complete(content)):
                    add_sums(content, self._parts)
                self.offset, last_time = end, content.time or last_time
                self._mark = os.pread(file.fileno(), min(MARK_BYTES, end), max(0, end - MARK_BYTES))
                written, grown = self._written(content, status.st_mtime), self._caught_up_at is not None
                yield Stretch(
                    content,
                    written,
                    start,
                    part,
                    grown and not content.rewritten,
                    at_end=end == size,
                )
            self._caught_up_at, self._last_time = time.time(), last_time

    def _settings_beside(self) -> dict[str, Setting]:
        files = self._settings_files = self._settings_files or settings_beside(self.path)
        if sum(each.refresh() for each in files):
            self._settings = safe_settings(
                {name: value for each in files for name, value in each.values.items()}
            )
        return self._settings

    def _written(self, content: ParsedBatch, modified: float) -> float:
        """A file seen to grow in real time is live whatever its writer's clock says. A copy is not."""
        now = time.time()
        if self._caught_up_at is not None and content.source == "console":
            return now
        if self._caught_up_at and self._last_time and content.time:
            slack = now - self._caught_up_at + CATCH_UP_SLACK
            if content.time - self._last_time <= slack:
                return now
        return min(now, modified, content.time or now)
