"""Memory or a disk that is filling steadily, and how long it has left."""

from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from trainmon.detect.amounts import duration, size
from trainmon.detect.detector import Detector
from trainmon.model.finding import Finding, Kind, Localized, Severity

PERIODS = (1 / 12, 1 / 2, 3)  # These are shares of --stall-after: by default 10 s, 1 min and 6 min.
KEPT, MIN_KEPT = 48, 24
MIN_GROWTH = 64 * 2**20
MIN_JITTERS = 4
MIN_SHARE_PER_QUARTER = 0.15  # A cache that has filled, or one checkpoint, is not steady growth.
HORIZON = 24 * 3600.0  # It is used when the run's own time left is unknown.
URGENT_SECONDS, URGENT_SHARE = 1800.0, 0.1


class Subject(NamedTuple):
    kind: Kind
    name: Localized
    advice: tuple[Localized, ...]


KEEP_FLOATS = Localized(
    "Look for tensors or results kept from every step; keep `loss.item()` and not `loss`.",
    "检查是否每步都在保留张量或结果；应保存 `loss.item()` 而不是 `loss`。",
)
SAVE = Localized("Make sure that a checkpoint is saved before then.", "确保在此之前已保存检查点。")
WORKERS = Localized(
    "If DataLoader workers grow, keep the dataset's index in NumPy arrays and not Python lists, or use fewer workers.",
    "若是 DataLoader 进程在增长，请用 NumPy 数组而非 Python 列表保存索引，或减少 worker 数。",
)
PRUNE = Localized(
    "Free some space, or keep fewer checkpoints (`save_total_limit`).",
    "清理空间，或少保留检查点（`save_total_limit`）。",
)
HOST_MEMORY = Subject("memory_growth", Localized("Host memory", "主机内存"), (KEEP_FLOATS, WORKERS, SAVE))
GPU_MEMORY = Subject("memory_growth", Localized("GPU memory", "显存"), (KEEP_FLOATS, SAVE))
DISK = Subject("disk_filling", Localized("The disk", "磁盘"), (PRUNE,))


class Sample(NamedTuple):
    time: float
    used: float
    step: int | None


class Growth(Detector):
    def __init__(self, subject: Subject, min_timeout: float) -> None:
        self.kind = subject.kind
        self._subject = subject
        self._scales = {period * min_timeout: deque[Sample](maxlen=KEPT) for period in PERIODS}
        self._has_room = False

    @property
    def ready(self) -> bool:
        """Growth that comes in steps shows only on the longest scale, which matters while room is short."""
        shortest, *_, longest = self._scales.values()
        return len(shortest if self._has_room else longest) >= MIN_KEPT

    def add(self, sample: Sample, free: float, run_left: float | None) -> None:
        self._has_room = free >= URGENT_SHARE * sample.used
        fresh = False
        for period, samples in self._scales.items():
            if not samples or sample.time - samples[-1].time >= period:
                samples.append(sample)
                fresh = True
        if not fresh:
            return
        # A longer view that has seen the growth stop does not overrule a shorter one that sees it begin.
        trends = [trend for samples in self._scales.values() if (trend := _trend(list(samples)))]
        rate, onset = max(trends, key=lambda trend: trend[0], default=(0.0, None))
        # A finding lasts until the time left is twice its threshold, so that it does not flap.
        horizon = run_left or HORIZON
        if not rate or free / rate >= horizon * (2 if self.finding else 1):
            self.finding = None
            return
        margin = 2 if self.finding and self.finding.severity == "critical" else 1
        urgent = (
            free / rate < margin * min(URGENT_SECONDS, horizon) and free < margin * URGENT_SHARE * sample.used
        )
        self.finding = self._finding("critical" if urgent else "warning", onset, rate, free)

    def _finding(self, severity: Severity, onset: int | None, rate: float, free: float) -> Finding:
        kind, name, advice = self._subject
        left, hourly = duration(free / rate), size(rate * 3600)
        message = Localized(
            f"{name.en} is filling at {hourly} an hour. The {size(free)} that is free will last about {left.en}.",
            f"{name.zh}正以每小时 {hourly} 的速度增长，剩余的 {size(free)} 约可维持 {left.zh}。",
        )
        return Finding(kind, severity, onset, message, advice)


def _trend(samples: list[Sample]) -> tuple[float, int | None] | None:
    """Return the bytes a second and the first step, if each quarter of the samples lies above the one before."""
    if len(samples) < MIN_KEPT:
        return None
    count = len(samples) // 4
    quarters = [samples[start : start + count] for start in range(len(samples) % 4, len(samples), count)]
    levels = [median(each.used for each in quarter) for quarter in quarters]
    growth = levels[-1] - levels[0]
    jitter = median(abs(b.used - a.used) for a, b in pairwise(samples))
    if growth < max(MIN_GROWTH, MIN_JITTERS * jitter) or any(
        b - a < MIN_SHARE_PER_QUARTER * growth for a, b in pairwise(levels)
    ):
        return None
    return growth / (quarters[-1][count // 2].time - quarters[0][count // 2].time), samples[0].step
