"""What diagnosing a console log costs, beside grep. Exits 1 if time or memory grows faster than it should.

python benchmarks/read_console.py [MEGABYTES]
"""

import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

DIAGNOSE = [sys.executable, "-m", "trainmon", "diagnose", "--json"]
GREP = ["grep", "-aciE", "error|exception|traceback|killed|out of memory|timeout|nan"]
# Started from a small process, since a child's peak memory begins at its parent's.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.PIPE);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)
chance = random.Random(0)
ENGLISH = "\n".join(topics.values()).splitlines()
WORDS = re.findall(r"\b[a-z]+\b", " ".join(ENGLISH))


def steps(n):
    return f"{{'loss': {chance.random() * 3:.4f}, 'grad_norm': {chance.random():.3f}, 'epoch': {n / 1000:.2f}}}\n"


def bars(n):
    return f"\r{n // 100:3}%|{'█' * (n // 1000):10}| {n}/10000 [52:{n % 60:02}<1:55:41,  {chance.random():.2f}s/it]"


def prose(n):
    return ENGLISH[n % len(ENGLISH)] + "\n"


def words(n):
    return " ".join(chance.choices(WORDS, k=16)) + "\n"


def nccl(n):
    send, receive, comm = (f"0x7f{chance.getrandbits(40):010x}" for _ in range(3))
    return (
        f"node1:4242:4242 [{n % 8}] NCCL INFO AllReduce: opCount {n:x} sendbuff {send} recvbuff {receive}"
        f" count 1048576 datatype 7 op 0 root 0 comm {comm} [nranks=8]\n"
    )


def errors(n):
    return f"[rank{n % 8}]: RuntimeError: CUDA error: an illegal memory access was encountered at {n}\n"


# Each with its share of the full size.
CASES = {
    "Lines of loss": (steps, 1),
    "Progress bars": (bars, 1),
    "One line": (lambda n: "." * 100, 0.1),
    "English prose": (prose, 0.02),
    "Random English words": (words, 0.02),
    "NCCL INFO lines": (nccl, 0.02),
    "Nothing but errors": (errors, 0.02),
}


def write(path, line, megabytes):
    block = "".join(line(n) for n in range(10_000)).encode()
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(block)
    return path.stat().st_size / 1e6


def measure(command):
    seconds, kibibytes = subprocess.check_output([sys.executable, "-c", MEASURE, *command]).split()
    return float(seconds), int(kibibytes) / 1024


def main():
    full, missed = float(sys.argv[1]) if sys.argv[1:] else 1000, False
    print("| Log | MB | `trainmon diagnose` | grep | Ratio | Peak memory |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "train.log"
        for name, (line, share) in CASES.items():
            small = write(path, line, full * share / 10)
            small_seconds, small_memory = measure([*DIAGNOSE, path])
            size = write(path, line, full * share)
            (seconds, memory), (peer, _) = measure([*DIAGNOSE, path]), measure([*GREP, path])
            print(
                f"| {name} | {size:.0f} | {seconds:.1f} | {peer:.2f} | {seconds / peer:.1f} | {memory:.0f} MiB |"
            )
            missed |= seconds / small_seconds > 2 * size / small or memory > small_memory + 10
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
