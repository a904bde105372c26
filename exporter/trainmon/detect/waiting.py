"""A run that waits: all its ranks for data, or the others for one rank."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from trainmon.detect.amounts import duration
from trainmon.detect.console.settings import WORKERS, lookup
from trainmon.detect.detector import Detector
from trainmon.model.finding import Finding, Localized, join
from trainmon.model.run import Setting

STARVED, FED = 0.2, 0.12  # These are shares of the step.
# This higher bar applies if the GPU's load is unknown, since the GPU may work during the wait.
SURELY_STARVED = 0.5
LOW_UTILIZATION = 50
# A straggler is reported when the others wait the first share of a step, and cleared below the second.
BEHIND, LEVEL = 0.2, 0.1
STANDARD_ERRORS = 4
NOTABLE_SECONDS = 60.0  # A smaller cost is not mentioned, so a finished run's finding keeps no forecast.

TIME_THEM = Localized(
    "Measure it: `for batch in run.batches(loader)`.", "可用 `for batch in run.batches(loader)` 实测。"
)
PREPARE = Localized(
    "Move decoding and tokenising out of the training loop, and keep the data on a local disk.",
    "把解码和分词挪到训练之前完成，并把数据放在本地磁盘上。",
)


class RankPace(NamedTuple):
    """How a rank has spent its recent steps. Each share is of their time."""

    rank: int
    host: str = ""
    data_wait: float | None = None
    peer_wait: float | None = None
    looks: int = 0  # `peer_wait` is estimated from this many samples.
    has_gpu: bool = False
    utilization: float | None = None
    clock: float | None = None


class Load(NamedTuple):
    """What a run's processes do, as seen from outside."""

    processes: int
    cores: float
    blocked: int  # This many wait for storage.


class Circumstances(NamedTuple):
    step: int | None
    time_left: float | None
    settings: Mapping[str, Setting]
    cores: int | None  # Each rank may use this many.


class _Wait(Detector):
    _judged = False
    _worst = 0.0

    @property
    def ready(self) -> bool:
        return self._judged

    def _report(
        self, share: float, message: Localized, advice: Sequence[Localized], run: Circumstances
    ) -> None:
        """It is worded again each time, since a wait that begins mid-run is found before it fills the window."""
        found = Finding(
            self.kind, "warning", self.finding.step if self.finding else run.step, message, (*advice,)
        )
        if share > self._worst or not self.finding:
            self._worst, self.resolved = share, found
        self.finding = replace(found, message=join(message, _cost(share, run)))


class DataWait(_Wait):
    kind = "data_wait"
    share: float | None = None  # The GPU, if any, stands idle for this share of the step.

    def judge(self, ranks: Sequence[RankPace], run: Circumstances) -> None:
        """The rank that waits least speaks for the run. One that waits more than the others is a straggler."""
        if not (timed := [each for each in ranks if each.data_wait is not None]):
            return
        least = min(timed, key=lambda each: each.data_wait or 0)
        # The CPU runs ahead of the GPU, so its wait costs only as much as the GPU is idle.
        share = self.share = min(least.data_wait or 0, 1 - (least.utilization or 0) / 100)
        unseen = least.has_gpu and least.utilization is None
        self._judged = True
        if share < (FED if self.finding else SURELY_STARVED if unseen else STARVED):
            self.finding = None
        else:
            message = Localized(
                f"It waits for data for {share:.0%} of each step.", f"每一步有 {share:.0%} 的时间在等待数据。"
            )
            self._report(share, message, (*_on_workers(run), PREPARE), run)

    def infer(self, utilization: float, load: Load, run: Circumstances) -> None:
        """Judge a run that has no timings by its GPUs and its processes."""
        self._judged = True
        if utilization >= LOW_UTILIZATION:
            self.finding = None
        elif self.finding is None and (reason := _likely_reason(load)):
            message = Localized(
                f"It is likely waiting for data: its GPUs are {utilization:.0f}% busy, and {reason.en}.",
                f"很可能在等待数据：GPU 利用率为 {utilization:.0f}%，且{reason.zh}。",
            )
            self.finding = self.resolved = Finding(
                "data_wait", "warning", run.step, message, (*_on_workers(run), PREPARE, TIME_THEM)
            )


def _likely_reason(load: Load) -> Localized | None:
    if load.blocked:
        return Localized("its processes are blocked on storage", "其进程阻塞在存储上")
    if load.processes > 2 and load.cores > 0.7 * (load.processes - 1):
        return Localized("its loader's workers are always busy", "其数据加载 worker 一直处于满载")
    if load.processes <= 2 and load.cores > 0.8:
        return Localized(
            "one busy process does all the rest, with no loader's workers",
            "其余工作全由一个满载的进程完成，没有数据加载 worker",
        )
    return None


def _cost(share: float, run: Circumstances) -> Localized | None:
    if not run.time_left or share * run.time_left < NOTABLE_SECONDS:
        return None
    lost, left = duration(share * run.time_left), duration(run.time_left)
    return Localized(
        f"That will cost {lost.en} of the {left.en} that are left.",
        f"剩余的 {left.zh}中将因此浪费 {lost.zh}。",
    )


def _on_workers(run: Circumstances) -> Iterator[Localized]:
    found = lookup(run.settings, WORKERS)
    name, workers = (found[0], int(found[1])) if found else ("num_workers", None)
    cores = run.cores
    if workers is None or cores is None:
        now = (
            Localized("", "")
            if workers is None
            else Localized(f", which is {workers}", f"（当前为 {workers}）")
        )
        yield Localized(f"Raise the loader's {name}{now.en}.", f"调大数据加载器的 {name}{now.zh}。")
    elif workers < cores:
        more = min(cores, max(8, 2 * workers))
        yield Localized(
            f"{name} is {workers}, and each rank has {_cores(cores)}: try {more}.",
            f"{name} 当前为 {workers}，每个 rank 可用 {cores} 个核心：可改为 {more}。",
        )
    else:
        yield Localized(
            f"{name} is {workers} already, and each rank has only {_cores(cores)}: ask for more cores.",
            f"{name} 已经是 {workers}，而每个 rank 只有 {cores} 个核心：请申请更多 CPU。",
        )


def _cores(count: int) -> str:
    return f"{count} core{'s' * (count != 1)}"


class Lag(NamedTuple):
    rank: RankPace
    share: float
    reason: Localized
    advice: Localized


class Straggler(_Wait):
    kind = "straggler"

    def judge(self, ranks: Sequence[RankPace], run: Circumstances) -> None:
        if len(ranks) < 2:
            return
        self._judged = True
        least = LEVEL if self.finding else BEHIND
        lag = next((each for each in _lags(ranks) if each.share >= least), None)
        if lag is None:
            self.finding = None
            return
        rank, host = lag.rank.rank, lag.rank.host
        message = Localized(
            f"The other ranks wait for rank {rank}{host and f' on {host}'} for {lag.share:.0%} "
            f"of each step: {lag.reason.en}.",
            f"其他 rank 每一步有 {lag.share:.0%} 的时间在等待 rank {rank}{host and f'（{host}）'}：{lag.reason.zh}。",
        )
        self._report(lag.share, message, [lag.advice], run)


def _lags(ranks: Sequence[RankPace]) -> Iterator[Lag]:
    """Yield the rank that stands out on each sign, the most telling sign first."""
    if found := _highest({each: each.data_wait for each in ranks}):
        advice = Localized(
            "Look at that rank's share of the data, its storage and its loader's workers.",
            "检查该 rank 的数据分片、存储和数据加载 worker。",
        )
        yield Lag(*found, Localized("its data comes late", "它的数据来得慢"), advice)
    # A light load lowers the clock too, and then the GPU is not what holds the rank up.
    if found := _highest({each: each.clock and -each.clock for each in ranks}):
        rank, slower = found
        usual = (rank.clock or 0) + slower
        if (rank.utilization or 0) > 80 and usual:
            reason = Localized(
                f"its GPU runs at {rank.clock:.0f} MHz, and theirs at {usual:.0f}",
                f"它的 GPU 频率为 {rank.clock:.0f} MHz，其他为 {usual:.0f}",
            )
            advice = Localized(
                "Check that GPU's cooling and power limit, or leave it out.",
                "检查该 GPU 的散热和功耗上限，或将其排除。",
            )
            yield Lag(rank, slower / usual, reason, advice)
    reason = Localized("its own work on the host takes longer", "它在主机上的计算更慢")
    advice = Localized(
        "Look for other work on that rank's cores, and for code that only it runs, with `py-spy top`.",
        "检查该 rank 的 CPU 核心是否被其他任务占用，并用 `py-spy top` 查找只有它执行的代码。",
    )
    found = _highest({each: None if each.peer_wait is None else -each.peer_wait for each in ranks})
    if found and found[1] > STANDARD_ERRORS * (0.5 / max(1, found[0].looks)) ** 0.5:
        yield Lag(*found, reason, advice)
    # A GPU that waits for a peer reads as busy, so the idlest one belongs to the rank that is late.
    if found := _highest(
        {each: None if each.utilization is None else -each.utilization / 100 for each in ranks}
    ):
        yield Lag(*found, reason, advice)


def _highest(values: Mapping[RankPace, float | None]) -> tuple[RankPace, float] | None:
    """Return the rank with the highest value, and by how much that exceeds the others' median."""
    known = {rank: value for rank, value in values.items() if value is not None}
    if len(known) < 2:
        return None
    top = max(known, key=known.__getitem__)
    return top, known.pop(top) - median(known.values())
