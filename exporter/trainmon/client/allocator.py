"""PyTorch's GPU memory statistics. Only the training thread may read them, or graph capture can break."""

import sys
from typing import Any

from trainmon.model.push_protocol import Allocator


def devices_in_use() -> list[int]:
    """Return the devices on which PyTorch already holds memory, so that a query creates no CUDA context."""
    cuda = _cuda()
    if not (cuda and cuda.is_initialized()):
        return []
    devices = [device for device in range(cuda.device_count()) if cuda.memory_reserved(device)]
    return devices if cuda.current_device() not in devices or not cuda.is_current_stream_capturing() else []


def read_allocator(device: int) -> tuple[Allocator, int]:
    """Return the allocator's statistics, and the bytes used outside it by CUDA and other processes."""
    cuda = _cuda()
    stats, (free, total) = cuda.memory_stats(device), cuda.mem_get_info(device)
    reserved = stats["reserved_bytes.all.current"]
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
    return allocator, total - free - reserved


def reset_peak(device: int) -> None:
    _cuda().reset_peak_memory_stats(device)


def uuid_of(device: int) -> str | None:
    uuid = getattr(_cuda().get_device_properties(device), "uuid", None)  # PyTorch has this from 2.5.
    return None if uuid is None else f"GPU-{uuid}"


def _cuda() -> Any:
    return sys.modules.get("torch.cuda")
