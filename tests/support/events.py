"""Event files with chosen times, made with TensorBoard's own protobufs and record writer."""

import io
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter


def record(event):
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def scalars(step, time, values):
    """One record for each tag, as PyTorch writes them."""
    summaries = (Summary(value=[Summary.Value(tag=tag, simple_value=value)]) for tag, value in values.items())
    return b"".join(record(Event(step=step, wall_time=time, summary=summary)) for summary in summaries)


class EventFile:
    def __init__(self, directory, time, pid=1):
        self.path = Path(directory) / f"events.out.tfevents.{int(time)}.host.{pid}.0"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.append(record(Event(wall_time=time, file_version="brain.Event:2")))

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)
        return self

    def log(self, step, time, values):
        return self.append(scalars(step, time, values))

    def text(self, tag, text, time):
        return self.append(record(Event(wall_time=time, summary=text_pb(f"{tag}/text_summary", text))))
