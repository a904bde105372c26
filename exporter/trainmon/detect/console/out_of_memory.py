"""The figures of a GPU's out-of-memory error, and who else was on the card."""

import re
from collections.abc import Iterator

from trainmon.detect.amounts import size
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized
from trainmon.model.gpu import Holder

_SIZE = r"(\d{1,9}(?:\.\d+)?) ?(KiB|MiB|GiB|bytes)"
_UNITS = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
FRAGMENTED_GIB = 0.5  # PyTorch always reserves a little that it does not use.
CROWDED_SHARE = 0.15  # A desktop, or the other ranks' CUDA contexts, take less of a GPU than this.
MAX_NAMED = 3
CONTEXT_GIB = 2  # A process may hold this much outside PyTorch's allocator.


def _sizes(pattern: str, evidence: str) -> list[float]:
    return [float(number) * _UNITS[unit] for number, unit in re.findall(pattern, evidence)]


def _size(evidence: str, *patterns: str) -> float:
    """PyTorch reworded the message in 2.1, so a figure has several patterns."""
    return next((gib for pattern in patterns for gib in _sizes(pattern, evidence)), 0.0)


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
    return min((gib for gib in listed if gib >= reserved), default=reserved + CONTEXT_GIB)


_TOTAL, _FREE = (f"total capaci?ty of {_SIZE}", f"{_SIZE} total capacity"), f"{_SIZE} (?:is )?free"


def _others(evidence: str) -> float | None:
    """Return the GiB that other processes held at the moment of the error, if the message shows it."""
    total, own = _size(evidence, *_TOTAL), _own(evidence)
    return total - _size(evidence, _FREE) - own if total and own is not None else None


def is_crowded(evidence: str) -> bool:
    return (_others(evidence) or 0) >= max(1, CROWDED_SHARE * _size(evidence, *_TOTAL))


def short_evidence(evidence: str) -> str:
    """PyTorch goes on for 600 characters after the figures that `figures` tells."""
    return re.sub(f"(Tried to allocate {_SIZE})(?=.*total capac).*", r"\1.", evidence, count=1)


def figures(diagnosis: Diagnosis) -> Localized | None:
    """Say what was asked for and what was free. The error's figures are preferred, as the driver's are a little older."""
    text, room = diagnosis.evidence, diagnosis.room
    if not (asked := re.search(f"(?:[Tt]ried|trying) to allocate {_SIZE}", text)):
        return None
    wanted = " ".join(asked.groups())
    stated = re.search(_FREE, text), re.search(_TOTAL[0], text) or re.search(_TOTAL[1], text)
    if stated[0] and stated[1]:
        free, total = " ".join(stated[0].groups()), " ".join(stated[1].groups())
    elif room and room.free is not None:
        free, total = size(room.free), size(room.total)
    else:
        return Localized(f"It asked for {wanted}.", f"它申请了 {wanted}。")
    return Localized(
        f"It asked for {wanted}, with {free} free of {total}.",
        f"它申请了 {wanted}，而 {total} 中只剩 {free}。",
    )


def _neighbours(diagnosis: Diagnosis) -> list[Holder]:
    """Return the other processes on the card, without any that is too large to fit the error's own figures."""
    others = _others(diagnosis.evidence)
    known = diagnosis.room.neighbours if diagnosis.room else ()
    return [each for each in known if others is None or (each.memory_bytes or 0) / 2 <= others * 2**30]


def neighbours(diagnosis: Diagnosis) -> Localized | None:
    if diagnosis.room and (found := _neighbours(diagnosis)):
        en, zh = holder_list(found)
        return Localized(
            f"Also on GPU {diagnosis.room.gpu}: {en}.", f"GPU {diagnosis.room.gpu} 上还有：{zh}。"
        )
    if not is_crowded(diagnosis.evidence):
        return None
    held = f"{_others(diagnosis.evidence):.0f} GiB"
    # In a container the process lists itself too, so only one that knows its own share names another.
    listed = (
        re.findall(r"Process (\d+) has", diagnosis.evidence)
        if "this process has" in diagnosis.evidence
        else ()
    )
    which = f" (PID {', '.join(listed[:MAX_NAMED])})" if listed else ""
    return Localized(
        f"Other processes hold about {held} of it{which}.", f"其中约 {held} 被其他进程占用{which}。"
    )


def holder_list(holders: list[Holder]) -> Localized:
    """Name the largest, as in "python (alice, PID 2470) with 73.7 GiB"."""
    en, zh = [], []
    for each in sorted(holders, key=lambda each: -(each.memory_bytes or 0))[:MAX_NAMED]:
        who = ", ".join(filter(None, (each.user, f"PID {each.pid}" if each.pid else "")))
        held = size(each.memory_bytes) if each.memory_bytes else ""
        en.append((each.name or "a process") + (who and f" ({who})") + (held and f" with {held}"))
        zh.append((each.name or "一个进程") + (who and f"（{who}）") + (held and f"占用 {held}"))
    if more := len(holders) - len(en):
        en, zh = [*en, f"{more} more"], [*zh, f"另有 {more} 个进程"]
    return Localized("; ".join(en), "；".join(zh))


def crowding(diagnosis: Diagnosis) -> Iterator[Localized]:
    """Yield advice if others hold so much that the job's own size is not the trouble."""
    held = sum(each.memory_bytes or 0 for each in _neighbours(diagnosis))
    if diagnosis.room and held >= CROWDED_SHARE * diagnosis.room.total:
        yield Localized(
            "Another process holds the memory: wait for it, or choose a free GPU with CUDA_VISIBLE_DEVICES.",
            "显存被其他进程占用：请等它结束，或用 CUDA_VISIBLE_DEVICES 换一张空闲的卡。",
        )
    elif is_crowded(diagnosis.evidence):
        yield Localized(
            "Another process holds the memory: choose a free GPU with CUDA_VISIBLE_DEVICES."
            " If it is a rank of this job, give each rank its own device, and load checkpoints with map_location='cpu'.",
            "显存被其他进程占用：请用 CUDA_VISIBLE_DEVICES 换一张空闲的卡。"
            "如果它是本任务的其他 rank，请让每个 rank 使用各自的卡，并用 map_location='cpu' 加载检查点。",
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
