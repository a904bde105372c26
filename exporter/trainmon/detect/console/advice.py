"""The message and the advice for a diagnosis."""

# ruff: noqa: E501

import re
from collections.abc import Iterator, Mapping

from trainmon.detect.console import out_of_memory
from trainmon.detect.console.causes import DECLARATIONS
from trainmon.detect.console.known.lookup import KNOWN_ERRORS
from trainmon.detect.console.last_words import ENDINGS
from trainmon.detect.console.settings import ACCUMULATION, BATCH, LEARNING_RATE, TIMEOUT, WORKERS, lookup
from trainmon.detect.curves.context import CLIP, USE_BF16
from trainmon.detect.gpu_faults import NOT_THE_CODE, remedy, what_failed
from trainmon.model.diagnosis import CAUSES, Cause, Diagnosis, Library
from trainmon.model.finding import Finding, Localized, join
from trainmon.model.run import Setting
from trainmon.model.run_status import FindingStatus

_KNOWN = KNOWN_ERRORS | ENDINGS
# Code that was written for another version raises these, and seldom on purpose.
_MISMATCH = re.compile(r"(?:Attribute|Import|ModuleNotFound|Name)Error|TypeError.*\(\) (?:got|missing|takes)")
# A clone may be older than its torch, and an overriding method reads keys that its base class no longer passes.
_ALSO_MISMATCH = {"inside": (), "checkout": ("RuntimeError", "KeyError"), "override": ("KeyError",)}
_ABOUT_VERSIONS = re.compile(r"(?i)version|install|upgrade|downgrade")
# An error in these is usually its caller's.
_BASIC = ("torch", "numpy", "pandas", "PIL", "tensorflow", "paddle", "jax")

# fmt: off
CHECKPOINTING = Localized("Turn on gradient checkpointing.", "开启梯度检查点。")
MIXED_PRECISION = Localized("Train in mixed precision.", "使用混合精度训练。")
ADVICE: dict[Cause, tuple[Localized, ...]] = {
    "cuda_oom": (CHECKPOINTING, MIXED_PRECISION,
        Localized("Shorten the longest samples, or shard the model (ZeRO, FSDP).", "缩短最长的样本，或对模型分片（ZeRO、FSDP）。")),
    "host_oom": (
        Localized("Ask for more memory, or stream the data instead of holding it: each rank and worker keeps a copy.",
             "申请更多内存，或改为流式读取数据：每个 rank 和 worker 都会各存一份。"),
        Localized("Confirm with `dmesg -T | grep -i oom`: a `kill -9` looks the same in a log.",
             "用 `dmesg -T | grep -i oom` 确认：在日志里，`kill -9` 与内存不足看起来一样。")),
    "shared_memory": (
        Localized("Enlarge /dev/shm: `--shm-size=16g` or `--ipc=host` in Docker, an emptyDir with `medium: Memory` in Kubernetes.",
             "扩大 /dev/shm：Docker 加 `--shm-size=16g` 或 `--ipc=host`，Kubernetes 挂载 `medium: Memory` 的 emptyDir。"),),
    "disk_full": (
        Localized("Check `df -h`, `df -i` and your quota for the output, cache and temporary directories.",
             "用 `df -h`、`df -i` 检查输出、缓存和临时目录的空间与配额。"),
        Localized("Keep fewer checkpoints, and resume from the last complete one: the newest may be cut short.",
             "减少保留的检查点数量，并从上一个完整的检查点恢复：最新的一个可能没写完。")),
    "nccl_timeout": (
        Localized("Look for the rank that reports no timeout: the others were waiting for it. Read its log, or run `py-spy dump` on it.",
             "找出没有报超时的 rank，其余 rank 都在等它。查看它的日志，或对它运行 `py-spy dump`。"),
        Localized("Make sure that every rank gets as many batches and calls the same collectives.",
             "确保每个 rank 的批次数相同，调用的集合通信操作也相同。")),
    "nccl_network": (
        Localized("Read the other ranks' output first: a peer that died looks like a network fault.",
             "先查看其他 rank 的输出：对端进程退出时，看起来也像网络故障。"),
        Localized("Run again with NCCL_DEBUG=INFO, and check the links (`ibstat`), NCCL_SOCKET_IFNAME and the firewall.",
             "设置 NCCL_DEBUG=INFO 重跑，并检查链路（`ibstat`）、NCCL_SOCKET_IFNAME 和防火墙。")),
    "cuda_illegal_access": (
        Localized("Run again with CUDA_LAUNCH_BLOCKING=1 to find the kernel; suspect custom and fused kernels first.",
             "设置 CUDA_LAUNCH_BLOCKING=1 重跑以定位算子，优先排查自定义算子和融合算子。"),
        Localized("If it is always the same GPU, look for Xid lines in `dmesg`.", "如果总是同一张卡出错，请在 `dmesg` 中查找 Xid 记录。")),
    "cuda_assert": (
        Localized("Check that token ids, labels and positions are within the vocabulary, class count and maximum length.",
             "检查 token id、标签和位置是否超出词表大小、类别数或最大长度。"),
        Localized("Run that batch on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to see the real line.",
             "在 CPU 上运行该批次，或设置 CUDA_LAUNCH_BLOCKING=1，以找到真正出错的代码行。")),
    "gpu_hardware": (
        Localized("Resume from the last checkpoint on another GPU or node.", "换一张卡或一个节点，从最近的检查点恢复。"),
        Localized("Give the administrator `dmesg -T | grep Xid`; the GPU needs a reset or repair.",
             "把 `dmesg -T | grep Xid` 的输出交给管理员，这张卡需要复位或维修。")),
    "driver_mismatch": (
        Localized("Compare the CUDA version in nvidia-smi with the framework's; install a build for this driver and GPU, or upgrade the driver.",
             "对比 nvidia-smi 与框架的 CUDA 版本，安装与驱动和显卡匹配的版本，或升级驱动。"),
        Localized("If nvidia-smi itself fails, reboot after a driver update, or start the container with `--gpus all`.",
             "如果 nvidia-smi 本身报错：更新驱动后需重启主机，容器则需加 `--gpus all` 启动。")),
    "nan_loss": (USE_BF16, CLIP,
        Localized("Check the batches near that step for bad or empty samples.", "检查该步附近的批次有无异常或空样本。")),
    "rendezvous": (
        Localized("Check that all nodes were started, with the same MASTER_ADDR, MASTER_PORT and world size, and can reach that port.",
             "确认所有节点都已启动，MASTER_ADDR、MASTER_PORT 和 world size 一致，且都能访问该端口。"),
        Localized("If the port is in use, choose another or end what is left of the previous run.",
             "如果端口被占用，请换一个端口，或结束上次训练残留的进程。")),
    "ddp_mismatch": (
        Localized("Run with TORCH_DISTRIBUTED_DEBUG=DETAIL to name the parameter or collective that differs.",
             "设置 TORCH_DISTRIBUTED_DEBUG=DETAIL 重跑，找出不一致的参数或通信操作。"),
        Localized("Freeze unused parameters or set find_unused_parameters=True; with gradient checkpointing, set use_reentrant=False.",
             "冻结未使用的参数，或设置 find_unused_parameters=True；使用梯度检查点时请设置 use_reentrant=False。")),
    "missing_file": (
        Localized("Check the path from the job's working directory, and that it is mounted on every node.",
             "从任务的工作目录检查该路径，并确认每个节点都已挂载。"),),
    "checkpoint_corrupt": (
        Localized("Resume from the checkpoint before it, or download the file again.", "改从上一个检查点恢复，或重新下载该文件。"),
        Localized("Compare its size with a good one: a full disk, an interrupted save or a Git LFS pointer leaves it short.",
             "与正常文件比较大小：磁盘写满、保存被中断或 Git LFS 指针都会导致文件不完整。")),
    "preempted": (
        Localized("Resume from the last checkpoint. If the time limit was reached, ask for more time or have the job requeued.",
             "从最近的检查点恢复。如果是达到了时限，请申请更长的时间或让任务自动重新排队。"),
        Localized("Save a checkpoint on SIGTERM, and use tmux or a scheduler so that closing a terminal cannot stop the job.",
             "收到 SIGTERM 时保存检查点；使用 tmux 或调度器，避免关闭终端导致任务退出。")),
    "python_exception": (
        Localized("Start with this error: it came first, and later ones usually follow from it.",
             "先排查这条报错：它最先出现，之后的报错通常都由它引起。"),),
    "none": (
        Localized("Look in `dmesg -T` for an out-of-memory kill or an Xid, and ask the scheduler why the job ended.",
             "在 `dmesg -T` 中查找 OOM 或 Xid 记录，并向调度器查询任务结束的原因。"),),
}
# fmt: on


def failure_finding(
    diagnosis: Diagnosis, step: int | None, settings: Mapping[str, Setting], times_before: int
) -> Finding:
    """`times_before` counts the run's earlier attempts that failed of the same cause."""
    known = _KNOWN.get(diagnosis.known_error)
    what = (known and known.summary) or DECLARATIONS[diagnosis.cause].summary
    places = []
    if diagnosis.rank is not None:
        places.append(Localized(f"rank {diagnosis.rank}", f"rank {diagnosis.rank}"))
    if step is not None:
        places.append(Localized(f"step {step:,}", f"第 {step:,} 步"))
    if diagnosis.where:
        places.append(Localized(diagnosis.where, diagnosis.where.partition(" in ")[0]))
    if places:
        en, zh = zip(*places, strict=True)
        what = Localized(f"{what.en} ({', '.join(en)})", f"{what.zh}（{'，'.join(zh)}）")
    times = "once" if times_before == 1 else f"{times_before} times"
    again = Localized(
        f"This run failed the same way {times} before.", f"此任务之前已因同样的原因失败过 {times_before} 次。"
    )
    facts: tuple[Localized | None, ...] = ()
    if diagnosis.fault:
        facts = what_failed(diagnosis.fault), NOT_THE_CODE
    elif diagnosis.cause == "cuda_oom":
        facts = out_of_memory.figures(diagnosis), out_of_memory.neighbours(diagnosis)
    message = join(Localized(what.en + ".", what.zh + "。"), *facts, again if times_before else None)
    evidence = out_of_memory.short_evidence(diagnosis.evidence)
    return Finding("failure", "critical", step, message, _advice(diagnosis, settings), evidence)


def printed_nan_finding(diagnosis: Diagnosis) -> Finding:
    message = Localized(
        "The loss or the gradient in its output became NaN or infinite, and stayed so to the end.",
        "其输出中的损失或梯度变为 NaN 或无穷大，直到结束都未恢复。",
    )
    known = _KNOWN.get(diagnosis.known_error)
    advice = (known.fix,) if known else ADVICE["nan_loss"]
    return Finding("non_finite", "critical", None, message, advice, diagnosis.evidence)


def _advice(diagnosis: Diagnosis, settings: Mapping[str, Setting]) -> tuple[Localized, ...]:
    """What is known about this very error displaces what is usually true of its cause."""
    if diagnosis.fault:
        return (remedy(diagnosis.fault),)
    known = _KNOWN.get(diagnosis.known_error)
    crowded = out_of_memory.crowding(diagnosis) if diagnosis.cause == "cuda_oom" else ()
    library = diagnosis.library
    versions = diagnosis.versions if may_be_of_versions(diagnosis) else ()
    if fixes := (*versions, *crowded, *([known.fix] if known else [])):
        is_checkout = library and library.part == "checkout" and diagnosis.cause == "python_exception"
        return (*fixes, _of_library(diagnosis, library)) if library and is_checkout else fixes
    if (
        diagnosis.cause == "python_exception"
        and library
        and (library.part != "override" or may_be_of_versions(diagnosis))
    ):
        return (_of_library(diagnosis, library),)
    if diagnosis.cause == "python_exception" and diagnosis.where:
        start = Localized(
            f"Start at {diagnosis.where}, the last line of your own code in the traceback.",
            f"从 {diagnosis.where.partition(' in ')[0]} 查起，这是调用栈中你自己代码的最后一行。",
        )
        return (start,)
    return (*_specific_advice(diagnosis, settings), *ADVICE[diagnosis.cause])


def may_be_of_versions(diagnosis: Diagnosis) -> bool:
    """Few environments match their requirements exactly, so a mismatch is no advice for a wrong shape or column."""
    library = diagnosis.library
    if library and diagnosis.evidence.startswith(_ALSO_MISMATCH[library.part]):
        return True
    if known := _KNOWN.get(diagnosis.known_error):
        return bool(_ABOUT_VERSIONS.search(known.en))
    if diagnosis.cause == "driver_mismatch" or "ImportError" in diagnosis.evidence:
        return True
    return bool(library and library.name not in _BASIC and _MISMATCH.search(diagnosis.evidence))


def _of_library(diagnosis: Diagnosis, library: Library) -> Localized:
    name, where = library.name, diagnosis.where.partition(" in ")[0]
    if library.part == "override":
        return Localized(
            f"Your code at {where} overrides a method of {name}. If it was written for another version of {name}, install that one.",
            f"你在 {where} 的代码重写了 {name} 的方法。若它是为 {name} 的其他版本编写的，请安装那个版本。",
        )
    if library.part == "checkout":
        said = Localized(
            f"It was raised in your copy of {name}, at {where}.", f"错误发生在你的 {name} 源码中（{where}）。"
        )
    elif where:
        said = Localized(
            f"It was raised inside {name}, which {where} called.",
            f"错误发生在 {name} 内部，由 {where} 调用。",
        )
    else:
        said = Localized(f"It was raised inside {name}.", f"错误发生在 {name} 内部。")
    if may_be_of_versions(diagnosis):
        fix = Localized(
            f"Its version may not fit its neighbours or your config: install the versions in the project's requirements, or update {name}.",
            f"它的版本可能与相关库或你的配置不匹配：请安装项目 requirements 指定的版本，或更新 {name}。",
        )
    else:
        fix = Localized("Check the data and the settings that it was given.", "请检查传给它的数据和设置。")
    return join(said, fix)


def _specific_advice(diagnosis: Diagnosis, settings: Mapping[str, Setting]) -> Iterator[Localized]:
    """Yield advice that uses this run's own numbers."""
    cause = diagnosis.cause
    if cause == "cuda_oom":
        yield from out_of_memory.fragmentation(diagnosis.evidence)
        yield from _smaller_batch(settings)
    elif cause in ("host_oom", "shared_memory"):
        if workers := _nonzero(settings, WORKERS):
            name, count = workers[0], int(workers[1])
            yield Localized(
                f"{name} is {count}: try {count // 2}.", f"{name} 当前为 {count}，可改为 {count // 2}。"
            )
    elif cause == "nan_loss":
        yield Localized(
            "Resume from a checkpoint before the loss went bad, with a lower learning rate.",
            "降低学习率，从损失异常之前的检查点恢复。",
        )
        if rate := _nonzero(settings, LEARNING_RATE):
            name, value = rate
            yield Localized(
                f"{name} is {value:g}: try {value / 2:g}.", f"{name} 当前为 {value:g}，可改为 {value / 2:g}。"
            )
    elif cause == "nccl_timeout" and (timeout := _nonzero(settings, TIMEOUT)):
        name, seconds = timeout
        yield Localized(
            f"{name} is {seconds:.0f} s: raise it if one rank saves or prepares data for longer.",
            f"{name} 当前为 {seconds:.0f} 秒；如果某个 rank 保存或预处理数据耗时更长，请调大。",
        )


def _nonzero(settings: Mapping[str, Setting], names: tuple[str, ...]) -> tuple[str, float] | None:
    """A setting of 0 cannot be halved or doubled, so it gets no advice."""
    found = lookup(settings, names)
    return found if found and found[1] else None


def _smaller_batch(settings: Mapping[str, Setting]) -> Iterator[Localized]:
    batch = _nonzero(settings, BATCH)
    if batch is None:
        yield Localized(
            "Halve the batch size and double gradient accumulation.", "将批大小减半，梯度累积步数加倍。"
        )
        return
    name, size = batch[0], int(batch[1])
    if size < 2:
        yield Localized(f"{name} is already 1, so the batch cannot shrink.", f"{name} 已经是 1，无法再减小。")
        return
    more = Localized("with gradient accumulation doubled", "梯度累积步数加倍")
    if accumulation := _nonzero(settings, ACCUMULATION):
        key, steps = accumulation[0], int(accumulation[1])
        raised = round(steps * size / (size // 2))
        more = Localized(f"with {key} raised from {steps} to {raised}", f"把 {key} 从 {steps} 调到 {raised}")
    yield Localized(
        f"{name} is {size}: try {size // 2}, {more.en}.",
        f"{name} 当前为 {size}，可改为 {size // 2}，同时{more.zh}。",
    )


VAGUE_CAUSES = ("python_exception", "none", None)
_OWN_SUMMARIES = [each.summary for each in _KNOWN.values() if each.summary]


def headline(finding: FindingStatus, cause: str | None) -> Localized:
    """`cause` is that of the run's failure, if it has one."""
    if finding.kind == "failure" and cause in CAUSES and cause != "none":
        own = (each for each in _OWN_SUMMARIES if finding.message.startswith(each.en))
        return next(own, DECLARATIONS[cause].summary)
    return Localized(finding.title, finding.zh.title)


def crash_likeness(failure: FindingStatus, cause: str | None) -> str:
    """Crashes are alike if their causes and first fixes are, but for numbers. With a vague cause, their errors must be."""
    vague = cause in VAGUE_CAUSES
    return re.sub(
        r"\d+", "", (failure.evidence or failure.message) if vague else f"{cause} {failure.advice[:1]}"
    )
