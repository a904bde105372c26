"""What the end of a job's output says, where it has no error that is known: before an exit, or before a hang."""

# ruff: noqa: E501

import re
from dataclasses import replace
from itertools import takewhile

from trainmon.detect.console.known.entry import Known
from trainmon.detect.console.known.lookup import occurs
from trainmon.detect.console.lines import parse
from trainmon.detect.console.patterns import squeeze
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized

LINES, QUOTED_LINES, MAX_LENGTH = 12, 3, 400
_COMPLAINT = re.compile(
    r"(?i)error|fail|fatal|cannot|can't|could not|unable|invalid|missing|not found|must|错误|失败|无法|不存在"
)
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")

# fmt: off
GAVE_UP = Known("last_words", "",
    "Fix what the job printed last.",
    "请处理任务最后打印的问题。",
    summary=Localized("The program exited with an error", "程序以错误状态退出"))
CRASHED = Known("native_crash", "",
    "Run it with `python -X faulthandler`, which prints the Python line of such a crash. Suspect a compiled extension that was built for another torch.",
    "用 `python -X faulthandler` 重跑，崩溃时会打印对应的 Python 代码行；重点排查为其他 torch 版本编译的扩展。",
    summary=Localized("The process crashed in compiled code", "进程在编译代码中崩溃"))
# A job that stands still before its first step has printed one of these last.
STOPS = (
    Known("first_collective", r"all distributed processes registered | local_rank: \d+ - cuda_visible_devices | nccl version \d | nccl info…init complete",
          "The ranks have met, and hang in their first collective. Try NCCL_P2P_DISABLE=1: if that helps, the GPUs cannot reach each other directly, as with IOMMU or ACS turned on.",
          "各 rank 已会合，但卡在第一次集合通信。请尝试 NCCL_P2P_DISABLE=1：若有效，说明 GPU 之间无法直接通信，常见于开启了 IOMMU 或 ACS。"),
    Known("ranks_missing", r"initializing (distributed|ddp):…member | store based barrier | waiting for…(peers|nodes|workers) | torchbackend in deepspeed",
          "Not all ranks have joined. Start as many tasks as there are GPUs (with Slurm: srun, and --ntasks-per-node), each with the same MASTER_ADDR, MASTER_PORT and world size.",
          "还有 rank 未加入。请按 GPU 数启动同样多的进程（Slurm 下用 srun 和 --ntasks-per-node），且 MASTER_ADDR、MASTER_PORT 和 world size 保持一致。"),
    Known("build_lock", r"as pytorch extensions root | compiling and loading fused kernels",
          "It may wait for the lock of a build that was interrupted. If no compiler is running, delete ~/.cache/torch_extensions, or the extension's `build` directory.",
          "它可能在等待一次被中断的编译留下的锁。若没有编译器在运行，请删除 ~/.cache/torch_extensions 或该扩展的 `build` 目录。"),
)
# fmt: on
ENDINGS = {each.key: each for each in (GAVE_UP, CRASHED)}


def _last_lines(output: str) -> list[str]:
    """Return the lines since the last step, the latest first."""
    lines = (parse(text) for text in reversed(output.splitlines()[-4 * LINES :]))
    said = (each.body for each in takewhile(lambda each: not each.is_progress, lines))
    return [each for each in said if re.search(r"\w", each) and not each.startswith("trainmon")][:LINES]


def with_last_words(diagnosis: Diagnosis, output: str) -> Diagnosis:
    """`output` is the end of what the job has printed, with its secrets masked."""
    evidence = diagnosis.evidence
    if diagnosis.cause != "none" or diagnosis.known_error or not evidence:
        return diagnosis
    if evidence.startswith("ended by "):
        return replace(diagnosis, known_error=CRASHED.key) if evidence.endswith(_FAULTS) else diagnosis
    if evidence.startswith("exit status "):
        lines = _last_lines(output)
        if not (words := [*lines[:1], *filter(_COMPLAINT.search, lines[1:])][:QUOTED_LINES]):
            return diagnosis
        evidence = f"{' '.join(reversed(words))[-MAX_LENGTH:]} ({evidence})"
    return replace(diagnosis, evidence=evidence, known_error=GAVE_UP.key)


def stop_in(output: str) -> tuple[Known, str] | None:
    """Return why a job hangs before its first step, and the line that shows it."""
    found = (
        (each, line)
        for line in _last_lines(output)[:QUOTED_LINES]
        for each in STOPS
        if occurs(each.signature, squeeze(line))
    )
    return next(found, None)
