"""A small PyTorch training that trainmon sees by both routes.

    trainmon up --logdir runs
    python examples/train.py --logdir runs

The run `spiral-files` comes from TensorBoard event files and `spiral-pushed` from `trainmon.log`.
A real training needs only one of the two.
"""

import argparse
import math
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import trainmon

BATCH_SIZE = 32


def spirals(points: int = 3200) -> TensorDataset:
    """Two noisy interleaved spirals, to be told apart."""
    labels = torch.arange(points) % 2
    radius = torch.rand(points)
    angle = 2 * math.pi * radius + math.pi * labels
    inputs = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return TensorDataset(inputs + 0.08 * torch.randn(points, 2), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--logdir", type=Path, default=Path("logs"))
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--step-seconds", type=float, default=0.1, help="the pace, so there is time to watch")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    batches = DataLoader(spirals(), batch_size=BATCH_SIZE, shuffle=True)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps, eta_min=1e-4)
    stream = (batch for _ in range(args.steps) for batch in batches)

    with (
        SummaryWriter(args.logdir / "spiral-files", flush_secs=2) as writer,
        trainmon.init(run="spiral-pushed", total_steps=args.steps, config={"batch_size": BATCH_SIZE}) as run,
    ):
        started = time.monotonic()
        for step, (inputs, labels) in zip(range(1, args.steps + 1), stream, strict=False):
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            time.sleep(max(0, started + step * args.step_seconds - time.monotonic()))

            values = {"loss": loss.item(), "lr": schedule.get_last_lr()[0], "epoch": step / len(batches)}
            run.log(values, step=step, samples=len(inputs))
            for tag, value in values.items():
                writer.add_scalar(f"train/{tag}", value, step)
            if step % 100 == 0 or step == args.steps:
                print(f"step={step}", *(f"{tag}={value}" for tag, value in values.items()), flush=True)


if __name__ == "__main__":
    main()
