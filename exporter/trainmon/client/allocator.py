"""PyTorch's own count of GPU memory. Only the training thread may ask: CUDA calls from another break graph capture."""

import sys
from typing import Any

from trainmon.model.push_protocol import Allocator


def devices_in_use() -> list[int]:
    """Those on which PyTorch holds memory already, so that asking about them starts nothing."""
    cuda = _cuda()
    if not (cuda and cuda.is_initialized()):
        return []
    devices = [device for device in range(cuda.device_count()) if cuda.memory_reserved(device)]
    return devices if cuda.current_device() not in devices or not cuda.is_current_stream_capturing() else []


def read_allocator(device: int) -> tuple[Allocator, int]:
    """With the bytes that are in use outside the allocator: CUDA's context, and other processes."""
    cuda = _cuda()
    stats, (free, total) = cuda.memory_stats(device), cuda.mem_get_info(device)
    reserved = stats["reserved_bytes.all.current"]
    fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1)(device)  # from PyTorch 2.6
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
    uuid = getattr(_cuda().get_device_properties(device), "uuid", None)  # from PyTorch 2.5
    return None if uuid is None else f"GPU-{uuid}"


def _cuda() -> Any:
    return sys.modules.get("torch.cuda")
