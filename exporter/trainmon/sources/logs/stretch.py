"""Gathering what a stretch of records holds, whichever format they are in."""

import os
from typing import BinaryIO

from trainmon.model.logs import ParsedBatch
from trainmon.model.media import Image, Media
from trainmon.sources.logs.histograms import Distribution

LATEST_TIME = 1e10  # This is in the year 2286.
MAX_TEXTS = 2000  # Megatron logs a text for each of its several hundred arguments.
MAX_TEXT_LENGTH = 2**18

Item = float | str | Distribution | Image


class Clock:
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
