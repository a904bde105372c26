"""What reading event files costs, beside TensorBoard's Rust data server. Exits 1 if a target is missed.

python benchmarks/read_logs.py [speed] [memory] [idle] [old]
"""

import contextlib
import json
import os
import random
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import tensorboard_data_server
from tensorboard.compat.proto.event_pb2 import Event

from trainmon.sources.logs.records import masked_crc

TRAINMON = [sys.executable, "-m", "trainmon"]
SCALARS = 5_000_000
REPEATS = 3
OLD_RUNS = 1000
IDLE_SECONDS, SCRAPE_SECONDS = 30, 5
LONG_AGO = time.time() - 90 * 86400
TAGS = ["ent", "reward/mean", "timing/rollout_seconds", "policy/kl", "value/explained_variance"]
CASES = {
    "5 tags": (TAGS, False),
    "3 tags": (TAGS[:3], False),
    "1,000 tags": ([f"layer_{n}/{TAGS[n % 5]}" for n in range(1000)], False),
    "5 tags as tensors": (TAGS, True),
    "5 tags, one a loss": (["train/loss", *TAGS[1:]], False),
    "The Trainer's 4 tags": (
        [f"train/{each}" for each in ("loss", "grad_norm", "learning_rate", "epoch")],
        False,
    ),
}
BLANK = -1234.5


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return b"".join((length, masked_crc(length), payload, masked_crc(payload)))


def around_value(tag, as_tensor):
    """The bytes of a summary before and after its value."""
    event = Event()
    value = event.summary.value.add(tag=tag, simple_value=BLANK)
    if as_tensor:  # as tf.summary and Keras write it
        value.tensor.dtype, value.tensor.tensor_content = 1, struct.pack("<f", BLANK)
        value.tensor.tensor_shape.SetInParent()
        value.metadata.plugin_data.plugin_name = "scalars"
    return event.SerializeToString().split(struct.pack("<f", BLANK))


def write_run(directory, tags, scalars, as_tensor=False):
    """Ten steps a second, an event for each tag, and values that fall with noise."""
    directory.mkdir(parents=True)
    path = directory / f"events.out.tfevents.{int(LONG_AGO)}.host.1.0"
    summaries, noise = [around_value(tag, as_tensor) for tag in tags], random.Random(0).random
    with path.open("wb") as file:
        file.write(framed(Event(wall_time=LONG_AGO, file_version="brain.Event:2").SerializeToString()))
        for step in range(scalars // len(tags)):
            head = Event(wall_time=LONG_AGO + step / 10, step=step).SerializeToString()
            level = 1 + 30 / (100 + step) ** 0.5
            for before, after in summaries:
                file.write(framed(head + before + struct.pack("<f", level + noise() / 10) + after))
    for each in (path, directory):
        os.utime(each, (LONG_AGO + scalars / len(tags) / 10,) * 2)
    return path


def cost(process):
    """The CPU seconds and peak MiB of a process, once it ends."""
    _, process.returncode, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def inspect(directory, scalars):
    with subprocess.Popen([*TRAINMON, "inspect", directory, "--json"], stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        assert sum(each["count"] for run in report["runs"] for each in run["scalars"]) == scalars
        return cost(process)


def rust_server(directory):
    options = "--checksum --reload once --verbose --die-after-stdin --host 127.0.0.1 --port 0"
    command = [tensorboard_data_server.server_binary(), "--logdir", directory, *options.split()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert any("Finished load cycle" in line for line in process.stdout)
        process.stdin.close()
        return cost(process)


def speed(scratch):
    print(f"CPU seconds for {SCALARS:,} scalars, the least of {REPEATS} turns each")
    met = True
    for name, (tags, as_tensor) in CASES.items():
        run = write_run(scratch / "run", tags, SCALARS, as_tensor).parent
        written = SCALARS - SCALARS % len(tags)
        turns = [(inspect(run, written), rust_server(run)) for _ in range(REPEATS)]
        (ours, peak), (theirs, _) = map(min, zip(*turns, strict=True))
        print(
            f"  {name:20} inspect {ours:.2f} ({peak:.0f} MiB)  Rust {theirs:.2f}  ratio {ours / theirs:.2f}"
        )
        met &= ours <= theirs
        shutil.rmtree(run)
    return met


def memory(scratch):
    path = write_run(scratch / "run", TAGS, SCALARS)
    once = shutil.copy(path, scratch / "once")
    with path.open("ab") as file:
        for _ in range(9):
            with open(once, "rb") as source:
                shutil.copyfileobj(source, file)
    seconds, peak = inspect(path.parent, 10 * SCALARS)
    size = path.stat().st_size / 2**30
    print(f"{10 * SCALARS:,} scalars ({size:.1f} GiB): {peak:.0f} MiB at most, {seconds:.1f} CPU seconds")
    return peak < 100


def idle(scratch):
    for number in range(OLD_RUNS):
        write_run(scratch / "logs" / f"run{number}", ["train/loss", *TAGS[1:]], 2000)
    with serving(scratch, OLD_RUNS) as (process, _):
        share = share_of_a_core(process, lambda: None)
        print(f"serve, idle over {OLD_RUNS:,} old runs: {share:.2%} of a core, {resident(process):.0f} MiB")
    return share < 0.01


def old(scratch):
    for number in range(10 * OLD_RUNS):
        write_run(scratch / f"logs/{number // 100}/run{number}", ["train/loss", "train/lr", "epoch"], 600)
    for folder in (scratch / "logs").iterdir():
        os.utime(folder, (LONG_AGO,) * 2)
    for start in ("first", "second"):
        with serving(scratch, 10 * OLD_RUNS) as (process, url):
            print(
                f"{10 * OLD_RUNS:,} old runs, {start} start: ready after {cpu_seconds(process):.1f} CPU seconds"
            )
            fetch(f"{url}/metrics")
            idle, scraped = (
                share_of_a_core(process, each) for each in (lambda: None, lambda: fetch(f"{url}/metrics"))
            )
            began = time.monotonic()
            write_run(scratch / f"logs/57/{start}", ["train/loss"], 5)
            while f"57/{start}".encode() not in fetch(f"{url}/api/runs"):
                time.sleep(0.2)
            seen, mebibytes = time.monotonic() - began, resident(process)
            shutil.rmtree(scratch / f"logs/57/{start}")
        print(
            f"  {mebibytes:.0f} MiB; {idle:.2%} of a core idle, {scraped:.2%} if scraped; a new run seen after {seen:.1f} s"
        )
    return mebibytes < 150 and scraped - idle < 0.01 and seen < 6


@contextlib.contextmanager
def serving(scratch, runs):
    """Yield once it lists so many runs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--logdir", scratch / "logs", "--data-dir", scratch / "data", "--listen", address]
    process = psutil.Popen([*TRAINMON, "serve", *options, "--notify", "off"], stderr=subprocess.DEVNULL)
    try:
        # Asking costs time too, so it is asked only once it has gone quiet.
        while process.cpu_percent(4) > 5 or fetch(f"http://{address}/api/overview").count(b'"state"') < runs:
            assert process.poll() is None
        yield process, f"http://{address}"
    finally:
        process.terminate()
        process.wait()


def share_of_a_core(process, each_time):
    before, began = cpu_seconds(process), time.monotonic()
    for _ in range(IDLE_SECONDS // SCRAPE_SECONDS):
        each_time()
        time.sleep(SCRAPE_SECONDS)
    return (cpu_seconds(process) - before) / (time.monotonic() - began)


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def resident(process):
    return process.memory_info().rss / 2**20


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        return answer.read()


def main():
    parts = {part.__name__: part for part in (speed, memory, idle, old)}
    missed = []
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            # An installed package has its bytecode, and a checkout may not.
            os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=f"{scratch}/bytecode")
            if not parts[name](Path(scratch)):
                missed.append(name)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
