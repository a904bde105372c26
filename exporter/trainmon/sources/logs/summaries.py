"""Decoding the values in an event's summary."""

import struct
from collections.abc import Sequence
from typing import Any

from trainmon.model.point import Image
from trainmon.sources.logs.histograms import Distribution, distribution
from trainmon.sources.logs.reader import Item

# The numbers in a TensorProto. TensorBoard's own decoder loads much more, and fails on bfloat16.
BFLOAT16, HALF = 14, 19
# Each dtype maps to the struct code of `tensor_content`, and the list field that can replace it.
DTYPES = {
    1: ("f", "float_val"),
    2: ("d", "double_val"),
    3: ("i", "int_val"),
    4: ("B", "int_val"),
    5: ("h", "int_val"),
    6: ("b", "int_val"),
    9: ("q", "int64_val"),
    10: ("?", "bool_val"),
    BFLOAT16: ("H", "half_val"),
    17: ("H", "int_val"),
    HALF: ("H", "half_val"),
    22: ("I", "uint32_val"),
    23: ("Q", "uint64_val"),
}


def numbers(tensor: Any, count: int) -> Sequence[float]:
    """Return the tensor's numbers, or nothing unless it holds exactly `count` real numbers."""
    if tensor.dtype not in DTYPES:
        return ()
    code, field = DTYPES[tensor.dtype]
    found: Sequence[Any] = getattr(tensor, field)
    content = tensor.tensor_content
    if content and len(content) == count * struct.calcsize(code):
        found = struct.unpack(f"<{count}{code}", content)
    if len(found) != count:
        return ()
    if tensor.dtype == HALF:
        return [struct.unpack("<e", struct.pack("<H", bits & 0xFFFF))[0] for bits in found]
    if tensor.dtype == BFLOAT16:  # A bfloat16 is the upper half of a float32.
        return [struct.unpack("<f", struct.pack("<HH", 0, bits & 0xFFFF))[0] for bits in found]
    return [float(number) for number in found]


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
