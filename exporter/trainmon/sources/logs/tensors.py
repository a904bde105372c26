"""The numbers in a TensorProto. TensorBoard's own decoder loads much more, and fails on bfloat16."""

import struct
from collections.abc import Sequence
from typing import Any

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
