"""TensorBoard event files."""

from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event

from trainmon.model.logs import Content
from trainmon.model.point import SeriesBuilder
from trainmon.sources.logs.records import read_records


class EventReader:
    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[Content, int]:
        payloads, damaged, offset = read_records(file, offset, size)
        content, points = Content(damaged=damaged), SeriesBuilder()
        for event in map(Event.FromString, payloads):
            content.time = event.wall_time
            for value in event.summary.value:
                content.first_tag = content.first_tag or value.tag
                if value.HasField("simple_value"):
                    points.add(value.tag, event.step, event.wall_time, value.simple_value)
                elif value.tensor.string_val:
                    content.texts[value.tag] = value.tensor.string_val[0].decode(errors="replace")
                elif numbers := value.tensor.float_val or value.tensor.double_val:
                    points.add(value.tag, event.step, event.wall_time, numbers[0])
        content.series = points.build()
        return content, offset
