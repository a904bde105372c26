"""The location of a training thread that has stopped logging."""

import gc
import os
import sys
import sysconfig
import traceback
from collections import deque
from itertools import pairwise
from types import FrameType

LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), "<")
COLLECTIVES = (
    "torch/distributed/distributed_c10d",
    "torch/nn/parallel/distributed",
    "deepspeed/comm",
    "horovod/",
    "torch/autograd",  # DDP reduces its gradients inside the backward pass.
)
# Compiled code runs through other files of these packages.
COMPILERS = (
    "torch/_dynamo/convert_frame",
    "torch/_inductor/compile_fx",
    "torch/_inductor/async_compile",
    "torch/utils/cpp_extension",
    "triton/compiler/",
    "jax/_src/compiler",
)
LOOKS = 10


class StackWatch:
    """Looks at one thread with each heartbeat, for as long as its run is quiet."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._places: deque[int] = deque(maxlen=LOOKS)

    def look(self) -> dict[str, object]:
        """Return fields of a push: the innermost line of the user's code, and what the thread does there."""
        frame = _frame_of(self._thread)
        if frame is None:
            return {}
        frames = list(traceback.walk_stack(frame))
        stack = [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames]
        self._places.append(hash((*stack, *(each.f_lasti for each, _ in frames))))
        file, line, function = next((each for each in stack if not each[0].startswith(LIBRARIES)), stack[0])
        # A loop that polls is nearly always seen in its sleep, so it seldom moves.
        moves = sum(before != after for before, after in pairwise(self._places))
        compiling = any(part in each[0] for each in stack for part in COMPILERS)
        return {
            "where": f"{os.path.basename(file)}:{line} in {function}".encode(errors="replace").decode(),
            "waiting": any(part in stack[0][0] for part in COLLECTIVES),
            "working": compiling or moves >= max(1, len(self._places) / 4),
        }


def _frame_of(thread: int) -> FrameType | None:
    # Before Python 3.11.9, a collection inside this call can deadlock the interpreter.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if collecting:
            gc.enable()
