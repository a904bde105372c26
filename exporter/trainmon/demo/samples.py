"""A demo run's histograms, text and images, in an event file."""

import time
from pathlib import Path

import numpy
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from trainmon.demo.network import Network
from trainmon.model.media import NEAR_ZERO


def write_samples(directory: Path, step: int, network: Network, remark: str) -> None:
    layers = {f"weights/{name}": each for name, each in network.weights.items()}
    layers |= {f"gradients/{name}": each for name, each in network.gradients.items()}
    values = [Summary.Value(tag=tag, histo=_histogram(each)) for tag, each in layers.items()]
    values.append(
        Summary.Value(tag="decision regions", image=Summary.Image(encoded_image_string=network.picture()))
    )
    values += text_pb("remark", remark).value
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "events.out.tfevents.demo").open("ab") as file:
        RecordWriter(file).write(
            Event(step=step, wall_time=time.time(), summary=Summary(value=values)).SerializeToString()
        )


def _histogram(values: numpy.ndarray) -> HistogramProto:
    # Edges close to zero, like PyTorch's, show how many values are near it.
    narrow = numpy.clip(NEAR_ZERO * numpy.array([-2, -1, 1, 2]), values.min(), values.max())
    edges = numpy.union1d(numpy.linspace(values.min(), values.max(), 31), narrow)
    counts = numpy.histogram(values, edges)[0]
    moments = {"num": values.size, "sum": values.sum(), "sum_squares": (values**2).sum()}
    return HistogramProto(min=edges[0], max=edges[-1], bucket_limit=edges[1:], bucket=counts, **moments)
