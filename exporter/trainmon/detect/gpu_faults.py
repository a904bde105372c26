"""Which failures a fault of the card explains, and how that is told."""

import re
from dataclasses import replace

from trainmon.detect.console.causes import SYMPTOMS
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized
from trainmon.model.gpu import CardFault, GpuRoom

# An example is "CUDA error: no CUDA-capable device is detected".
NO_DEVICE = re.compile(
    r"(?i)no (cuda.capable device|cuda gpus|gpus found)|(cuda|driver) (initialization|unknown error)"
    r"|cudagetdevicecount|busy or unavailable|unable to initialize backend|no supported gpu"
)
# An example is "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED".
LIBRARY_ERROR = re.compile(
    r"(?i)(cuda|cublas|cudnn|cufft|cusolver|cusparse|nccl)[ _]?(error|status|failure|runtime)"
)
# An example is "failed (exitcode: -6)". Such a line tells that a process died, and not why.
BARE_DEATH = re.compile(
    r"(?i)segmentation fault|sig(segv|abrt)|aborted|terminate called|exit ?code|exit status"
)

NOT_THE_CODE = Localized("Your code is probably not to blame.", "问题很可能不在你的代码。")


def finds_no_device(diagnosis: Diagnosis) -> bool:
    return bool(NO_DEVICE.search(diagnosis.evidence))


def is_cuda_error(diagnosis: Diagnosis) -> bool:
    """An assertion and a lack of memory are the job's own, whatever else has happened to the card."""
    if diagnosis.cause in ("python_exception", "driver_mismatch"):
        is_library = LIBRARY_ERROR.search(diagnosis.evidence) and diagnosis.known_error != "device_ordinal"
        return finds_no_device(diagnosis) or bool(is_library)
    return diagnosis.cause in ("cuda_illegal_access", "gpu_hardware")


def may_be_the_card(diagnosis: Diagnosis) -> bool:
    is_bare = diagnosis.cause == "python_exception" and BARE_DEATH.search(diagnosis.evidence)
    return bool(is_bare) or is_cuda_error(diagnosis) or diagnosis.cause in ("none", *SYMPTOMS)


def with_gpu_facts(diagnosis: Diagnosis, fault: CardFault | None, room: GpuRoom | None) -> Diagnosis:
    if diagnosis.cause == "cuda_oom":
        return replace(diagnosis, room=room)
    if fault and may_be_the_card(diagnosis):
        return replace(diagnosis, cause="gpu_hardware", known_error="", fault=fault)
    return diagnosis


def what_failed(fault: CardFault) -> Localized:
    gpu, xids = fault.gpu, ", ".join(map(str, fault.xids))
    if not xids:
        return Localized(f"The driver says that GPU {gpu} has failed.", f"驱动报告 GPU {gpu} 已发生故障。")
    return Localized(f"GPU {gpu} has failed with XID {xids}.", f"GPU {gpu} 发生故障，XID 为 {xids}。")


def remedy(fault: CardFault) -> Localized:
    if fault.needs == "nothing":
        return Localized(
            "Resume from the last checkpoint: the card needs no reset.",
            "从最近的检查点恢复即可，该卡无需复位。",
        )
    if fault.needs == "reboot":
        return Localized(
            "Reboot the host, then resume from the last checkpoint.", "重启主机，然后从最近的检查点恢复。"
        )
    return Localized(
        f"Reset the GPU: stop its jobs and trainmon, then run `sudo nvidia-smi -r -i {fault.gpu}`, or reboot.",
        f"复位该 GPU：先停止卡上的任务和 trainmon，再执行 `sudo nvidia-smi -r -i {fault.gpu}`，或重启主机。",
    )
