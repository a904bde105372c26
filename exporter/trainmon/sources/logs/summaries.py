"""Decoding the values in an event's summary."""

from typing import Any

from trainmon.model.media import Image
from trainmon.sources.logs.histograms import Distribution, distribution
from trainmon.sources.logs.stretch import Item
from trainmon.sources.logs.tensors import numbers

# TensorFlow 1 names the plugin on a tag's first event only. These four are also recognised by their tensors.
PLUGINS = ("scalars", "histograms", "text", "images", "")
MAX_BUCKETS = 10_000


def item_of(value: Any) -> Item | None:
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return float(value.simple_value)
    if kind == "tensor":
        return _from_tensor(value.tensor, value.metadata.plugin_data.plugin_name)
    if kind == "histo":
        return _from_histo(value.histo)
    if kind == "image":
        return Image(value.image.encoded_image_string)
    return None


def _from_tensor(tensor: Any, plugin: str) -> Item | None:
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if strings := tensor.string_val:
        sized = len(strings) > 1 and strings[0].isdigit() and strings[1].isdigit()
        if plugin == "images" or (sized and not plugin):  # It holds a width, a height and a batch of images.
            return Image(strings[2], tuple(strings[3:])) if len(strings) > 2 else None
        return b"\n".join(strings).decode(errors="replace") if plugin in ("text", "") else None
    if not shape and plugin in ("scalars", ""):
        return next(iter(numbers(tensor, 1)), None)
    if shape[1:] == [3] and shape[0] <= MAX_BUCKETS and plugin in ("histograms", ""):
        rows = numbers(tensor, 3 * shape[0])  # Each row is a left edge, a right edge and a count.
        return distribution([*rows[:1], *rows[1::3]], rows[2::3])
    return None


def _from_histo(histo: Any) -> Distribution | None:
    if len(histo.bucket_limit) > MAX_BUCKETS:
        return None
    # Only right edges are stored, and the outer ones lie far beyond the values.
    low, high = histo.min, histo.max
    inner = [low if edge < low else high if edge > high else edge for edge in histo.bucket_limit[:-1]]
    return distribution([low, *inner, high], histo.bucket, (histo.sum, histo.sum_squares))
