"""Reading a histogram, text or image again, from the place that was noted for it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trainmon.model.errors import SourceError
from trainmon.model.point import Histogram, Image
from trainmon.sources.logs.events import parse_event, tag_of
from trainmon.sources.logs.formats import VISUALDL, format_of
from trainmon.sources.logs.histograms import Distribution
from trainmon.sources.logs.reader import Item
from trainmon.sources.logs.records import TF_RECORDS, Framing, Records
from trainmon.sources.logs.summaries import item_of
from trainmon.sources.logs.visualdl import VDL_RECORDS, parse_values


def read_media(path: str | Path, offset: int, tag: str) -> Histogram | Image | str:
    """Read one item, blocking on the file. Raise SourceError if the item is no longer there."""
    items = _visualdl_items if format_of(os.path.basename(path)) is VISUALDL else _event_items
    try:
        with open(path, "rb") as file:
            for found, item in items(file, offset):
                if found == tag and isinstance(item, Distribution | Image | str):
                    return item.histogram if isinstance(item, Distribution) else item
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror or error}") from None
    raise SourceError(f"{path} has changed, and no longer holds this item of {tag}")


def _payload(framing: Framing, file: BinaryIO, offset: int) -> bytes:
    record = Records(framing).at(file, offset, os.fstat(file.fileno()).st_size)
    return record.payload or b"" if record else b""


def _event_items(file: BinaryIO, offset: int) -> Iterator[tuple[str, Item | None]]:
    if event := parse_event(_payload(TF_RECORDS, file, offset)):
        yield from ((tag_of(value), item_of(value)) for value in event.summary.value)


def _visualdl_items(file: BinaryIO, offset: int) -> Iterator[tuple[str, Item | None]]:
    yield from ((tag, item) for _, tag, item in parse_values(_payload(VDL_RECORDS, file, offset)))
