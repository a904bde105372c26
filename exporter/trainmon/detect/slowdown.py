"""A run that takes longer over a step than it used to, or than an earlier run of its script did."""

from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from trainmon.detect.detector import Detector
from trainmon.detect.gpu_signs import GpuSigns
from trainmon.model.finding import Finding, Localized, join

BLOCK_GAPS = 5
LONG_STRETCH = 2000
MIN_USUAL_BLOCKS = 5
SLOW_BLOCKS = 4
SLOW, RECOVERED = 1.3, 1.15
NEW_NORMAL_BLOCKS = 720
SHARING = Localized(
    "Look for another job on the same GPUs, CPUs or storage, and for longer samples.",
    "检查是否有其他任务争用 GPU、CPU 或存储，以及样本是否变长。",
)


class Gap(NamedTuple):
    seconds: float
    steps: int


class Slowdown(Detector):
    kind = "slowdown"

    def __init__(self, min_timeout: float, gpus: GpuSigns) -> None:
        """A slowdown must last `min_timeout` seconds."""
        self._gpus = gpus
        self._min_timeout = min_timeout
        self._last: tuple[int, float] | None = None
        self._block: list[Gap] = []
        self._block_seconds = 0.0
        self._usual: deque[float] = deque(maxlen=360)  # Each is one block's seconds per step.
        self._slow: list[float] = []
        self._onset = (0, 0.0)
        self._calm_blocks = 0

    @property
    def ready(self) -> bool:
        return len(self._usual) >= MIN_USUAL_BLOCKS

    @property
    def step_seconds(self) -> float | None:
        return median(self._usual) if self.ready else None

    def skip(self) -> None:
        """The time until the next step is not training."""
        self._last = None

    def stride(self, times: Sequence[float]) -> int:
        """Return n, where every nth step of a long stretch of quick steps tells as much as all of them."""
        if len(times) < LONG_STRETCH:
            return 1
        gap = median(times[index + 1] - times[index] for index in range(0, len(times) - 1, len(times) // 20))
        return (
            min(len(times) // 100, max(1, int(self._min_timeout / 12 / BLOCK_GAPS / gap)))
            if gap > 1e-9
            else 1
        )

    def add(self, step: int, time: float) -> None:
        last = self._last
        if last and step == last[0]:
            return
        self._last = (step, time)
        if last is None or step < last[0] or time <= last[1]:
            return
        if not (self._block or self._slow):
            self._onset = last
        self._block.append(Gap(time - last[1], step - last[0]))
        self._block_seconds += time - last[1]
        if len(self._block) >= BLOCK_GAPS and self._block_seconds >= self._min_timeout / 12:
            # The longest gap is left out, since it may hold an evaluation or a save.
            longest = max(self._block)
            step_seconds = (self._block_seconds - longest.seconds) / (
                sum(gap.steps for gap in self._block) - longest.steps
            )
            self._block, self._block_seconds = [], 0.0
            self._judge(step_seconds, time)

    def _judge(self, step_seconds: float, time: float) -> None:
        usual = self.step_seconds
        if not usual or step_seconds < usual * (RECOVERED if self.finding else SLOW):
            self._usual.append(step_seconds)
            self._calm_blocks += 1
            if not self.finding or self._calm_blocks >= SLOW_BLOCKS:
                self._close()
            return
        self._slow.append(step_seconds)
        self._calm_blocks = 0
        if len(self._slow) >= NEW_NORMAL_BLOCKS:
            self._usual.extend(self._slow)
            self._close()
        elif (
            not self.finding and len(self._slow) >= SLOW_BLOCKS and time - self._onset[1] >= self._min_timeout
        ):
            self.finding = self._finding(usual, median(self._slow))

    def _close(self) -> None:
        self._slow, self.finding = [], None

    def _finding(self, usual: float, now: float) -> Finding:
        step = self._onset[0]
        message = Localized(
            f"Since step {step} a step takes {now:.3g} s, where it took {usual:.3g} s.",
            f"自第 {step} 步起，每步耗时从 {usual:.3g} 秒增至 {now:.3g} 秒。",
        )
        return Finding("slowdown", "warning", step, join(message, self._gpus.why_slow()), (SHARING,))


class Speed(NamedTuple):
    """How fast one run of a script was. The history stores it."""

    run: str
    began: float
    step_seconds: float
    setup: dict[str, str]


class SlowerRun(Detector):
    kind = "slowdown"

    @property
    def ready(self) -> bool:
        return True

    def judge(self, own: Speed, earlier: Speed) -> None:
        ratio = own.step_seconds / earlier.step_seconds
        if ratio < (RECOVERED if self.finding else SLOW):
            self.finding = None
        elif self.finding is None:
            message = Localized(
                f"A step takes {own.step_seconds:.3g} s, {ratio:.2g} times as long as in {earlier.run}, "
                "an earlier run of the same script and settings.",
                f"每步耗时 {own.step_seconds:.3g} 秒，是此前相同脚本和配置的任务 {earlier.run} 的 {ratio:.2g} 倍。",
            )
            self.finding = Finding(
                "slowdown", "warning", None, join(message, _differences(own.setup, earlier.setup)), (SHARING,)
            )


def _differences(now: Mapping[str, str], then: Mapping[str, str]) -> Localized:
    changed = [
        (key, now.get(key, "-"), then.get(key, "-"))
        for key in {**then, **now}
        if now.get(key) != then.get(key)
    ]
    if not changed:
        return Localized("Nothing that trainmon sees differs.", "trainmon 可见的环境没有任何不同。")
    return Localized(
        "What differs: " + "; ".join(f"{key} is {new}, and was {old}" for key, new, old in changed[:6]) + ".",
        "不同之处：" + "；".join(f"{key} 从 {old} 变为 {new}" for key, new, old in changed[:6]) + "。",
    )
