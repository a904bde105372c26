"""Made-up console logs and event files of the same losses."""

import time

from support.events import EventFile

OOM = "Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def loss(step, seed=0):
    return round(2 + seed + 7 / (step + 3), 4)


def lines(steps, seed=0, total=""):
    return "".join(f"step {step}{total} loss {loss(step, seed)}\n" for step in steps)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def events(directory, steps, seed=0, ago=0):
    now = time.time() - ago
    file = EventFile(directory, now - len(steps))
    for step in steps:
        file.log(step, now - (steps[-1] - step) / 10, {"train/loss": loss(step, seed)})
