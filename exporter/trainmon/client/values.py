"""Capturing a value now and reading it later, so that the training thread never waits for a device."""

import ctypes
import numbers
import sys
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from trainmon.client.warn import reraise_if_users, warn_once
from trainmon.model.push_protocol import MAX_STEP

SLOTS = 65_536
# No arithmetic produces this NaN. Twice in a row, these four bytes are a NaN of eight.
UNWRITTEN = 0x7FF8_696D.to_bytes(4, sys.byteorder)


class PinnedSlots:
    """A ring of pinned host memory that a GPU writes to asynchronously. Reading it needs no CUDA call."""

    def __init__(self, dtype: Any) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):  # An inference tensor could be written only in inference mode.
            self.tensor = torch.zeros(SLOTS, dtype=dtype, device="cpu", pin_memory=torch.cuda.is_available())
        size = self.tensor.element_size()
        as_number: Any = {4: "f", 8: "d"}[size]
        as_bits: Any = {4: "I", 8: "Q"}[size]
        memory = memoryview((ctypes.c_char * (size * SLOTS)).from_address(self.tensor.data_ptr())).cast("B")
        self.numbers: Any = memory.cast(as_number)
        self.bits: Any = memory.cast(as_bits)
        self._blank: Any = memoryview(UNWRITTEN * (memory.nbytes // 4)).cast(as_bits)
        self.unwritten = self._blank[0]
        self.taken = bytearray(SLOTS)
        self._next, self._lock = 0, threading.RLock()

    def claim(self, count: int) -> int:
        """Return the first of so many slots in a row. A GPU may still write into one that was given up unwritten."""
        with self._lock:
            start = self._next if self._next + count <= SLOTS else 0
            end = self._next = start + count
            if end > SLOTS or 1 in self.taken[start:end] or self.unwritten in self.bits[start:end]:
                raise ValueError("too many values are waiting for the GPU")
            self.taken[start:end] = b"\1" * count
        self.bits[start:end] = self._blank[:count]
        return start


pinned_slots = cache(PinnedSlots)


class Transfer:
    """Tensors of one type on their way from one GPU. However many they are, they cost it at most three operations."""

    start = end = 0

    def __init__(self, tensors: list[Any]) -> None:
        torch = sys.modules["torch"]
        numbers = torch.stack(tensors)
        if numbers.requires_grad:
            numbers = numbers.detach()
        if numbers.dtype is not torch.float32:  # Most are, and a conversion is one more kernel.
            numbers = numbers.double()
        self.slots = slots = pinned_slots(numbers.dtype)
        self.start = start = slots.claim(len(tensors))
        self.end = end = start + len(tensors)
        try:
            slots.tensor[start:end].copy_(numbers, non_blocking=True)
        except BaseException:  # Nothing will write there.
            for slot in range(start, end):
                slots.bits[slot] = 0
            raise

    def __del__(self) -> None:
        if self.end:
            self.slots.taken[self.start : self.end] = bytes(self.end - self.start)


class InFlight:
    """One number of a transfer."""

    __slots__ = ("_slot", "_transfer")

    def __init__(self, transfer: Transfer, slot: int) -> None:
        self._transfer, self._slot = transfer, slot

    @property
    def arrived(self) -> bool:
        slots = self._transfer.slots
        return bool(slots.bits[self._slot] != slots.unwritten)

    def __float__(self) -> float:
        if not self.arrived:
            raise ValueError("the GPU never gave its value")
        return float(self._transfer.slots.numbers[self._slot])


def fetch(tensors: dict[Any, Any]) -> dict[Any, InFlight]:
    """Start to copy CUDA tensors of no dimension. Stacking two types would round one of them."""
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise ValueError("it has no value while a CUDA graph is captured")
    groups: dict[tuple[object, int], dict[Any, Any]] = {}
    for tag, tensor in tensors.items():
        groups.setdefault((tensor.dtype, tensor.get_device()), {})[tag] = tensor
    found = {}
    for group in groups.values():
        transfer = Transfer([*group.values()])
        for slot, tag in enumerate(group, transfer.start):
            found[tag] = InFlight(transfer, slot)
    return found


def is_on_gpu(value: Any) -> bool:
    return getattr(getattr(value, "device", None), "type", "") == "cuda" and hasattr(value, "detach")


def take(value: Any) -> Any:
    """Return a snapshot that `float` can read on another thread, and that holds no autograd graph."""
    if isinstance(value, numbers.Number):
        return float(value)  # type: ignore[arg-type]
    shape = getattr(value, "shape", ())
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or any(size != 1 for size in shape):
        raise ValueError(
            f"a {type(value).__name__}{f' of shape {tuple(shape)}' if shape else ''} is not a number"
        )
    if hasattr(value, "__array_interface__"):  # A NumPy array may be changed later.
        return float(value.item())
    if not hasattr(value, "detach"):
        return value  # JAX and TensorFlow arrays are immutable.
    value = value.detach()
    if hasattr(value, "placements"):
        if not all(placement.is_replicate() for placement in value.placements):
            raise ValueError("reading a sharded DTensor is a collective; pass `.full_tensor()`")
        value = value.to_local()
    device = getattr(getattr(value, "device", None), "type", "")
    if device in ("mps", "xla"):
        raise ValueError(f"a tensor on {device} cannot be read without waiting; pass `.item()`")
    if device == "cuda":
        return value.reshape(())  # The caller fetches it, together with the call's others.
    return value.clone() if hasattr(value, "clone") else value


def take_step(step: Any) -> int:
    if not abs(whole := int(step)) <= MAX_STEP:
        raise ValueError(f"the step {whole} is out of range")
    return whole


def take_all(values: Mapping[Any, Any]) -> dict[Any, Any]:
    taken: dict[Any, Any] = {}
    on_gpu: dict[Any, Any] = {}
    _take_each(values, "", taken, on_gpu)
    try:
        return taken | fetch(on_gpu) if on_gpu else taken
    except Exception as error:
        _skip([*on_gpu], error)
        return taken


def _take_each(values: Mapping[Any, Any], prefix: str, taken: dict[Any, Any], on_gpu: dict[Any, Any]) -> None:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    for key, value in values.items():
        tag, kind = f"{prefix}{key}" if prefix else key, type(value)
        try:
            if kind is tensor and value.is_cuda and not value.ndim:
                on_gpu[tag] = value
            # Reading it at once is cheaper than any copy.
            elif kind is tensor and getattr(value, "is_cpu", False):
                taken[tag] = float(value.item())
            elif kind is float or kind is int:
                taken[tag] = float(value)
            elif isinstance(value, Mapping):
                _take_each(value, f"{tag}/", taken, on_gpu)
            elif value is not None:
                snapshot = take(value)
                (on_gpu if is_on_gpu(snapshot) else taken)[tag] = snapshot
        except Exception as error:
            _skip(tag, error)


def _skip(tag: object, error: Exception) -> None:
    reraise_if_users(error)
    warn_once("bad value", f"log() skips {tag!r:.80}, and any other bad value: {error}")


def take_count(count: Any) -> Any:
    try:
        count = float(count) if type(count) is int else take(count)
        if type(count) is float and not 0 <= count < MAX_STEP:
            raise ValueError(f"{count} is not a count")
        if type(count) is not float and is_on_gpu(count):
            return fetch({"": count})[""]
    except Exception as error:
        reraise_if_users(error)
        warn_once("bad count", f"log() skips a count of samples or tokens: {error}")
        return None
    return count
