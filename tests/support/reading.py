"""Driving a log reader as a growing file does, and random event files to give it."""

import math
import struct

from tensorboard.compat.proto.event_pb2 import Event

from trainmon.sources.logs.events import EventReader

PATHS = {"fast": lambda: EventReader(bulk_from=0), "general": lambda: EventReader(bulk_from=math.inf)}
NOW = 1.7e9
TAGS = [
    "a",
    "loss",
    "lr",
    "train/loss",
    "损失/训练",
    "x\0\0\0\0\0\0\0\t",
    "\x07scalars",
    "w" * 116,
    "v" * 300,
]


class Reading:
    """All that a reader has found in a file so far."""

    def __init__(self, path, reader):
        self.path, self.reader = path, reader
        self.offset = self.damaged = 0
        self.points, self.texts, self.media = {}, {}, []
        self.first_tag = self.time = None
        path.write_bytes(b"")

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)
        return self.poll()

    def append_in_pieces(self, data, rng):
        while data:
            size = rng.choice([1, 3, 11, 16, 40, 200, 4096])
            self.append(data[:size])
            data = data[size:]
        return self

    def poll(self):
        with self.path.open("rb") as file:
            while True:
                content, end = self.reader.read(file, self.offset, self.path.stat().st_size)
                if end == self.offset:
                    return self
                self.offset = end
                self._take(content)

    def _take(self, content):
        for series in content.series:
            rows = zip(series.steps, series.times, series.values, strict=True)
            self.points.setdefault(series.tag, []).extend(rows)
        self.texts |= content.texts
        self.media += content.media
        self.damaged += content.damaged
        self.first_tag = self.first_tag or content.first_tag
        self.time = content.time or self.time

    @property
    def values(self):
        return {tag: [value for _, _, value in points] for tag, points in self.points.items()}


def tensor_event(tag, plugin="", shape=None, step=1, **fields):
    event = Event(wall_time=NOW, step=step)
    value = event.summary.value.add(tag=tag, tensor=fields)
    if shape is not None:
        value.tensor.tensor_shape.SetInParent()
        for size in shape:
            value.tensor.tensor_shape.dim.add(size=size)
    if plugin:
        value.metadata.plugin_data.plugin_name = plugin
    return event


def random_events(rng, count):
    """Scalars in the styles of the real writers, mixed even within a tag, among events of other kinds."""
    events, named = [Event(wall_time=NOW, file_version="brain.Event:2")], set()
    for index in range(count):
        tag = rng.choice(TAGS)
        number = rng.choice([rng.gauss(0, 1), rng.gauss(0, 1e20), 0.0, -0.0, math.nan, math.inf])
        packed = struct.pack("<f", number)
        plugin = "" if tag in named and rng.random() < 0.2 else "scalars"
        several = [{"tag": each, "simple_value": rng.random()} for each in rng.sample(TAGS, 2)]
        event = rng.choices(
            [
                Event(summary={"value": [{"tag": tag, "simple_value": number}]}),
                tensor_event(tag, plugin, dtype=1, float_val=[number]),
                tensor_event(tag, plugin, [], dtype=1, tensor_content=packed),
                tensor_event(tag, plugin, dtype=2, double_val=[number]),
                Event(summary={"value": several}),
                tensor_event("note", "text", dtype=7, string_val=[b"%d" % index]),
                tensor_event("other", "custom", dtype=1, float_val=[number]),
                Event(graph_def=rng.randbytes(rng.randrange(600))),
            ],
            [10, 3, 3, 1, 1, 1, 1, 1],
        )[0]
        named.update(value.tag for value in event.summary.value)
        event.wall_time = NOW + index + rng.random()
        event.step = rng.choice([index, index, index, 0, -1, rng.getrandbits(rng.randrange(1, 64))])
        events.append(event)
    return events
