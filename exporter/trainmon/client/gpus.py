"""This process's GPUs, through NVML, which starts no CUDA. It can hang, so keep it off the training thread."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pynvml

from trainmon.client.identity import local_rank


def own_gpus() -> list[str]:
    """Return the UUIDs of this process's GPUs, as far as the launcher's variables determine them."""
    visible, local = os.environ.get("CUDA_VISIBLE_DEVICES"), local_rank()
    if visible is None and local is None:
        return []  # The process may use any GPU, or none.
    try:
        handles = _handles().values()
        uuids, names = [*map(pynvml.nvmlDeviceGetUUID, handles)], [*map(pynvml.nvmlDeviceGetName, handles)]
    except pynvml.NVMLError:
        return []
    # CUDA puts the fastest card first, which is NVML's order only if they are all alike.
    ordered = len(set(names)) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    items = map(str, range(len(uuids))) if visible is None else map(str.strip, visible.split(","))
    found = []
    for item in items:
        by_index = uuids[int(item) :][:1] if item.isdecimal() and ordered else []
        matches = [uuid for uuid in uuids if uuid.startswith(item)] if item.startswith("GPU-") else by_index
        if item.startswith("MIG-"):
            matches = _parent_of(item)
        if len(matches) != 1:
            break  # CUDA also ignores everything from the first invalid entry on.
        found += matches
    return found if local is None or len(found) == 1 else found[local : local + 1]


def gpu_scalars(own: Sequence[str]) -> dict[str, float]:
    """Return the readings of the given GPUs, or of all GPUs if none is given."""
    values: dict[str, float] = {}
    with suppress(pynvml.NVMLError):
        for index, handle in _handles().items():
            if own and pynvml.nvmlDeviceGetUUID(handle) not in own:
                continue
            with suppress(pynvml.NVMLError):
                values[f"gpu/{index}/temperature_celsius"] = pynvml.nvmlDeviceGetTemperature(handle, 0)
            with suppress(pynvml.NVMLError):
                values[f"gpu/{index}/utilization_percent"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            with suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
                values[f"gpu/{index}/memory_used_mib"] = memory.used / 2**20
    return values


def _parent_of(instance: str) -> list[str]:
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(instance)
        return [pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle))]
    return []


def _handles() -> dict[int, Any]:
    """NVML also counts the GPUs that a cgroup denies us. CUDA leaves them out, and so does this."""
    pynvml.nvmlInit()  # NVML is reference-counted. It stays open, since the job may use it too.
    handles = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pynvml.nvmlDeviceGetUUID(handle)
            handles[index] = handle
    return handles
