"""What a run's silence means. Progress decides whether it is a hang; the other signs say which kind."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainmon.detect.amounts import duration
from trainmon.detect.collectives import Verdict, judge_collectives, rank_list
from trainmon.detect.gpu_faults import NOT_THE_CODE, remedy, what_failed
from trainmon.detect.gpu_signs import LOW_POWER, GpuSigns, GpuState
from trainmon.detect.outcome import is_near
from trainmon.model.finding import Finding, Localized, join
from trainmon.model.gpu import CardFault
from trainmon.model.host import Activity
from trainmon.model.push_protocol import Collective

MOVING_BYTES = 2**20  # This is per second.
BUSY_CORES = 0.1
START_UP_FACTOR = 8  # A job that is at work before its first steps gets this many phase timeouts.


class RankSigns(NamedTuple):
    rank: int
    step: int | None
    reporting: bool
    status: str | None  # This is the status of its process.
    gpu_idle: bool | None
    where: str  # Its training thread is on this line.
    waiting: bool | None  # That line is inside a collective.
    collectives: Sequence[Collective] = ()
    world: int = 0
    at_fault: bool = False  # Its collectives differ from the others'.


ProcessStatus = Literal["alive", "gone", "unknown"]
ProgressSource = Literal["pushes", "files", "console"]


@dataclass(frozen=True)
class Silence:
    seconds: float
    timeout: float
    phase_timeout: float  # A run that is visibly at work gets this longer one.
    progress_source: ProgressSource
    step: int | None
    stride: int
    total: int | None
    process: ProcessStatus
    supervised: bool  # A client or a launcher is to report the end, and has not done so.
    reporting: bool  # Its heartbeats still arrive.
    phase: str
    ranks: Sequence[RankSigns]
    activity: Activity | None
    gpus: GpuSigns
    starting: bool = False  # It has not made two steps yet.
    complete: bool = False  # Its output shows that its training has come to its end.
    moving: bool = False  # A training thread runs through its code, or the job prints something new.
    is_blind: bool = False  # Nothing is seen of it but its processes and GPUs.
    fault: CardFault | None = None

    @property
    def has_peers(self) -> bool:
        return max(len(self.ranks), len(self.gpus.now)) > 1

    @property
    def gpu_states(self) -> set[GpuState]:
        return self.gpus.states(peers=self.has_peers)


def is_overdue(silence: Silence) -> bool:
    """Whether the silence is too long to be healthy."""
    if silence.seconds <= silence.timeout:
        return False
    if silence.supervised:
        may_be_quiet = is_near(silence.step, silence.total, silence.stride)  # It may be in its last save.
    else:  # With no total, nothing tells a long evaluation in a console log from the end.
        may_be_quiet = silence.progress_source == "console" and not silence.total and not silence.complete
    if may_be_quiet and silence.seconds <= silence.phase_timeout:
        return False
    if silence.is_blind or not _at_work(silence):
        return True
    # Nothing says how often a job ought to print, so one that is known to run may stay quiet.
    if silence.progress_source == "console" and (silence.activity or silence.reporting):
        return False
    return silence.seconds > silence.phase_timeout * (START_UP_FACTOR if silence.starting else 1)


def is_stuck(silence: Silence) -> bool:
    """Whether nothing at all shows work. Busy cores do, unless they spin on a GPU that waits."""
    busy = silence.activity and silence.activity.cores > BUSY_CORES
    states = silence.gpu_states
    if "spinning" in states and "working" not in states and not silence.moving:
        return True
    return not (busy or _at_work(silence))


def shows_work(silence: Silence) -> bool:
    """Whether a job whose output is not seen counts as making progress. One with GPUs must use them."""
    if silence.gpu_states == {"idle"}:
        return bool(silence.activity and silence.activity.bytes_per_second > MOVING_BYTES)
    return _at_work(silence) if silence.activity else "working" in silence.gpu_states


def _at_work(silence: Silence) -> bool:
    """Whether it looks like an evaluation, a checkpoint or a compilation that nobody announced."""
    activity, states = silence.activity, silence.gpu_states
    if silence.moving or "working" in states or (activity and activity.bytes_per_second > MOVING_BYTES):
        return True
    if "spinning" in states:
        return False
    busy = activity.cores > BUSY_CORES if activity else silence.step is None
    return silence.progress_source == "console" and busy


def stall_finding(silence: Silence) -> Finding:
    time, step = duration(silence.seconds), silence.step
    phase = silence.phase and f" ({silence.phase})"
    if silence.is_blind:
        lead = Localized(f"It has shown no sign of work for {time.en}.", f"已 {time.zh}没有任何工作迹象。")
    elif silence.progress_source == "console" and step is None:
        lead = Localized(f"No new output for {time.en}.", f"已 {time.zh}没有新的输出。")
    elif step is None:
        lead = Localized(
            f"It never started: no step in {time.en}{phase}.",
            f"从未开始训练：{time.zh}内没有完成任何一步{phase}。",
        )
    else:
        of = (
            Localized(f" of {silence.total}", f"（共 {silence.total} 步）")
            if silence.total
            else Localized("", "")
        )
        lead = Localized(
            f"Stopped at step {step}{of.en}{phase}: no progress for {time.en}.",
            f"停在第 {step} 步{of.zh}{phase}：已 {time.zh}没有进展。",
        )
    if fault := silence.fault:
        return Finding(
            "stall", "critical", step, join(lead, what_failed(fault), NOT_THE_CODE), (remedy(fault),)
        )
    kind, advice = _kind(silence)
    suspect = _suspect(silence.ranks)
    if verdict := collective_verdict(silence.ranks):
        if verdict.advice:
            kind, suspect, advice = None, verdict.message, (verdict.advice, STACKS, RESTART)
        elif any(each.pending for rank in silence.ranks for each in rank.collectives):
            kind = verdict.message  # It has found no culprit, so the other signs still count.
        # gloo records no `recv` that waits, so the stacks and the GPUs know better.
        elif not (any(rank.waiting for rank in silence.ranks) or "spinning" in silence.gpu_states):
            kind, advice = verdict.message, (INPUT, STACKS, RESTART)
    elif COLLECTIVE in advice and silence.ranks and not any(rank.collectives for rank in silence.ranks):
        advice = (COLLECTIVE, RECORDER_OFF, *advice[1:])
    note = NO_SUSPECT if len(silence.ranks) > 1 and not suspect else None
    return Finding("stall", "critical", step, join(lead, kind, suspect), advice, local_note=note)


def collective_verdict(ranks: Sequence[RankSigns]) -> Verdict | None:
    """A rank that is dead or frozen is the suspect, whatever the others have called."""
    if any(not rank.reporting or rank.status in ("gone", "stopped") for rank in ranks):
        return None
    called = {rank.rank: rank.collectives for rank in ranks if rank.collectives}
    world = max((max(rank.world, len(ranks)) for rank in ranks), default=0)
    return judge_collectives(called, {rank.rank: rank.where for rank in ranks}, world)


STACKS = Localized(
    "See where each process is with `py-spy dump --pid PID`.",
    "用 `py-spy dump --pid PID` 查看各进程卡在何处。",
)
RESTART = Localized("Restart from the last checkpoint.", "从最近的检查点重启。")
KILLED = Localized(
    "Read the end of its console log, and look in `dmesg` and the scheduler's log for a kill.",
    "查看控制台日志的结尾，并在 `dmesg` 和调度器日志中查找进程被杀的记录。",
)
COLLECTIVE = Localized(
    "Look for a collective, a send or a receive that only some ranks call, or for a network fault.",
    "检查是否有只被部分 rank 调用的集合通信或点对点收发，或网络故障。",
)
RECORDER_OFF = Localized(
    "With older PyTorch, set TORCH_NCCL_TRACE_BUFFER_SIZE=2000, and trainmon will name the collective.",
    "较旧的 PyTorch 请设置 TORCH_NCCL_TRACE_BUFFER_SIZE=2000，trainmon 即可指出是哪次集合通信。",
)
INPUT = Localized("Check the data loader, the storage and any lock.", "检查数据加载、存储以及是否存在死锁。")
ANNOUNCE = Localized(
    'If this is a long evaluation or save, wrap it in `run.phase("eval")`; if training is over, call `finish()`.',
    '若这是耗时较长的评估或保存，请用 `run.phase("eval")` 包裹；若训练已结束，请调用 `finish()`。',
)


def _kind(silence: Silence) -> tuple[Localized | None, tuple[Localized, ...]]:
    ranks, states, load, usual = silence.ranks, silence.gpu_states, silence.gpus.current, silence.gpus.usual
    if silence.process == "gone":
        return Localized("Its process has exited.", "其进程已退出。"), (KILLED, RESTART)
    if ranks and not any(rank.reporting or rank.status for rank in ranks):
        said = Localized(
            "It has stopped reporting: it was killed, frozen or cut off.",
            "它已停止上报：可能被杀、被冻结或网络中断。",
        )
        return said, (KILLED, RESTART)
    if load and states == {"spinning"}:
        now, watts = f"{load.utilization:.0f}%", usual and usual.watts
        if watts and load.watts < LOW_POWER * watts:
            sign = Localized(
                f"read {now} but draw {load.watts:.0f} W, from {watts:.0f} W.",
                f"GPU 利用率为 {now}，功耗却从 {watts:.0f} W 降至 {load.watts:.0f} W。",
            )
        else:
            sign = Localized(f"read {now} but move no memory.", f"GPU 利用率为 {now}，却几乎没有显存读写。")
        if not silence.has_peers:
            said = Localized(
                f"A kernel does not return: its GPUs {sign.en}", f"有 kernel 一直未返回：{sign.zh}"
            )
            return said, (STACKS, RESTART)
        said = Localized(f"It is waiting in a collective: the GPUs {sign.en}", f"正在等待集合通信：{sign.zh}")
        return said, (COLLECTIVE, STACKS, RESTART)
    if states == {"idle", "spinning"} or (any(rank.waiting for rank in ranks) and len(ranks) > 1):
        return Localized("Ranks are waiting in a collective.", "有 rank 正在等待集合通信。"), (
            COLLECTIVE,
            STACKS,
            RESTART,
        )
    if states == {"idle"} and silence.gpus.is_shared:
        said = Localized(
            "It runs nothing on its GPU: the load there is another job's.",
            "它没有在 GPU 上运行任何计算：卡上的负载来自其他任务。",
        )
        return said, (INPUT, STACKS, RESTART)
    if states == {"idle"}:
        return Localized("The GPUs are idle.", "GPU 处于空闲状态。"), (INPUT, STACKS, RESTART)
    if silence.activity and silence.activity.cores < BUSY_CORES:
        return Localized("Its processes are idle.", "其进程处于空闲状态。"), (INPUT, STACKS, RESTART)
    return None, (STACKS, ANNOUNCE, RESTART) if ranks else (KILLED, RESTART)


NO_SUSPECT = Localized("No rank stands out.", "没有明显异常的 rank。")
# A rank can show these by itself. The strongest evidence comes first.
SIGNS: dict[str, tuple[Callable[[RankSigns], bool], str, str]] = {
    "exited": (lambda rank: rank.status == "gone", "has exited", "已退出"),
    "suspended": (lambda rank: rank.status == "stopped", "is suspended", "已被挂起"),
    "silent": (lambda rank: not rank.reporting, "has stopped reporting", "已停止上报"),
    "wrong_collective": (lambda rank: rank.at_fault, "has called other collectives", "调用的集合通信不同"),
    "idle_gpu": (
        lambda rank: rank.gpu_idle is True,
        "has an idle GPU while the others wait",
        "的 GPU 空闲而其他 rank 在等待",
    ),
    # NCCL's calls return at once, so a rank with a busy GPU may be waiting on any line.
    "outside_collective": (
        lambda rank: rank.waiting is False and rank.gpu_idle is not False,
        "is not in the collective",
        "未进入集合通信",
    ),
    "blocked_on_storage": (lambda rank: rank.status == "disk-sleep", "is blocked on storage", "阻塞在存储上"),
}


def _suspect(ranks: Sequence[RankSigns]) -> Localized | None:
    """Name the few ranks that differ from the rest, by the strongest sign on which any do."""
    if len(ranks) == 1:
        rank = ranks[0]
        if rank.status == "stopped":
            return Localized("Its process is suspended.", "其进程已被挂起。")
        return Localized(f"It is at {rank.where}.", f"当前位于 {rank.where}。") if rank.where else None
    usual_step = Counter(sorted((rank.step or 0 for rank in ranks), reverse=True)).most_common(1)
    signs: list[tuple[Callable[[RankSigns], bool], str, str]] = [
        *SIGNS.values(),
        (lambda rank: (rank.step or 0) < usual_step[0][0], "is behind the others", "落后于其他 rank"),
    ]
    for shows, en, zh in signs:
        odd = [rank for rank in ranks if shows(rank)]
        if 0 < len(odd) <= len(ranks) / 2:
            numbers = rank_list([rank.rank for rank in odd])
            where = odd[0].where if odd[0].reporting else ""
            return Localized(
                f"Suspect: rank {numbers}, which {en}{where and f', at {where}'}.",
                f"可疑对象：rank {numbers} {zh}{where and f'，位于 {where}'}。",
            )
    return None
