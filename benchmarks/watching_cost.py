"""What watching 8 stand-in GPUs and 20 live runs costs at default settings. Exits 1 if a target is missed.

python benchmarks/watching_cost.py [files] [pushes]
"""

import contextlib
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

import trainmon

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.events import EventFile
from support.exporter import Exporter
from support.gpus import StandInGpus

GPUS, RUNS = 8, 20
WARM_UP, MEASURED = 15, 60  # seconds, and so steps of each run
SCRAPE_SECONDS = 5  # as in the bundle's prometheus.yml
MAX_CORES, MAX_MIB = 0.01, 80


def files(scratch, _url, _cleanup):
    logs = [EventFile(scratch / "logs" / f"run{n}", time.time(), os.getpid()) for n in range(RUNS)]
    return lambda run, step, values: logs[run].log(step, time.time(), values)


def pushes(_scratch, url, cleanup):
    os.environ["TRAINMON_URL"] = url
    runs = []
    for number in range(RUNS):
        runs.append(cleanup.enter_context(trainmon.init(run=f"run{number}", total_steps=10_000)))
        time.sleep(1 / RUNS)  # real trainers do not start together
    return lambda run, step, values: runs[run].log(values, step=step, samples=32)


def measure(route, scratch):
    gpus = StandInGpus(scratch / "gpus", GPUS)
    for gpu in range(GPUS):
        gpus.set(gpu, processes=[(os.getpid(), 2**34)])
    (scratch / "logs").mkdir()
    exporter = Exporter(scratch, "--interval", "3", "--logdir", scratch / "logs", env=gpus.env)
    process, noise = psutil.Process(exporter.process.pid), random.Random(0).random
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(exporter.stop)
        log = route(scratch, exporter.url, cleanup)
        for step in range(WARM_UP + MEASURED):
            if step == WARM_UP:
                start, used = time.monotonic(), sum(process.cpu_times()[:2])
            for run in range(RUNS):
                values = {"loss": 1 + 30 / (100 + step) ** 0.5 + noise() / 10, "grad_norm": 1 + noise() / 10}
                log(run, step, values | {"lr": 1e-4, "epoch": step / 1000, "accuracy": 0.5 + noise() / 10})
                time.sleep(1 / RUNS)
            if step % SCRAPE_SECONDS == 0:
                scrape = exporter.scrape()
        share = (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - start)
        resident = process.memory_info().rss / 2**20
        assert sum(each.value for each in exporter.samples("training_run_state", state="running")) == RUNS
        assert sum(each.value for each in exporter.samples("trainmon_gpu_up")) == GPUS
    series = sum(not line.startswith("#") for line in scrape.splitlines())
    print(
        f"{GPUS} GPUs, {RUNS} runs by {route.__name__}: {share:.2%} of a core, {resident:.0f} MiB, {series} series"
    )
    return share < MAX_CORES and resident < MAX_MIB


def main():
    routes = {route.__name__: route for route in (files, pushes)}
    missed = []
    for name in sys.argv[1:] or routes:
        with tempfile.TemporaryDirectory() as scratch:
            if not measure(routes[name], Path(scratch)):
                missed.append(name)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
