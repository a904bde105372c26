"""PaddlePaddle's VisualDL records: `u64 length | payload`, with no checksum."""

import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from trainmon.model.logs import ParsedBatch, Points
from trainmon.model.point import Image, SeriesBuilder
from trainmon.model.secrets import safe_settings
from trainmon.sources.logs.histograms import distribution
from trainmon.sources.logs.reader import LATEST_TIME, Item, RecordTimes, add_media
from trainmon.sources.logs.records import BLOCK_BYTES, Framing, Records
from trainmon.sources.schema import Field, Schema, message_class

# This is the part of VisualDL's schema that we read.
SCHEMA: Schema = {
    "Record": {"values": (1, "Value")},
    "Value": {
        "step": (1, Field.TYPE_INT64),
        "tag": (2, Field.TYPE_BYTES),
        "timestamp": (3, Field.TYPE_INT64),
        "scalar": (4, Field.TYPE_FLOAT),
        "image": (5, "Image"),
        "histogram": (8, "Histogram"),
        "meta_data": (10, Field.TYPE_BYTES),
        "text": (12, "Text"),
        "hparam": (13, "HParam"),
        "tag_value": (14, "TagValue"),
    },
    "Image": {"encoded": (4, Field.TYPE_BYTES)},
    "Histogram": {"counts": (1, Field.TYPE_DOUBLE), "edges": (2, Field.TYPE_DOUBLE)},
    "HParam": {"infos": (1, "Info")},
    "Info": {
        "whole": (1, Field.TYPE_INT64),
        "number": (2, Field.TYPE_DOUBLE),
        "word": (3, Field.TYPE_STRING),
        "name": (4, Field.TYPE_STRING),
    },
    "Text": {"encoded": (1, Field.TYPE_BYTES)},
    "TagValue": {"tag": (1, Field.TYPE_BYTES), "scalar": (2, Field.TYPE_FLOAT)},
}
REPEATED = ("values", "counts", "edges", "infos")


def _is_header(head: bytes) -> bool:
    """VisualDL writes one value to a record, so the payload begins by giving its length again."""
    length, inner = int.from_bytes(head[:8], "little"), 0
    for place, digit in enumerate(head[9:14]):
        inner |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            return head[8] == 0x0A and length == inner + place + 2
    return False


RECORD = message_class("trainmon.visualdl", SCHEMA, REPEATED)
VDL_RECORDS = Framing(8, 0, re.compile(rb"\0(?=\0\0\0\x0a)"), _is_header)


class VisualDLReader:
    def __init__(self) -> None:
        self._records = Records(VDL_RECORDS)
        self._clock = RecordTimes()

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        content, points, stop = ParsedBatch(), SeriesBuilder(), offset + BLOCK_BYTES
        while offset < stop and (record := self._records.at(file, offset, size)):
            values = list(parse_values(record.payload or b""))
            if record.damaged or (record.payload and not values):
                content.damaged += 1
            for value, tag, item in values:
                # VisualDL's own times are in milliseconds. A caller's may be in seconds.
                seconds = value.timestamp / (1 if value.timestamp < LATEST_TIME else 1000)
                content.time = time = self._clock.checked(seconds, file)
                if content.first_tag is None and not value.HasField("meta_data"):
                    content.first_tag = tag
                if isinstance(item, float):
                    points.add(tag, value.step, time, item)
                elif item is not None:
                    add_media(content, item, tag, value.step, time, offset)
                else:
                    content.settings |= safe_settings(
                        {each.name: _setting(each) for each in value.hparam.infos}
                    )
            offset = record.end
        content.events = [Points(points.build())]
        return content, offset


def parse_values(payload: bytes) -> Iterator[tuple[Any, str, Item | None]]:
    """Yield each value with its tag and its decoded item. Stop if the payload is damaged."""
    try:
        for value in RECORD.FromString(payload).values:
            tag = value.tag + b"/" + value.tag_value.tag if value.HasField("tag_value") else value.tag
            yield value, tag.decode(), _item_of(value)
    except (DecodeError, UnicodeDecodeError):
        return


def _setting(info: Any) -> object:
    return next((getattr(info, each) for each in ("whole", "number", "word") if info.HasField(each)), None)


def _item_of(value: Any) -> Item | None:
    if value.HasField("scalar"):
        return float(value.scalar)
    if value.HasField("tag_value"):
        return float(value.tag_value.scalar)
    if value.HasField("histogram"):
        return distribution(value.histogram.edges, value.histogram.counts)
    if value.HasField("text"):
        return str(value.text.encoded.decode(errors="replace"))
    if value.HasField("image"):
        return Image(value.image.encoded)
    return None
