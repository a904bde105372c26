"""What reading printed metrics costs, beside one regular expression that knows the line. Exits 1 if a goal is missed.

python benchmarks/read_printed.py [LINES]
"""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pydoc_data.topics import topics

from trainmon.sources.printed.metrics import PrintedMetrics

GOAL = 200_000  # This is in lines a CPU second.
BLOCK = 2**16
PEER = re.compile(rb"loss\W+([\d.]+)")
chance = random.Random(0)
PROSE = "".join(topics.values()).splitlines()
PARTS = [
    "length",
    "score",
    "advantages",
    "returns",
    "values",
    "ratio",
    "queue",
    "rollout",
    "update",
    "memory",
]


def step_word(n):
    return f"2026-01-02 03:04:05 INFO step {n}/9000000 | loss {chance.random() * 3:.4f} | lr {chance.random() / 1e3:.2e}\n"


def postfix(n):
    bar = f"{n % 1000 // 10:3}%|{'█' * (n % 1000 // 100):10}| {n % 1000}/1000"
    return (
        f"\rEpoch {n // 1000}: {bar} [00:{n % 60:02}<01:41, 9.{n % 90 + 10}it/s, loss={chance.random():.3f}]"
    )


def trainer(n):
    bar = f"\r 12%|█▏        | {n // 3 + 1}/9000000 [52:{n % 60:02}<1:55:41,  1.00it/s]"
    values = f"{{'loss': '{chance.random() * 3:.4g}', 'grad_norm': '{chance.random():.4g}', 'epoch': '{n / 1e6:.4g}'}}\n"
    return (bar, "\r" + " " * 60, "\r" + values)[n % 3]


def many_values(count):
    names = [f"{part}/{name}" for part in PARTS for name in ("mean", "min", "max", "std", "clip_ratio")]
    return {name: chance.gauss(0, 10 ** chance.randint(-5, 3)) for name in names[:count]}


def trl(n):
    values = {"loss": chance.gauss(0, 0.02), **many_values(23), "epoch": n / 1e6}
    return f"\r{ {key: f'{value:.4g}' for key, value in values.items()} }\n" if n % 3 == 2 else trainer(n)


def verl(n):
    values = {"actor/pg_loss": chance.gauss(0, 0.02), **many_values(49)}
    return f"step:{n} - " + " - ".join(f"{key}:{value:.3f}" for key, value in values.items()) + "\n"


# Each with its share of the full count, which is also its share of the goal.
CASES = {
    "A step word and pairs": (step_word, 1),
    "A bar with a postfix": (postfix, 1),
    "Trainer's dictionaries and bar": (trainer, 1),
    "TRL's dictionaries of 25 values and bar": (trl, 0.3),
    "verl's lines of 50 values": (verl, 0.1),
    "English prose": (lambda n: PROSE[n % len(PROSE)] + "\n", 1),
}


def read(data):
    metrics, start = PrintedMetrics(), time.process_time()
    for offset in range(0, len(data), BLOCK):
        metrics.feed(data[offset : offset + BLOCK])
        metrics.take(0.0, patient=True)
    return time.process_time() - start


def inspect(data):
    """The CPU seconds of the whole command, with its start-up and detectors."""
    with tempfile.NamedTemporaryFile(suffix=".log") as file:
        file.write(data)
        file.flush()
        before = sum(os.times()[2:4])
        subprocess.run([sys.executable, "-m", "trainmon", "inspect", file.name], capture_output=True)
        return sum(os.times()[2:4]) - before


def peak(data):
    tracemalloc.start()
    read(data)
    size = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return size


def main():
    full, missed = int(sys.argv[1]) if sys.argv[1:] else 500_000, False
    print(
        "| Lines | A CPU second | Time, as a multiple of the peer's | At ten times the size | Peak memory |"
        " `inspect`, MB a CPU second |"
    )
    print("|---|---|---|---|---|---|")
    for name, (line, share) in CASES.items():
        count = int(full * share)
        lines = [*map(line, range(count))]
        small, data = "".join(lines[: count // 10]).encode(), "".join(lines).encode()
        start = time.process_time()
        [float(found[1]) for each in data.splitlines() if (found := PEER.search(each))]
        peer, seconds = time.process_time() - start, read(data)
        growth, memory = seconds / read(small), (peak(small), peak(data))
        cells = f"{count / seconds:,.0f}", f"{seconds / peer:.1f}", f"{growth:.1f} times"
        cells += f"{memory[0]:.1f} to {memory[1]:.1f} MiB", f"{len(data) / 1e6 / inspect(data):.0f}"
        print("|", " | ".join([name, *cells]), "|")
        missed |= count / seconds < GOAL * share or growth > 15 or memory[1] > memory[0] + 5
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
