"""Agreement among ranks."""

import sys
from collections.abc import Sequence

from trainmon.client.allocator import devices_in_use
from trainmon.client.identity import distributed


def largest(values: Sequence[float]) -> list[float]:
    """Return each value's maximum over all ranks. Each rank's training thread calls it on the same step."""
    group = distributed()
    if group is None:
        return [float(value) for value in values]
    torch, device = sys.modules["torch"], _device(group.get_backend_config())
    tensor = torch.tensor([float(value) for value in values], dtype=torch.float64, device=device)
    group.all_reduce(tensor, op=group.ReduceOp.MAX)
    return list(tensor.tolist())


def _device(backends: str) -> str:
    """Choose a device that the group can reduce on. `backends` looks like "cpu:gloo,cuda:nccl"."""
    kinds = [each.partition(":")[0] for each in backends.split(",")]
    if "cpu" in kinds:
        return "cpu"
    # A job that never called `set_device` has GPU 0 as every rank's current one, which NCCL refuses.
    in_use = devices_in_use()
    return f"cuda:{in_use[0]}" if len(in_use) == 1 else kinds[0]
