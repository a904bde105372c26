"""Training scripts in child processes."""

import os
import subprocess
import sys
import textwrap

import pytest

from support.exporter import free_port
from trainmon.sources.host.jobs import Process


def script(directory, text, name="train.py"):
    path = directory / name
    path.write_text(textwrap.dedent(text))
    return path


def running_first(directory, code):
    """Return the environment in which a new Python runs this code before its program."""
    script(directory, code, "sitecustomize.py")
    return {"PYTHONPATH": f"{directory}:{os.environ.get('PYTHONPATH', '')}"}


def python(path, *arguments, env=None):
    command = [sys.executable, *map(str, (path, *arguments))]
    return subprocess.run(
        command, cwd=path.parent, env=os.environ | (env or {}), capture_output=True, text=True, timeout=180
    )


def torchrun(path, *arguments):
    """The command for two gloo ranks on loopback."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return [
        "env",
        "GLOO_SOCKET_IFNAME=lo",
        sys.executable,
        *launch,
        f"--master-port={free_port()}",
        str(path),
        *arguments,
    ]


# It stands in for a trainer that only prints. `--end` comes after step `--at`, or else after the last.
PRINTING_TRAINER = """
import argparse, math, os, random, signal, time
parser = argparse.ArgumentParser()
for name, default in dict(steps=60, at=0, end="", lr=1.0, pause=0.01, nan=10**9, total=1, client=0, prints=1).items():
    parser.add_argument("--" + name, type=type(default), default=default)
given, noise = parser.parse_args(), random.Random(0)
time.sleep(0.5)  # A real one imports its framework first.
if given.client:
    import trainmon
    trainmon.init(total_steps=given.steps, config={"lr": given.lr})
for step in range(1, (given.at or given.steps) + 1):
    loss = math.nan if step >= given.nan else 3 / step ** (0.3 * given.lr) + noise.random() / 50
    if given.prints:
        print(f"step {step}{f'/{given.steps}' * given.total} loss {loss:.4f}", flush=True)
    if given.client:
        trainmon.log({"loss": loss}, step)
    time.sleep(given.pause)
if given.end == "oom":
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
if given.end == "caught":
    import traceback
    try:
        1 / 0
    except ZeroDivisionError:
        traceback.print_exc()
if given.end == "wait":
    while not os.path.exists("go"):
        time.sleep(0.02)
if given.end.startswith("SIG"):
    os.kill(os.getpid(), getattr(signal, given.end))
"""


def printing_trainer(directory):
    """Return the words that start it in a shell."""
    return f"{sys.executable} {script(directory, PRINTING_TRAINER)}"


def kernel_tells():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process = Process(child.pid)
    return process.has_exited() and process.status == 0


needs_new_kernel = pytest.mark.skipif(not kernel_tells(), reason="Linux 6.15 tells any process's exit status")
