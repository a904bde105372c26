"""Capturing a value now and reading it later, so that the training thread never waits for a device."""

import ctypes
import numbers
import sys
from collections import deque
from collections.abc import Mapping
from functools import cache
from typing import Any

from trainmon.client.warn import reraise_if_users, warn_once
from trainmon.model.push_protocol import MAX_STEP

SLOTS = 65_536
UNWRITTEN = 0x7FF8_7472_6169_6E6D  # No arithmetic produces this NaN.


class PinnedSlots:
    """Pinned host memory that a GPU writes to asynchronously. Reading it needs no CUDA call."""

    def __init__(self) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):  # An inference tensor could be written only in inference mode.
            self.tensor = torch.empty(
                SLOTS, dtype=torch.float64, device="cpu", pin_memory=torch.cuda.is_available()
            )
        self.bits = (ctypes.c_uint64 * SLOTS).from_address(self.tensor.data_ptr())
        self.numbers = (ctypes.c_double * SLOTS).from_address(self.tensor.data_ptr())
        self.free = deque(range(SLOTS))


pinned_slots = cache(PinnedSlots)


class InFlight:
    """A number on its way from a GPU."""

    _slot: int | None = None

    def __init__(self, tensor: Any) -> None:
        self._slots = slots = pinned_slots()
        if not slots.free:
            raise ValueError("too many values are waiting for the GPU")
        self._slot = slot = slots.free.popleft()
        slots.bits[slot] = UNWRITTEN
        slots.tensor[slot].copy_(tensor.reshape(()).double(), non_blocking=True)

    @property
    def arrived(self) -> bool:
        return self._slot is not None and self._slots.bits[self._slot] != UNWRITTEN

    def __float__(self) -> float:
        assert self._slot is not None
        return float(self._slots.numbers[self._slot])

    def __del__(self) -> None:
        if self._slot is not None and self.arrived:  # Until it arrives, the GPU may still write there.
            self._slots.free.append(self._slot)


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
    if device != "cuda":
        return value.clone() if hasattr(value, "clone") else value
    if sys.modules["torch"].cuda.is_current_stream_capturing():
        raise ValueError("it has no value while a CUDA graph is captured")
    return InFlight(value)


def take_step(step: Any) -> int:
    if not abs(whole := int(step)) <= MAX_STEP:
        raise ValueError(f"the step {whole} is out of range")
    return whole


def take_all(values: Mapping[Any, Any], prefix: str = "") -> dict[Any, Any]:
    taken: dict[Any, Any] = {}
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    for key, value in values.items():
        tag, kind = f"{prefix}{key}" if prefix else key, type(value)
        try:
            # Reading it at once is cheaper than any copy.
            if kind is tensor and getattr(value, "is_cpu", False):
                taken[tag] = float(value.item())
            elif kind is float or kind is int:
                taken[tag] = float(value)
            elif isinstance(value, Mapping):
                taken |= take_all(value, f"{tag}/")
            elif value is not None:
                taken[tag] = take(value)
        except Exception as error:
            reraise_if_users(error)
            warn_once("bad value", f"log() skips {tag!r:.80}, and any other bad value: {error}")
    return taken


def take_count(count: Any) -> Any:
    try:
        count = float(count) if type(count) is int else take(count)
        if type(count) is float and not 0 <= count < MAX_STEP:
            raise ValueError(f"{count} is not a count")
    except Exception as error:
        reraise_if_users(error)
        warn_once("bad count", f"log() skips a count of samples or tokens: {error}")
        return None
    return count
