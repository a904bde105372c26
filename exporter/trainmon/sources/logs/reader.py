"""What the readers of all formats share."""

import os
import time
from collections.abc import Iterable
from typing import BinaryIO

from trainmon.model.logs import Ended, EndProof, LogEvent, ParsedBatch, Points, Restarted
from trainmon.model.point import Image, Media, SeriesBuilder
from trainmon.sources.logs.histograms import Distribution

LATEST_TIME = 1e10  # This is in the year 2286.
MAX_TEXTS = 2000  # Megatron logs a text for each of its several hundred arguments.
MAX_TEXT_LENGTH = 2**18

Item = float | str | Distribution | Image


class RecordTimes:
    """A check of record times. An absurd time is replaced by the previous record's, or else by the file's."""

    def __init__(self) -> None:
        self._last: float | None = None

    def checked(self, time: float, file: BinaryIO) -> float:
        if 0 < time < LATEST_TIME:
            self._last = time
        elif self._last is None:
            self._last = os.fstat(file.fileno()).st_mtime
        return self._last


def add_media(content: ParsedBatch, item: Item, tag: str, step: int, time: float, offset: int) -> None:
    if isinstance(item, Distribution):
        content.media.append(Media("histogram", tag, step, time, offset, item.spread))
    elif isinstance(item, Image):
        content.media += [
            Media("image", tag, step, time, offset, part=n) for n in range(1 + len(item.others))
        ]
    elif isinstance(item, str):
        content.media.append(Media("text", tag, step, time, offset))
        if len(item) <= MAX_TEXT_LENGTH and (tag in content.texts or len(content.texts) < MAX_TEXTS):
            content.texts[tag] = item


WRITING_SECONDS = 60.0


class RowEvents:
    """Turns rows into events. Rows at steps 490, 500, 10 show that another launch has appended to the table."""

    def __init__(self) -> None:
        self.total: int | None = None
        self.end: EndProof | None = None  # The last row shows that training has ended.
        self._points = SeriesBuilder()
        self._events: list[LogEvent] = []
        self._last_step = 0

    def add(self, step: int, time: float, values: Iterable[tuple[str, float]], *, trains: bool) -> None:
        if trains:
            if step < self._last_step / 2:
                self._events = [*self.take(), Restarted()]
            self._last_step, self.end = step, None
        for tag, value in values:
            self._points.add(tag, step, time, value)

    def take(self) -> list[LogEvent]:
        events = [*self._events, Points(self._points.build(), total=self.total)]
        self._points, self._events = SeriesBuilder(), []
        return [*events, Ended(self.end)] if self.end else events


class LineReader:
    final = False  # The file is read only once, so nothing is waited for.

    def is_complete(self, modified: float) -> bool:
        """Whether a last line with no line break is whole."""
        return self.final or time.time() - modified > WRITING_SECONDS


# Compressed files. Read as text, each would look like a healthy log.
# The first bytes of each format, with the command that unpacks it.
UNPACKERS = {
    b"\x1f\x8b": "zcat",
    b"\xfd7zXZ": "xzcat",
    b"\x5d\x00\x00": "lzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"\x04\x22\x4d\x18": "lz4cat",
    b"PK\x03\x04": "unzip -p",
    b"7z\xbc\xaf": "7z e -so",
    b"Rar!\x1a": "unrar p",
    **{b"BZh%d1AY" % level: "bzcat" for level in range(1, 10)},
}


def unpacker_of(head: bytes) -> str | None:
    return next((command for magic, command in UNPACKERS.items() if head.startswith(magic)), None)
