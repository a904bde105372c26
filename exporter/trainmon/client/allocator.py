"""PyTorch's GPU memory statistics. Only the training thread may read them, or graph capture can break."""

import sys
from typing import Any

from trainmon.client.warn import warn_once
from trainmon.model.push_protocol import Allocator

_untrusted: set[int] = set()  # On these devices PyTorch has counted memory that does not exist.


def devices_in_use() -> list[int]:
    """Return the devices on which PyTorch already holds memory, so that a query creates no CUDA context."""
    cuda = _cuda()
    if not (cuda and cuda.is_initialized()):
        return []
    devices = [device for device in range(cuda.device_count()) if cuda.memory_reserved(device)]
    return devices if cuda.current_device() not in devices or not cuda.is_current_stream_capturing() else []


def read_allocator(device: int) -> tuple[Allocator, int] | None:
    """Return the allocator's statistics, and the bytes used outside it by CUDA and other processes.

    A sleeping vLLM or SGLang frees memory that PyTorch goes on counting, and unified memory can exceed the card.
    The counts then say nothing of the room that is left, even between two sleeps, so there is no reading.
    """
    cuda = _cuda()
    stats, (free, total) = cuda.memory_stats(device), cuda.mem_get_info(device)
    reserved = stats["reserved_bytes.all.current"]
    if getattr(cuda.get_device_properties(device), "is_integrated", False):
        free = _available_host_bytes()  # CUDA takes the page cache for used, though the kernel gives it back.
    elif max(reserved + free, stats["allocated_bytes.all.peak"]) > total or _can_sleep():
        _untrusted.add(device)
    if device in _untrusted:
        warn_once(
            "phantom",
            "PyTorch counts GPU memory that is not in use, as with vLLM's sleep mode, so its counts are ignored",
        )
        return None
    # PyTorch has this function from 2.6.
    fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1)(device)
    allocator = Allocator(
        allocated=stats["allocated_bytes.all.current"],
        peak=stats["allocated_bytes.all.peak"],
        reserved=reserved,
        capacity=min(reserved + free, int(fraction * total)),
        retries=stats["num_alloc_retries"],
        failures=stats["num_ooms"],
    )
    return allocator, max(0, total - free - reserved)


def reset_peak(device: int) -> None:
    _cuda().reset_peak_memory_stats(device)


def uuid_of(device: int) -> str | None:
    """A MIG instance has a UUID of its own, which no GPU's series carries."""
    properties = _cuda().get_device_properties(device)
    uuid = getattr(properties, "uuid", None)  # PyTorch has this from 2.5.
    return None if uuid is None or " MIG " in properties.name else f"GPU-{uuid}"


def _can_sleep() -> bool:
    vllm = getattr(sys.modules.get("vllm.device_allocator.cumem"), "CuMemAllocator", None)
    return getattr(vllm, "instance", None) is not None


def _available_host_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().available)


def _cuda() -> Any:
    return sys.modules.get("torch.cuda")
