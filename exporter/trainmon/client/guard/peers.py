"""Agreement among ranks."""

import itertools
import os
import sys
import time
from collections.abc import Sequence

from trainmon.client.allocator import devices_in_use
from trainmon.client.identity import distributed

_meetings = itertools.count()


def largest(values: Sequence[float]) -> list[float]:
    """Return each value's maximum over all ranks. Each rank's training thread calls it on the same step."""
    group = distributed()
    if group is None:
        return [float(value) for value in values]
    torch, device = sys.modules["torch"], _device(group.get_backend_config())
    tensor = torch.tensor([float(value) for value in values], dtype=torch.float64, device=device)
    group.all_reduce(tensor, op=group.ReduceOp.MAX)
    return list(tensor.tolist())


def meet(timeout: float) -> bool:
    """Say that this rank is here, without a collective. Return whether all ranks came within `timeout` seconds."""
    group = distributed()
    if group is None:
        return True
    store = group.distributed_c10d._get_default_store()
    key = f"trainmon/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_meetings)}"
    arrived, deadline = store.add(key, 1), time.monotonic() + timeout
    while arrived < group.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(key, 0)
    return bool(arrived >= group.get_world_size())


def _device(backends: str) -> str:
    """Choose a device that the group can reduce on. `backends` looks like "cpu:gloo,cuda:nccl"."""
    kinds = [each.partition(":")[0] for each in backends.split(",")]
    if "cpu" in kinds:
        return "cpu"
    # A job that never called `set_device` has GPU 0 as every rank's current one, which NCCL refuses.
    in_use = devices_in_use()
    return f"cuda:{in_use[0]}" if len(in_use) == 1 else kinds[0]
