"""A demo run's histograms, text and images, in an event file."""

import time
from pathlib import Path
from typing import Any

import numpy

from trainmon.demo.network import Network
from trainmon.model.media import NEAR_ZERO
from trainmon.sources.logs.event_schema import Event
from trainmon.sources.logs.records import masked_crc

STRING_DTYPE = 7


def write_samples(directory: Path, step: int, network: Network, remark: str) -> None:
    layers = {f"weights/{name}": each for name, each in network.weights.items()}
    layers |= {f"gradients/{name}": each for name, each in network.gradients.items()}
    text = {"dtype": STRING_DTYPE, "string_val": [remark.encode()]}
    values = [
        *({"tag": tag, "histo": _histogram(each)} for tag, each in layers.items()),
        {"tag": "decision regions", "image": {"encoded_image_string": network.picture()}},
        {"tag": "remark", "tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}},
    ]
    event = Event(step=step, wall_time=time.time(), summary={"value": values}).SerializeToString()
    length = len(event).to_bytes(8, "little")
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "events.out.tfevents.demo").open("ab") as file:
        file.write(length + masked_crc(length) + event + masked_crc(event))


def _histogram(values: numpy.ndarray) -> dict[str, Any]:
    # Edges close to zero, like PyTorch's, show how many values are near it.
    narrow = numpy.clip(NEAR_ZERO * numpy.array([-2, -1, 1, 2]), values.min(), values.max())
    edges = numpy.union1d(numpy.linspace(values.min(), values.max(), 31), narrow)
    counts = numpy.histogram(values, edges)[0]
    moments = {"num": values.size, "sum": values.sum(), "sum_squares": (values**2).sum()}
    return {
        "min": edges[0],
        "max": edges[-1],
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.tolist(),
    } | moments
