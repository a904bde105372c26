"""What five values cost a training loop, beside tensorboardX and push_to_gateway. Exits 1 if a target is missed."""

import os
import sys
import tempfile
import time
from pathlib import Path

import prometheus_client
import torch
from tensorboardX import SummaryWriter

import trainmon

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.exporter import Exporter

TAGS = ("loss", "lr", "grad_norm", "accuracy", "epoch")
ROUNDS = 5
THREAD_RATIO, TOTAL_RATIO, TENSOR_RATIO = 100, 10, 30


def microseconds(steps, log, flush, wrap=float):
    """A step's time on the calling thread, waits included, and the whole process's CPU time once all is sent."""
    values = [{tag: wrap(1 / (step + index + 1)) for index, tag in enumerate(TAGS)} for step in range(steps)]
    thread, process = time.perf_counter(), time.process_time()
    for step, each in enumerate(values):
        log(each, step)
    thread = time.perf_counter() - thread
    flush()
    return thread / steps * 1e6, (time.process_time() - process) / steps * 1e6


def ours(_scratch, _url, wrap=float):
    run = trainmon.init("benchmark")
    return microseconds(10_000, lambda values, step: run.log(values, step, samples=32), run.finish, wrap)


def ours_with_tensors(scratch, url):
    return ours(scratch, url, torch.tensor)


def tensorboardx_with_tensors(scratch, url):
    return tensorboardx(scratch, url, torch.tensor)


def tensorboardx(scratch, _url, wrap=float):
    writer = SummaryWriter(scratch / "events")

    def log(values, step):
        for tag, value in values.items():
            writer.add_scalar(tag, value, step)

    return microseconds(2000, log, writer.close, wrap)


def gateway(_scratch, url):
    registry = prometheus_client.CollectorRegistry()
    gauges = {tag: prometheus_client.Gauge(f"benchmark_{tag}", tag, registry=registry) for tag in TAGS}

    def log(values, _step):
        for tag, value in values.items():
            gauges[tag].set(value)
        prometheus_client.push_to_gateway(url, "benchmark", registry)

    return microseconds(300, log, lambda: None)


def main():
    ways = {
        "trainmon": ours,
        "trainmon, CPU tensors": ours_with_tensors,
        "tensorboardX": tensorboardx,
        "tensorboardX, tensors": tensorboardx_with_tensors,
        "push_to_gateway": gateway,
    }
    with tempfile.TemporaryDirectory() as name:
        exporter = Exporter(name)
        os.environ |= {"TRAINMON_URL": exporter.url, "no_proxy": "127.0.0.1"}
        try:
            rounds = [
                {way: measure(Path(name), exporter.url) for way, measure in ways.items()}
                for _ in range(ROUNDS)
            ]
        finally:
            exporter.stop()
    least = {way: [min(each[way][column] for each in rounds) for column in (0, 1)] for way in ways}
    peer = least["tensorboardX"]
    for way, (thread, total) in least.items():
        print(
            f"{way:22} thread {thread:7.1f} µs ({peer[0] / thread:5.1f}x)   in all {total:7.1f} µs ({peer[1] / total:5.1f}x)"
        )
    thread, total = least["trainmon"]
    with_tensors = least["tensorboardX, tensors"][0] / least["trainmon, CPU tensors"][0]
    print(f"Given the same tensors, trainmon takes {with_tensors:.0f} times less of the thread's time.")
    return int(
        peer[0] / thread < THREAD_RATIO or peer[1] / total < TOTAL_RATIO or with_tensors < TENSOR_RATIO
    )


if __name__ == "__main__":
    sys.exit(main())
