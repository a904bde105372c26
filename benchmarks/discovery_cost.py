"""What looking for jobs costs on a host with 2,000 processes. Exits 1 if the target is missed.

python benchmarks/discovery_cost.py

The peer is the same exporter with --no-discover. Where there is a training, it reads that log through --log.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from idle_cost import cpu_seconds

from support.exporter import Exporter
from support.gpus import StandInGpus
from support.pushes import api

PROCESSES, GPUS, DATA_FILES = 2000, 8, 20_000
WARM_UP, MEASURED, MAX_SHARE = 20, 120, 0.001
JOB = "import itertools, time\nfor n in itertools.count(1): print({}, flush=True); time.sleep(1)"
LINES = {"servers": "'GET / 200'", "a training and servers": "f'step {n} loss {1 + 2 / n**0.3:.4f}'"}


def start(cleanup, command, **options):
    process = cleanup.enter_context(subprocess.Popen(command, **options))
    cleanup.callback(process.kill)
    return process.pid


def exporters(cleanup, scratch, line):
    """Each GPU has a holder, in a directory with a data set. All but the first are servers."""
    gpus, work = StandInGpus(scratch / "gpus", GPUS), scratch / "work"
    for number in range(DATA_FILES):
        (folder := work / f"data/{number % 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").touch()
    for gpu in range(GPUS):
        with (work / f"{gpu}.log").open("w") as log:
            code = JOB.format(LINES["servers"] if gpu else line)
            gpus.set(
                gpu, processes=[(start(cleanup, [sys.executable, "-c", code], stdout=log, cwd=work), 2**30)]
            )
    has_run = line != LINES["servers"]
    options = ([], ["--no-discover", *["--log", work / "0.log"] * has_run])
    pair = [
        Exporter(scratch / str(n), "--interval", 3, *each, env=gpus.env) for n, each in enumerate(options)
    ]
    for each in pair:
        cleanup.callback(each.stop)
    return pair, has_run


def main():
    missed = False
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for _ in range(PROCESSES):
            start(cleanup, ["sleep", "1000"])
        cases = {name: exporters(cleanup, scratch / name, line) for name, line in LINES.items()}
        time.sleep(WARM_UP)
        before = {each: cpu_seconds(each.process.pid) for pair, _ in cases.values() for each in pair}
        time.sleep(MEASURED)
        for name, (pair, has_run) in cases.items():
            looking, peer = ((cpu_seconds(each.process.pid) - before[each]) / MEASURED for each in pair)
            assert all(len(api(each, "runs")["runs"]) == has_run for each in pair)
            print(
                f"{name}: {looking:.3%} of a core against {peer:.3%}, so looking takes {looking - peer:.3%}"
            )
            missed |= looking - peer > MAX_SHARE
    return missed


if __name__ == "__main__":
    sys.exit(main())
