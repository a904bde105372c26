"""The processes that hold a GPU's memory."""

from collections.abc import Iterable
from typing import Any

from trainmon.model.gpu import Holder
from trainmon.sources.gpu.answers import nvml, optional

# Use the versioned names: on an old driver the plain ones raise something other than NVMLError.
_compute_processes = nvml("nvmlDeviceGetComputeRunningProcesses_v3")
_graphics_processes = nvml("nvmlDeviceGetGraphicsRunningProcesses_v3")


def read_holders(handles: Iterable[Any], own_pids: bool) -> tuple[Holder, ...] | None:
    """List the processes of one GPU, or of all its MIG devices. Return None if the driver does not say."""
    held: dict[tuple[int, int], int | None] = {}  # A process can be in both lists.
    for handle in handles:
        compute = optional(_compute_processes, handle)
        if compute is None:
            return None
        for process in [*(optional(_graphics_processes, handle) or ()), *compute]:
            held[process.pid, process.gpuInstanceId] = process.usedGpuMemory
    if any(pid in (0, 0xFFFFFFFF) for pid, _ in held):  # Early 535 drivers write entries of another size.
        return None
    return tuple(
        Holder(pid, _name(pid), size) if own_pids else Holder(None, None, size)
        for (pid, _), size in held.items()
    )


def _name(pid: int) -> str | None:
    """Return the kernel's 15-character name, never the command line, which can hold secrets."""
    try:
        with open(f"/proc/{pid}/comm", "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return None
