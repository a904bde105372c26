"""The readings of a real H100, played through the stand-in NVML, and jobs that stand for the recorded processes."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pynvml

from support.exporter import wait_for
from support.forked import launch
from support.gpus import StandInGpus, failing
from support.scripts import script

DATA = Path(__file__).parents[1] / "data/h100"
RESET = failing(pynvml.NVML_ERROR_RESET_REQUIRED)
# It makes steps while the file `NAME.orders` is missing or empty, and otherwise does as that says.
JOB = """
    import os, pathlib, resource, sys, time
    name, has_client = sys.argv[1], "client" in sys.argv
    pathlib.Path(name + ".new").write_text(str(os.getpid()))
    os.rename(name + ".new", name + ".pid")
    with open(name + ".launches", "a") as launches:
        launches.write("x")
    if has_client:
        import trainmon
        run = trainmon.init(name)
    orders, step = pathlib.Path(name + ".orders"), 0
    while (order := orders.read_text() if orders.exists() else "") != "finish":
        if order.endswith(".log"):
            print(pathlib.Path(order).read_text(), file=sys.stderr, flush=True)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort() if "terminate called" in pathlib.Path(order).read_text() else os._exit(1)
        if order in ("", "starve"):
            step += 1
            print(f"step {step} loss {1 + 2 / step**0.3:.4f}", flush=True)
            if has_client:
                run.log({"loss": 1 + 2 / step**0.3}, step)
                run.add_wait(0.04 * (order == "starve"))
        time.sleep(0.05)
"""


class H100(StandInGpus):
    """GPU 0 follows the recordings. Any others are idle and empty."""

    def __init__(self, directory, count=1):
        super().__init__(directory, count)
        self.charge_real_costs()
        for gpu in range(count):
            self.set(
                gpu, name="NVIDIA H100 80GB HBM3", total_mib=81_559, reserved_mib=480, slowdown_temperature=89
            )
            self.set(gpu, used_mib=0, utilization=0, memory_utilization=0)

    def show(self, row, pids):
        """`pids` maps the recorded PIDs to ours. The others get PIDs that no process has."""

        def own(pid):
            return pids.get(int(pid), 5_000_000 + int(pid))

        samples = row["process_util"]
        is_down = samples == "GPU requires restart"
        self.set(
            0,
            utilization=row["util"],
            memory_utilization=row["mem_util"],
            power_watts=row["watts"],
            sm_clock_mhz=row["sm_mhz"],
            temperature=row["celsius"],
            used_mib=row["used_mib"],
            clock_event_reasons=row["reasons"],
            processes=[(own(pid), mib * 2**20) for pid, mib in row["holders"].items()],
            process_utilization=[(own(pid), *use) for pid, use in samples.items()]
            if isinstance(samples, dict)
            else RESET
            if is_down
            else [],
        )
        if is_down:  # The recording's scrape had neither the profiling gauges nor the recovery action.
            self.set(0, gpm=RESET, GET_GPU_RECOVERY_ACTION=RESET)

    def play(self, name, start, end, pids, speed=25):
        for row in rows(name, start, end):
            self.show(row, pids)
            time.sleep(1 / speed)

    def loop(self, name, start, end, pids, until):
        """Play a stretch again and again, so that a slow machine changes no verdict."""
        done = threading.Event()

        def repeat():
            while not done.is_set():
                for row in rows(name, start, end):
                    if not done.wait(0.04):
                        self.show(row, pids)

        (thread := threading.Thread(target=repeat)).start()
        try:
            return until()
        finally:
            done.set()
            thread.join()


def rows(name, start, end):
    found = map(json.loads, (DATA / f"{name}.jsonl").read_text().splitlines())
    return [row for row in found if start <= row["t"] < end]


class Jobs:
    def __init__(self, directory):
        self.directory, self.env, self.started = directory, {}, {}
        self._script = script(directory, JOB)

    def start(self, name, *arguments, wrapper=(), env=None):
        """With "client" among the arguments, it reports by itself. Otherwise it is under `trainmon run`. Return its PID."""
        command, start = [sys.executable, self._script, name, *arguments], subprocess.Popen
        if "client" not in arguments:
            command, start = ["run", "--name", name, *wrapper, *command], launch
        with (self.directory / f"{name}.out").open("w") as output:
            variables = os.environ | self.env | (env or {})
            self.started[name] = start(
                command, cwd=self.directory, env=variables, stdout=output, stderr=output
            )
        return int(wait_for(lambda: (path := self.directory / f"{name}.pid").exists() and path.read_text()))

    def order(self, name, order):
        """An order is "rest", "starve", "finish", "" for steps, or the name of a recorded log to die with."""
        draft = self.directory / f"{name}.draft"
        draft.write_text(str(DATA / "logs" / order) if order.endswith(".log") else order)
        draft.replace(draft.with_suffix(".orders"))

    def output(self, name):
        return (self.directory / f"{name}.out").read_text()

    def close(self):
        for name in self.started:
            self.order(name, "finish")
        for job in self.started.values():
            job.wait(60)
