"""One exporter under load, at default settings. Exits 1 if a target is missed.

python benchmarks/under_load.py [load] [growth] [churn]
"""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import quantiles

import psutil

import trainmon

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.events import EventFile
from support.exporter import Exporter, wait_for
from support.pushes import Pusher, api

STEPS_A_SECOND, SECONDS = 10, 60
TAGS = ["loss", "lr", "grad_norm", *(f"layer_{number}/norm" for number in range(17))]
MAX_SCRAPE_SECONDS = 0.25
SHORT_RUNS, SHORT_RUNS_A_SECOND = 10_000, 40
FLAT = 1.1


def exporter_in(scratch):
    (scratch / "logs").mkdir()
    exporter = Exporter(scratch, "--logdir", scratch / "logs", "--interval", 3)
    os.environ["TRAINMON_URL"] = exporter.url
    return exporter, psutil.Process(exporter.process.pid)


def train(scratch, ranks, logs, scrape_seconds):
    """The exporter's share of a core, its MiB, each scrape's time, and whether every point arrived."""
    exporter, process = exporter_in(scratch)
    scrapes, stop = [], threading.Event()

    def scrape():
        while not stop.wait(scrape_seconds):
            start = time.perf_counter()
            exporter.scrape()
            scrapes.append(time.perf_counter() - start)

    try:
        runs = [trainmon.init("big", rank=rank) for rank in range(ranks)]
        files = [EventFile(scratch / f"logs/run{number}", time.time()) for number in range(logs)]
        threading.Thread(target=scrape).start()
        steps, start, cpu = STEPS_A_SECOND * SECONDS, time.monotonic(), sum(process.cpu_times()[:2])
        for step in range(1, steps + 1):
            values = dict.fromkeys(TAGS, 5 / step**0.3)
            for run in runs:
                run.log(values, step, samples=1)
            for file in files[step % STEPS_A_SECOND :: STEPS_A_SECOND]:
                file.log(step, time.time(), values)
            time.sleep(max(0, start + step / STEPS_A_SECOND - time.monotonic()))
        share = (sum(process.cpu_times()[:2]) - cpu) / (time.monotonic() - start)
        stop.set()
        for run in runs:
            run.finish()
        wait_for(
            lambda: min(each.value for each in exporter.samples("training_step")) > steps - STEPS_A_SECOND
        )
        whole = (
            [each.value for each in exporter.samples("training_samples_total")] == [steps] * ranks
            and all(api(exporter, "run/points", name="big", tag=tag)["count"] == steps for tag in TAGS)
            and not any(each.value for each in exporter.samples("trainmon_source_dropped_total"))
        )
        return share, process.memory_info().rss / 2**20, scrapes, whole
    finally:
        stop.set()
        exporter.stop()


def load(scratch):
    share, mib, scrapes, whole = train(scratch, 64, 50, scrape_seconds=0.2)
    middle, high = (quantiles(scrapes, n=100, method="inclusive")[index] for index in (49, 98))
    print(
        f"64 ranks and 50 logs: {len(scrapes)} scrapes, median {middle * 1000:.0f} ms, 99th percentile {high * 1000:.0f} ms"
    )
    print(
        f"  {mib:.0f} MiB, {share:.0%} of a core with those scrapes; {'nothing' if whole else 'SOMETHING'} lost"
    )
    return whole and high < MAX_SCRAPE_SECONDS


def growth(scratch):
    shares = []
    for ranks, logs in ((8, 5), (80, 50)):
        (scratch / str(ranks)).mkdir()
        share, mib, _, _ = train(scratch / str(ranks), ranks, logs, scrape_seconds=5)
        print(f"{ranks} ranks and {logs} logs, scraped every 5 s: {share:.1%} of a core, {mib:.0f} MiB")
        shares.append(share)
    print(f"  ten times the work costs {shares[1] / shares[0]:.1f} times the CPU")
    return shares[1] <= 10 * shares[0]


def churn(scratch):
    exporter, process = exporter_in(scratch)
    sizes, start = [], time.monotonic()
    try:
        for number in range(1, SHORT_RUNS + 1):
            Pusher(exporter, f"trial{number}").train(range(1, 21), end={"outcome": "finished"})
            time.sleep(max(0, start + number / SHORT_RUNS_A_SECOND - time.monotonic()))
            if number % (SHORT_RUNS // 5) == 0:
                sizes.append(process.memory_info().rss / 2**20)
    finally:
        exporter.stop()
    print(f"MiB after each fifth of {SHORT_RUNS:,} short runs:", *(f"{size:.0f}" for size in sizes))
    return sizes[-1] < FLAT * sizes[0]


def main():
    met = []
    for part in (load, growth, churn):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                met.append(part(Path(scratch)))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
