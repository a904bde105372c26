"""What the kernel knows of the GPUs that a job was given, and of what it could use."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from trainmon.model.host import GpuSetup
from trainmon.sources.host.jobs import family_of, is_own, open_devices

CUDA_DEVICE = "/dev/nvidia-uvm"
# These are AMD's, Huawei's, Intel's and Google's, and those of other accelerators.
OTHER_DEVICES = ("/dev/kfd", "/dev/davinci", "/dev/dri/render", "/dev/accel", "/dev/vfio", "/dev/cambricon")
# These programs pass on the output of a trainer that is not their descendant, so its GPUs cannot be seen.
RELAYS = re.compile(r"docker|podman|nerdctl|kubectl|ssh|pdsh|srun|ray")


def gpu_setup(roots: Iterable[int]) -> GpuSetup:
    found, is_relay = [], False
    for pid in family_of(roots):
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            is_relay |= bool(RELAYS.fullmatch(process.name()))
            if is_own(pid) and "python" in os.path.basename(process.exe()):
                found.append(_setup_of(process))
    if not found:
        return GpuSetup(is_elsewhere=is_relay)
    # A launcher may give its workers fewer GPUs than it has itself.
    visible = (each.visible for each in found if each.visible is not None)
    return GpuSetup(
        min(visible, key=lambda each: (each.count(","), len(each)), default=None),
        " ".join(dict.fromkeys(each.command for each in found)),
        is_relay or any(each.is_elsewhere for each in found),
        any(each.has_cuda_open for each in found),
        any(each.has_cpu_build for each in found),
        any(each.has_ranks for each in found),
    )


def _setup_of(process: psutil.Process) -> GpuSetup:
    variables, devices = process.environ(), open_devices(process.pid)
    libraries = Path(f"/proc/{process.pid}/maps").read_bytes()
    is_kept_off = (
        variables.get("JAX_PLATFORMS") == "cpu" or variables.get("ACCELERATE_USE_CPU", "").lower() == "true"
    )
    return GpuSetup(
        "" if is_kept_off else variables.get("CUDA_VISIBLE_DEVICES"),
        " ".join(process.cmdline()),
        any(each.startswith(OTHER_DEVICES) for each in devices) or b"libtorch_hip" in libraries,
        CUDA_DEVICE in devices,
        b"libtorch_cpu" in libraries and b"libtorch_cuda" not in libraries,
        "LOCAL_RANK" in variables,
    )
