"""The location of a training thread that has stopped logging."""

import gc
import os
import sys
import sysconfig
import traceback

LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), "<")
COLLECTIVES = (
    "torch/distributed/distributed_c10d",
    "torch/nn/parallel/distributed",
    "deepspeed/comm",
    "horovod/",
)


def whereabouts(thread: int) -> tuple[str, bool]:
    """Return the innermost line of the user's code, and whether the thread may be waiting for its peers."""
    # Before Python 3.11.9, a collection inside this call can deadlock the interpreter.
    collecting = gc.isenabled()
    gc.disable()
    try:
        frame = sys._current_frames().get(thread)
    finally:
        if collecting:
            gc.enable()
    if frame is None:
        return "", False
    stack = [
        (each.f_code.co_filename, line, each.f_code.co_name) for each, line in traceback.walk_stack(frame)
    ]
    file, line, function = next((each for each in stack if not each[0].startswith(LIBRARIES)), stack[0])
    # DDP reduces its gradients inside the backward pass.
    waiting = "torch/autograd" in stack[0][0] or any(part in stack[0][0] for part in COLLECTIVES)
    return f"{os.path.basename(file)}:{line} in {function}".encode(errors="replace").decode(), waiting
