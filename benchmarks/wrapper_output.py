"""How fast a job can print under `trainmon run`, beside `| cat`. Exits 1 if it is under half as fast.

python benchmarks/wrapper_output.py [MEGABYTES]
"""

import os
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

ROUNDS = 3
# The job times its own writes, and notes its parent's CPU time and memory: under the wrapper, the watcher's.
JOB = """
import sys, time, psutil
text, megabytes, parent = open(sys.argv[1], "rb").read(), float(sys.argv[2]), psutil.Process().parent()
start, cpu, written = time.perf_counter(), sum(parent.cpu_times()[:2]), 0
while written < megabytes * 1e6:
    for at in range(0, len(text), 2**16):
        written += sys.stdout.buffer.write(text[at : at + 2**16])
seconds = time.perf_counter() - start
share = (sum(parent.cpu_times()[:2]) - cpu) / seconds
open(sys.argv[3], "w").write(f"{written / 1e6 / seconds} {share} {parent.memory_info().rss / 2**20}")
"""
chance = random.Random(0)
WORDS = " ".join(topics.values()).split()


def english(n):
    start = chance.randrange(len(WORDS))
    return " ".join(WORDS[start : start + 16]) + "\n"


def nccl(n):
    return (
        f"node1:{4000 + n % 8}:{4100 + n % 8} [{n % 8}] NCCL INFO AllReduce: opCount {n:x} sendbuff"
        f" 0x{chance.getrandbits(48):x} recvbuff 0x{chance.getrandbits(48):x} count {n} datatype 7 op 0 root 0\n"
    )


def losses(n):
    return f"{{'loss': {chance.random() * 3:.4f}, 'grad_norm': {chance.random():.3f}, 'epoch': {n / 1000:.2f}}}\n"


def measure(shell, directory, megabytes):
    job = shlex.join([sys.executable, "-c", JOB, "text", str(megabytes), "result"])
    # Nothing listens on port 0, so the wrapper watches by itself, which costs it most.
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRAINMON_")}
    env["TRAINMON_URL"] = "http://127.0.0.1:0"
    subprocess.run(
        shell.format(job), shell=True, cwd=directory, env=env, stderr=subprocess.DEVNULL, check=True
    )
    return tuple(map(float, (directory / "result").read_text().split()))


def main():
    megabytes, missed = float(sys.argv[1]) if sys.argv[1:] else 2000, False
    wrapped = f"{shlex.quote(sys.executable)} -m trainmon run -- {{}} | cat >/dev/null"
    print("| Output | `cat`, MB/s | `trainmon run`, MB/s | Ratio | Watcher's share of a core | Its memory |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as path:
        directory = Path(path)
        for name, line in {"English": english, "NCCL INFO lines": nccl, "Lines of loss": losses}.items():
            (directory / "text").write_text("".join(map(line, range(100_000))))
            rounds = [
                [measure(shell, directory, megabytes) for shell in ("{} | cat | cat >/dev/null", wrapped)]
                for _ in range(ROUNDS)
            ]
            (peer, *_), (speed, share, memory) = (
                sorted(each)[ROUNDS // 2] for each in zip(*rounds, strict=True)
            )
            print(
                f"| {name} | {peer:.0f} | {speed:.0f} | {speed / peer:.2f} | {share:.0%} | {memory:.0f} MiB |"
            )
            missed |= speed < peer / 2
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
