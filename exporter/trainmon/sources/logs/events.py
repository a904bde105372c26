"""TensorBoard event files."""

from typing import TYPE_CHECKING, Any, BinaryIO

from google.protobuf.message import DecodeError

from trainmon.model.logs import ParsedBatch, Points
from trainmon.model.point import SeriesBuilder
from trainmon.model.run import Setting
from trainmon.model.secrets import safe_settings
from trainmon.sources.logs.event_schema import Event, HParams
from trainmon.sources.logs.reader import Item, RecordTimes, add_media
from trainmon.sources.logs.records import BLOCK_BYTES, TF_RECORDS, Records
from trainmon.sources.logs.summaries import PLUGINS, item_of

if TYPE_CHECKING:
    from trainmon.sources.logs.bulk import BulkScalars

BULK_FROM_BYTES = 2**13  # Fewer records are read faster one at a time.
# Each read and each series in it have a fixed cost, so a backlog is read in larger pieces, the more so with many
# tags.
TAGS_PER_BLOCK = 100
MIN_BLOCKS, MAX_BLOCKS = 2, 4
MAX_FOREIGN_TAGS = 10_000


class EventReader:
    def __init__(self, bulk_from: float = BULK_FROM_BYTES) -> None:
        self._bulk_from = bulk_from
        self._blocks = 1
        self._records = Records(TF_RECORDS)
        self._clock = RecordTimes()
        # These tags belong to plugins that we do not read. Only a tag's first event may name its plugin.
        self._foreign: set[str] = set()

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        content, stop = ParsedBatch(), min(size, offset + self._blocks * BLOCK_BYTES)
        bulk = _scan(file, offset, stop) if stop - offset >= self._bulk_from else None
        points = SeriesBuilder()
        while offset < stop:
            if bulk and (row := bulk.add_row(offset)):
                if content.first_tag is None:
                    content.first_tag = row.first_tag
                content.time, offset = self._clock.checked(row.last_time, file), row.end
                continue
            record = self._records.at(file, offset, size)
            if record is None:
                break
            event = parse_event(record.payload) if record.payload else None
            if record.damaged or (record.payload and event is None):
                content.damaged += 1
            if event is not None:
                content.time = time = self._clock.checked(event.wall_time, file)
                for value in event.summary.value:
                    tag, item = tag_of(value), self._item(value)
                    if content.first_tag is None:
                        content.first_tag = tag
                    if isinstance(item, float):
                        (bulk or points).add(tag, event.step, time, item)
                    elif item is not None:
                        add_media(content, item, tag, event.step, time, offset)
                    elif tag == "_hparams_/session_start_info":
                        content.settings |= _hparams(value.metadata.plugin_data.content)
            offset = record.end
        content.events = [Points((bulk or points).build())]
        self._blocks = min(MAX_BLOCKS, max(MIN_BLOCKS, 1 + len(content.series) // TAGS_PER_BLOCK))
        return content, offset

    def _item(self, value: Any) -> Item | None:
        if not value.HasField("simple_value"):
            plugin = value.metadata.plugin_data.plugin_name
            full = len(self._foreign) >= MAX_FOREIGN_TAGS
            if plugin not in PLUGINS and not full:
                self._foreign.add(tag_of(value))
            if not plugin and value.HasField("tensor") and (full or tag_of(value) in self._foreign):
                return None
        return item_of(value)


def parse_event(payload: bytes) -> Any | None:
    try:
        return Event.FromString(payload)
    except (DecodeError, UnicodeDecodeError):
        return None


def _hparams(content: bytes) -> dict[str, Setting]:
    try:
        pairs = HParams.FromString(content).session_start_info.hparams
    except (DecodeError, UnicodeDecodeError):
        return {}
    values = ((each.key, value) for each in pairs for _, value in each.value.ListFields())
    # Every number is stored as a float, a batch size too.
    return safe_settings(
        {key: int(value) if type(value) is float and value.is_integer() else value for key, value in values}
    )


def tag_of(value: Any) -> str:
    return str(value.tag or value.node_name)  # TensorFlow 1's oldest tensor summaries have no tag.


def _scan(file: BinaryIO, offset: int, stop: int) -> "BulkScalars":
    from trainmon.sources.logs.bulk import BulkScalars

    file.seek(offset)
    return BulkScalars(file.read(stop - offset), offset)
