"""A run that makes steps on the CPU, or on fewer GPUs than it was given."""

import re
from collections.abc import Callable, Collection, Mapping
from itertools import takewhile
from typing import NamedTuple

from trainmon.detect.detector import Detector
from trainmon.detect.gpu_faults import remedy, what_failed
from trainmon.model.finding import Finding, Localized, join
from trainmon.model.gpu import HIDDEN_BYTES, MPS_SERVER, CardFault, Gpu, GpuSnapshot
from trainmon.model.host import GpuSetup
from trainmon.model.run import Setting
from trainmon.model.translations import translated

# A run is judged after these shares of --stall-after: one for using no GPU, and a longer one for using too few.
NONE_FACTOR, FEWER_FACTOR = 0.25, 0.75
# Examples are "--device cpu", "--no-cuda" and "use_cpu=True".
ASKS_FOR_CPU = re.compile(
    r"(?i)--(device|gpu|gpu.ids?)[= ](cpu|-1)|--((use.|force.)?cpu|no.cuda)([= ]true)?( -|$)"
    r"|(use_cpu|no_cuda)=true|accelerator[= ]cpu"
)
USES_NO_GPU = re.compile(r"GPU available: True.{0,20}used: False")  # Lightning was told to use the CPU.
ON_CPU = re.compile(r"(?i)(?<![\w-])device=cpu")
# Examples are "--device cuda:0", "--gpu 0" and "num_gpus=2".
ASKS_FOR_GPU = re.compile(
    r"(?i)(device|accelerator)[= ](cuda|gpu|\d)|\b(n_?|num.)?gpus?[= ][1-9]|--gpu(.ids?)?[= ]0|use.(cuda|gpu)[= ]true"
    r"|--(use.)?(cuda|gpu)( -[a-z-]|$)"
)
# An example is "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old".
MISSED_GPU = re.compile(
    r"(?im)^.*(CUDA initialization:|Can't initialize NVML|falling back to (the )?cpu|failed call to cuInit"
    r"|Cannot dlopen some GPU|CUDA (is )?not available).*$"
)

# fmt: off
CPU_BUILD = Localized("Its PyTorch is a CPU build: install one for CUDA, from pytorch.org.",
                      "它的 PyTorch 是 CPU 版：请从 pytorch.org 安装 CUDA 版。")
CHECK_DEVICE = Localized("Check that `torch.cuda.is_available()` is true there, and that the model is moved to the GPU.",
                         "确认该环境中 `torch.cuda.is_available()` 为真，且模型已移到 GPU 上。")
# fmt: on


class Use(NamedTuple):
    """What is known of one run's GPUs now."""

    held: set[str]  # A job may use its cards in turns, so this has each UUID from its first use on.
    setup: GpuSetup
    config: Mapping[str, Setting]
    output: Callable[[], str]
    had_gpus: bool  # An earlier attempt used some.
    faults: Collection[CardFault]


class GpuUnused(Detector):
    kind = "gpu_unused"

    def __init__(self, min_timeout: float) -> None:
        self._min_timeout, self._has_judged = min_timeout, False
        # This is the time and the step at which it was first seen.
        self._first: tuple[float, int] | None = None
        self._step: int | None = None
        self._complaint, self._has_chosen_cpu = "", False

    @property
    def ready(self) -> bool:
        return self._has_judged

    def add(self, use: Use, gpus: GpuSnapshot, step: int, now: float) -> None:
        self._first = self._first or (now, step)
        has_stepped, self._step = step not in (self._step, self._first[1]), step
        if not (use.held or self._has_judged):  # A job says these things as it starts.
            said = MISSED_GPU.search(output := use.output())
            self._complaint = said[0].strip()[:300] if said else self._complaint
            self._has_chosen_cpu |= bool(USES_NO_GPU.search(output))
        patience = self._min_timeout * (FEWER_FACTOR if use.held else NONE_FACTOR)
        if (has_stepped or self.finding) and now - self._first[0] >= patience:
            self.finding, self._has_judged = self._judge(use, gpus, step), True
        elif use.held:
            self.finding = None

    def _judge(self, use: Use, gpus: GpuSnapshot, step: int) -> Finding | None:
        setup, settings = use.setup, " ".join(f"{name}={value}" for name, value in use.config.items())
        given = given_by(setup.visible or "")
        is_kept_off = (setup.visible is not None and not given) or self._has_chosen_cpu
        if is_kept_off or setup.is_elsewhere or any(map(ASKS_FOR_CPU.search, (setup.command, settings))):
            return None
        cards = [gpu for gpu in (*gpus.readings, *gpus.lost) if is_given(gpu.index, gpu.uuid, given)]
        if not cards or not use.held <= {gpu.uuid for gpu in cards}:  # Slurm numbers a job's GPUs from 0.
            cards = [*gpus.readings, *gpus.lost]
        if use.held:
            # On a shared host, a card that another job holds was not given to this one.
            free = [gpu for gpu in cards if gpu.uuid not in use.held and _is_free(gpu, gpus)]
            count = min(len(given), len(use.held) + len(free))
            return _fewer(len(use.held), count, setup, step) if count > len(use.held) else None
        if gpus.outage:  # The kernel still tells whether a process has CUDA open.
            is_known = gpus.expected and setup.has_cuda_open is False
        else:
            is_known = not any(_hides_processes(gpu, gpus) for gpu in cards if gpu in gpus.readings)
        if not is_known:
            return None
        fault = next((each for each in use.faults if any(each.uuid == gpu.uuid for gpu in cards)), None)
        is_dead = gpus.outage or (fault and len(use.faults) >= len(cards))
        is_wanted = (
            given
            or use.had_gpus
            or self._complaint
            or any(map(ASKS_FOR_GPU.search, (setup.command, settings)))
        )
        # A setting of `cpu` may be the user's choice, or only the record of a fallback.
        is_urgent = (is_wanted or (is_dead and not setup.has_cpu_build)) and not ON_CPU.search(settings)
        message, advice = _none(given, setup, fault, gpus.outage)
        return Finding(
            self.kind, "critical" if is_urgent else "warning", step, message, (advice,), self._complaint
        )


def given_by(visible: str) -> list[str]:
    """CUDA ignores everything from the first invalid entry on, such as -1."""
    return [*takewhile(re.compile(r"\d+$|GPU-|MIG-").match, map(str.strip, visible.split(",")))]


def is_given(index: int, uuid: str, given: Collection[str]) -> bool:
    return any(each == str(index) or uuid.startswith(each) for each in given)


def _is_free(gpu: Gpu, gpus: GpuSnapshot) -> bool:
    holders = gpus.holders.get(gpu.uuid, ())
    return gpu in gpus.readings and not (
        _hides_processes(gpu, gpus) or any(each.computes for each in holders)
    )


def _hides_processes(gpu: Gpu, gpus: GpuSnapshot) -> bool:
    """MPS's server and Ray's workers hold a card for jobs that are not their ancestors."""
    if not (holders := gpus.holders.get(gpu.uuid)):
        return holders is None or (gpus.readings[gpu].memory_used_bytes or 0) > HIDDEN_BYTES
    return any(each.name is None or each.name.startswith((MPS_SERVER, "ray::")) for each in holders)


def _none(
    given: Collection[str], setup: GpuSetup, fault: CardFault | None, outage: str
) -> tuple[Localized, Localized]:
    said = Localized(
        "It trains on the CPU: it makes steps, and holds no GPU.",
        "它正在用 CPU 训练：步数在增加，却没有占用任何 GPU。",
    )
    if given:
        shown = ",".join(given)[:80]
        said = join(
            said,
            Localized(
                f"It was given CUDA_VISIBLE_DEVICES={shown}.", f"分配给它的是 CUDA_VISIBLE_DEVICES={shown}。"
            ),
        )
    if setup.has_cpu_build:
        return said, CPU_BUILD
    if fault:
        return join(said, what_failed(fault)), remedy(fault)
    if outage:
        reason = translated(outage)
        return said, Localized(f"The driver does not work: {reason.en}.", f"驱动无法工作：{reason.zh}。")
    return said, CHECK_DEVICE


def _fewer(held: int, given: int, setup: GpuSetup, step: int) -> Finding:
    said = Localized(
        f"It uses {held} of the {given} GPUs that it was given.",
        f"分配给它 {given} 张 GPU，它只用了 {held} 张。",
    )
    if setup.has_ranks:
        advice = Localized(
            f"Start one process for each GPU, as with `--nproc-per-node {given}`, and give each its own device.",
            f"为每张 GPU 启动一个进程（如 `--nproc-per-node {given}`），并让各进程使用各自的卡。",
        )
    else:
        advice = Localized(
            f"Plain `python` trains on one GPU: start it with `torchrun --nproc-per-node {given}`, or give it fewer.",
            f"直接用 `python` 启动只会使用一张卡：请改用 `torchrun --nproc-per-node {given}`，或少分配几张卡。",
        )
    return Finding("gpu_unused", "critical", step, said, (advice,))
