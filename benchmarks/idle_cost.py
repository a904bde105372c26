"""What an exporter with no run costs, on stand-in GPUs whose calls take as long as an H100's. Exits 1 if a target is missed.

python benchmarks/idle_cost.py [GPUS]

nvitop-exporter is not run beside it, since it opens a socket to an outside address as it starts.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.exporter import Exporter
from support.gpus import StandInGpus

INTERVAL, WARM_UP, MEASURED = 3, 8, 48  # These are seconds. The last holds two rounds of the slow calls.
MAX_MIB = 56
NVITOP_SHARE = 0.0037  # nvitop-exporter took this share of a core for one real H100, at the same interval.


def cpu_seconds(pid):
    """The scheduler counts nanoseconds, where psutil has only ticks of 10 ms."""
    return (
        sum(int(each.read_text().split()[0]) for each in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def main(count):
    with tempfile.TemporaryDirectory() as scratch:
        gpus = StandInGpus(Path(scratch, "gpus"), count)
        gpus.charge_real_costs()
        exporter = Exporter(scratch, "--interval", INTERVAL, env=gpus.env)
        try:
            time.sleep(WARM_UP)
            before = cpu_seconds(exporter.process.pid)
            time.sleep(MEASURED)
            share = (cpu_seconds(exporter.process.pid) - before) / MEASURED
            exporter.scrape()
            resident = psutil.Process(exporter.process.pid).memory_info().rss / 2**20
        finally:
            exporter.stop()
    print(f"{count} GPUs: {share:.3%} of a core, {resident:.1f} MiB")
    return resident > MAX_MIB or share > count * NVITOP_SHARE / 2


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1))
