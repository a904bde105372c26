"""Agreement among ranks."""

import sys
from collections.abc import Sequence

from trainmon.client.identity import distributed


def largest(values: Sequence[float]) -> list[float]:
    """A collective: every rank must call it, from its training thread, on the same step."""
    group = distributed()
    if group is None:
        return [float(value) for value in values]
    torch, backend = sys.modules["torch"], str(group.get_backend())
    device = "cuda" if "nccl" in backend and "gloo" not in backend else "cpu"
    tensor = torch.tensor([float(value) for value in values], dtype=torch.float64, device=device)
    group.all_reduce(tensor, op=group.ReduceOp.MAX)
    return list(tensor.tolist())
