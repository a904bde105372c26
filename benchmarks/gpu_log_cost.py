"""What `run.log` costs with five CUDA tensors, beside one stack and one copy, which is the least that it could do.

python benchmarks/gpu_log_cost.py

It exits 1 if the target is missed. With no GPU it measures nothing.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch

import trainmon

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.exporter import Exporter

CALLS, ROUNDS, GOAL_MICROSECONDS = 1000, 9, 25


def microseconds(call):
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        time.sleep(1)  # The client sends what it has.
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return min(times)


def main():
    values = {
        name: torch.rand((), device="cuda") for name in ("loss", "lr", "grad_norm", "accuracy", "epoch")
    }
    pinned = torch.empty(len(values), pin_memory=True)
    least = microseconds(lambda: pinned.copy_(torch.stack([*values.values()]), non_blocking=True))
    with tempfile.TemporaryDirectory() as scratch:
        exporter = Exporter(scratch, "--interval", "3")
        os.environ["TRAINMON_URL"] = exporter.url
        try:
            with trainmon.init("cost") as run:
                ours = microseconds(lambda: run.log(values))
        finally:
            exporter.stop()
    print(f"run.log: {ours:.1f} µs a call, {ours / least:.2f} times one stack and one copy ({least:.1f} µs)")
    return ours > GOAL_MICROSECONDS


if __name__ == "__main__":
    sys.exit(main() if torch.cuda.is_available() else print("no GPU, so nothing is measured"))
