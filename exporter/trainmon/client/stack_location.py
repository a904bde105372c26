"""Where a quiet training thread is, and which collectives it has called last."""

import gc
import json
import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict, deque
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from types import FrameType
from typing import Any

from trainmon.client.identity import distributed, short_hash
from trainmon.model.push_protocol import MAX_COLLECTIVES, SENDS, Collective

# The last collectives of this rank, from PyTorch's Flight Recorder. It is private API, so any fault gives nothing.
DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # gloo and NCCL each have a recorder.
AROUND = 4  # Of each group, so many are kept before the first that is pending, and from it on.


class Reading:
    """It is made on a thread of its own, since a recorder may wait for a lock."""

    def __init__(self) -> None:
        self.collectives: list[Collective] | None = None
        threading.Thread(target=self._read, name="trainmon-recorder", daemon=True).start()

    def _read(self) -> None:
        found: list[Collective] = []
        for name in DUMPS if distributed() else ():
            with suppress(Exception):
                dump = getattr(sys.modules["torch"]._C._distributed_c10d, name)
                found += last_collectives(json.loads(dump()))
        self.collectives = sorted(found, key=lambda each: not each.pending)[:MAX_COLLECTIVES] or None


def last_collectives(dump: dict[str, Any]) -> list[Collective]:
    """Two backends may share a group's name, and so may the parts of a split group. Each counts by itself."""
    by_group: defaultdict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for entry in dump.get("entries", ()):
        name, backend = str(entry["process_group"][0]), entry["profiling_name"].partition(":")[0][:8]
        ranks = dump.get("pg_config", {}).get(name, {}).get("ranks", "")
        group = f"{SENDS if entry['is_p2p'] else backend}:{short_hash(ranks)}:{name[:40]}"
        # The parts of a coalesced call share its number and never retire, so the last entry has its state.
        by_group[group][int(entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"])] = entry
    found = []
    for group, own in by_group.items():
        # Under gloo the state stays "scheduled", so only `retired` tells.
        pending = [not each["retired"] and each["state"] != "completed" for each in own.values()]
        first = pending.index(True) if any(pending) else len(own)
        for (number, each), waits in [*zip(own.items(), pending, strict=True)][
            max(0, first - AROUND) : first + AROUND
        ]:
            sizes = zip(each["input_dtypes"], each["input_sizes"], strict=False)
            shape = ", ".join(f"{kind}{size}" for kind, size in sizes)[:80]
            found.append(
                Collective(group, number, each["profiling_name"].rpartition(":")[2][:40], shape, waits)
            )
    return found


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
SYNCHRONISES = re.compile(r"\.(?:item|cpu|tolist)\(\)|synchronize\(|isnan\(")
LOOKS = 10
SPARE_OBJECTS = 50


class StackWatch:
    """Looks at one thread with each heartbeat, for as long as its run is quiet."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._places: deque[int] = deque(maxlen=LOOKS)
        self._reading: Reading | None = None
        self._fields: dict[str, object] = {}

    def look(self) -> dict[str, object]:
        """Return fields of a push: the innermost line of the user's code, and what the thread does there."""
        frame = _frame_of(self._thread)
        if frame is None:
            return self._fields
        frames = list(traceback.walk_stack(frame))
        stack = [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames]
        self._places.append(hash((*stack, *(each.f_lasti for each, _ in frames))))
        file, line, function = next((each for each in stack if not each[0].startswith(LIBRARIES)), stack[0])
        # A loop that polls is nearly always seen in its sleep, so it seldom moves.
        moves = sum(before != after for before, after in pairwise(self._places))
        compiling = any(part in each[0] for each in stack for part in COMPILERS)
        # A reading takes a few tenths of a second, so it is made only of a thread that stands still, and only once.
        if len(self._places) < 2 or self._places[-1] != self._places[-2]:
            self._reading = self._reading if self._reading and moves < 2 else None
        elif self._reading is None and not (compiling or moves):
            self._reading = Reading()
        self._fields = {
            "collectives": self._reading and self._reading.collectives,
            "where": f"{os.path.basename(file)}:{line} in {function}".encode(errors="replace").decode(),
            "waiting": any(part in stack[0][0] for part in COLLECTIVES),
            "working": compiling or moves >= max(1, len(self._places) / 4),
        }
        return self._fields


def waits_for_peers(thread: int) -> bool | None:
    """Whether the thread is in a collective or the backward pass, or on a line that waits for its GPU."""
    if (frame := _frame_of(thread)) is None:
        return None
    return _is_waiting_line(frame.f_code.co_filename, frame.f_lineno or 0)


@lru_cache(maxsize=1024)
def _is_waiting_line(file: str, line: int) -> bool:
    return any(part in file for part in COLLECTIVES) or bool(
        SYNCHRONISES.search(linecache.getline(file, line))
    )


def _frame_of(thread: int) -> FrameType | None:
    """Before Python 3.11.9, a collection inside this call can deadlock the interpreter, so none may be due."""
    if sys.version_info < (3, 11, 9) and gc.isenabled():
        threshold = gc.get_threshold()[0]
        if threshold and gc.get_count()[0] + threading.active_count() + SPARE_OBJECTS > threshold:
            gc.collect(0)
    return sys._current_frames().get(thread)
