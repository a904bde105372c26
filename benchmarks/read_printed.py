"""What reading printed metrics costs, beside one regular expression that knows the line. Exits 1 if a goal is missed.

python benchmarks/read_printed.py [LINES]
"""

import random
import re
import sys
import time
import tracemalloc
from pydoc_data.topics import topics

from trainmon.sources.printed.metrics import PrintedMetrics

GOAL = 200_000  # This is in lines a CPU second.
BLOCK = 2**16
PEER = re.compile(rb"loss\W+([\d.]+)")
chance = random.Random(0)
PROSE = "".join(topics.values()).splitlines()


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


CASES = {
    "A step word and pairs": step_word,
    "A bar with a postfix": postfix,
    "Trainer's dictionaries and bar": trainer,
    "English prose": lambda n: PROSE[n % len(PROSE)] + "\n",
}


def read(data):
    metrics, start = PrintedMetrics(), time.process_time()
    for offset in range(0, len(data), BLOCK):
        metrics.feed(data[offset : offset + BLOCK])
        metrics.take(0.0, patient=True)
    return time.process_time() - start


def peak(data):
    tracemalloc.start()
    read(data)
    size = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return size


def main():
    count, missed = int(sys.argv[1]) if sys.argv[1:] else 500_000, False
    print(
        "| Lines | A CPU second | Time, as a multiple of the peer's | At ten times the size | Peak memory |"
    )
    print("|---|---|---|---|---|")
    for name, line in CASES.items():
        lines = [*map(line, range(count))]
        small, data = "".join(lines[: count // 10]).encode(), "".join(lines).encode()
        start = time.process_time()
        [float(found[1]) for each in data.splitlines() if (found := PEER.search(each))]
        peer, seconds = time.process_time() - start, read(data)
        growth, memory = seconds / read(small), (peak(small), peak(data))
        cells = f"{count / seconds:,.0f}", f"{seconds / peer:.1f}", f"{growth:.1f} times"
        print("|", " | ".join([name, *cells, f"{memory[0]:.1f} to {memory[1]:.1f} MiB"]), "|")
        missed |= count / seconds < GOAL or growth > 15 or memory[1] > memory[0] + 5
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
