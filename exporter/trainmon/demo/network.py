"""The demo's small network, and the histograms, images and texts that it logs."""

import struct
import time
import zlib
from pathlib import Path
from typing import Any

import numpy

from trainmon.model.point import NEAR_ZERO
from trainmon.sources.logs.event_schema import Event
from trainmon.sources.logs.records import masked_crc

CLASSES = 3
Batch = tuple[numpy.ndarray, numpy.ndarray]


def spirals(random: numpy.random.Generator, rows: int, noise: float) -> Batch:
    labels, radius = random.integers(CLASSES, size=rows), random.random(rows)
    angle = 2 * numpy.pi * (labels / CLASSES + 0.7 * radius)
    points = radius[:, None] * numpy.stack([numpy.cos(angle), numpy.sin(angle)], axis=1)
    return 3 * (points + noise * random.normal(size=(rows, 2))), labels


class Network:
    """Two layers, trained by SGD with momentum."""

    def __init__(self, random: numpy.random.Generator, width: int) -> None:
        self.weights = {
            "hidden": random.normal(size=(3, width)),
            "output": random.normal(size=(width, CLASSES)) / width,
        }
        self.gradients = {name: numpy.zeros_like(each) for name, each in self.weights.items()}
        self._momenta = {name: numpy.zeros_like(each) for name, each in self.weights.items()}

    def evaluate(self, batch: Batch) -> tuple[float, float]:
        """Return the loss and the accuracy, and store the gradients."""
        points, labels = batch
        inputs, hidden, probabilities = self._forward(points)
        error = (probabilities - numpy.eye(CLASSES)[labels]) / len(labels)
        self.gradients["output"] = hidden.T @ error
        self.gradients["hidden"] = inputs.T @ (error @ self.weights["output"].T * (1 - hidden**2))
        loss = -numpy.log(probabilities[numpy.arange(len(labels)), labels] + 1e-12).mean()
        return float(loss), float((probabilities.argmax(axis=1) == labels).mean())

    def learn(self, rate: float) -> float:
        """Apply one update, and return the gradient's norm."""
        for name, gradient in self.gradients.items():
            self._momenta[name] = 0.9 * self._momenta[name] + gradient
            self.weights[name] -= rate * self._momenta[name]
        return float(numpy.sqrt(sum((each**2).sum() for each in self.gradients.values())))

    def picture(self) -> bytes:
        """Draw the predictions over the plane, as a PNG with a colour for each class."""
        size = 96
        axis = numpy.linspace(-3, 3, size)
        probabilities = self._forward(numpy.stack(numpy.meshgrid(axis, axis), axis=-1).reshape(-1, 2))[2]
        rows = (60 + 180 * probabilities).astype(numpy.uint8).reshape(size, -1)
        pixels = zlib.compress(numpy.pad(rows, ((0, 0), (1, 0))).tobytes())
        chunks = (b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0), b"IDAT" + pixels, b"IEND")
        framed = (
            struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
        )
        return b"\x89PNG\r\n\x1a\n" + b"".join(framed)

    def _forward(self, points: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
        inputs = numpy.pad(points, ((0, 0), (0, 1)), constant_values=1)
        hidden = numpy.tanh(inputs @ self.weights["hidden"])
        scores = hidden @ self.weights["output"]
        odds = numpy.exp(scores - scores.max(axis=1, keepdims=True))
        return inputs, hidden, odds / odds.sum(axis=1, keepdims=True)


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
