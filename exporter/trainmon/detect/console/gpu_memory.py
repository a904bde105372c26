"""What the figures in PyTorch's out-of-memory message show."""

import re
from collections.abc import Iterator

from trainmon.model.finding import Localized

_SIZE = r"(\d{1,9}(?:\.\d+)?) ?(KiB|MiB|GiB|bytes)"
_UNITS = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
FRAGMENTED_GIB = 0.5  # PyTorch always reserves a little that it does not use.
CROWDED_SHARE = 0.15  # A desktop, or the other ranks' CUDA contexts, take less of a GPU than this.
CONTEXT_GIB = 2  # A process may hold this much outside PyTorch's allocator.


def _sizes(pattern: str, evidence: str) -> list[float]:
    return [float(number) * _UNITS[unit] for number, unit in re.findall(pattern, evidence)]


def _size(evidence: str, *patterns: str) -> float:
    """PyTorch reworded the message in 2.1, so a figure has several patterns."""
    return next((size for pattern in patterns for size in _sizes(pattern, evidence)), 0.0)


def _reserved(evidence: str) -> float:
    allocated = _size(evidence, f"{_SIZE} is allocated by PyTorch")
    idle = _size(evidence, f"{_SIZE} is reserved by PyTorch but unallocated")
    return allocated + idle or _size(evidence, f"{_SIZE} reserved in total")


def _own(evidence: str) -> float | None:
    """Return what the failed process held, if the message shows it."""
    if stated := _size(evidence, f"this process has {_SIZE}"):
        return stated
    # In a container the process does not know its own id, and lists itself among the others.
    reserved, listed = _reserved(evidence), _sizes(rf"Process \d+ has {_SIZE}", evidence)
    if not reserved:
        return max(listed, default=None)
    return min((size for size in listed if size >= reserved), default=reserved + CONTEXT_GIB)


def other_processes(evidence: str) -> Iterator[Localized]:
    total = _size(evidence, f"total capaci?ty of {_SIZE}", f"{_SIZE} total capacity")
    free, own = _size(evidence, f"{_SIZE} (?:is )?free"), _own(evidence)
    if total and own is not None and (others := total - free - own) >= max(1, CROWDED_SHARE * total):
        yield Localized(
            f"Another process holds the GPU: about {others:.0f} of its {total:.0f} GiB are not this one's. Find it with"
            " nvidia-smi and end it, or choose a free GPU with CUDA_VISIBLE_DEVICES. If it is a rank of this job,"
            " give each rank its own device, and load checkpoints with map_location='cpu'.",
            f"这张卡被其他进程占用：{total:.0f} GiB 中约有 {others:.0f} GiB 不属于本进程。用 nvidia-smi 找到并结束它，"
            "或用 CUDA_VISIBLE_DEVICES 换一张空闲的卡。如果它是本任务的其他 rank，请让每个 rank 使用各自的卡，"
            "并用 map_location='cpu' 加载检查点。",
        )


def fragmentation(evidence: str) -> Iterator[Localized]:
    idle = _size(evidence, f"{_SIZE} is reserved by PyTorch but unallocated")
    if allocated := _size(evidence, f"{_SIZE} already allocated"):
        idle = _reserved(evidence) - allocated
    if idle >= max(FRAGMENTED_GIB, _size(evidence, f"Tried to allocate {_SIZE}")):
        yield Localized(
            f"{idle:.2f} GiB was reserved but unallocated, which points to fragmentation: "
            "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            f"有 {idle:.2f} GiB 显存已预留却未分配，可能是碎片化：请设置 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True。",
        )
