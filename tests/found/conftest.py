import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.bots import Bots
from support.exporter import TRAINMON, wait_for
from support.h100 import H100
from support.pushes import api
from support.scripts import script
from trainmon.sources.host.namespace import sees_host_pids

# A trainer calls `obey` at each step. It says that it is there, and does what the file `order.NAME` says.
ORDERS = """
import os, pathlib, signal, time
def obey(step, at=20):
    name = os.environ.get("JOB", "job")
    if step >= at and not os.path.exists(ready := f"pid.{name}.{os.environ.get('RANK', 0)}"):
        pathlib.Path(ready + "~").write_text(str(os.getpid()))
        os.rename(ready + "~", ready)
    while (order := path.read_text() if (path := pathlib.Path(f"order.{name}")).exists() else "") == "rest":
        time.sleep(0.05)
    if order == "crash":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if order == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.03 if step >= at else 0)
    return order
"""
PLAIN = """
import itertools, math, sys
from orders import obey
if "--client" in sys.argv:
    import trainmon
    trainmon.init("pushed")
for step in itertools.count(1):
    if (order := obey(step, 500 if "--early-nan" in sys.argv else 20)) == "finish":
        break
    loss = math.nan if order == "nan" or ("--early-nan" in sys.argv and 5 <= step < 10) else 1 + 2 / step**0.3
    print(f"step {step} loss {loss:.4f}", flush=True)
    if "--client" in sys.argv:
        trainmon.log({"loss": loss}, step)
"""


class Host:
    """A directory in which jobs are started by a shell, with no trainmon in sight."""

    def __init__(self, directory, card, bots, serve):
        self.directory, self.card, self.bots, self._serve = directory, card, bots, serve
        self._started, self._holders = [], []
        directory.mkdir()
        script(directory, ORDERS, "orders.py")
        script(directory, PLAIN)

    def start(self, line, name="job", ranks=1, gpu=True):
        """Return the PIDs of its trainers, once they have made some steps."""
        env = os.environ | {"JOB": name, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self._started.append(psutil.Popen(["bash", "-c", line], cwd=self.directory, env=env, **quiet))
        paths = [self.directory / f"pid.{name}.{rank}" for rank in range(ranks)]
        pids = [int(wait_for(lambda path=path: path.exists() and path.read_text(), 120)) for path in paths]
        self._started += map(psutil.Process, pids)
        if gpu:
            self._holders += pids
            self.card.set(0, processes=[(pid, 2**30) for pid in self._holders])
        return pids

    def order(self, order, name="job"):
        (draft := self.directory / "draft").write_text(order)
        draft.replace(self.directory / f"order.{name}")

    def serve(self, *arguments):
        self.exporter = self._serve(*arguments, env=self.card.env | self.bots.env("wecom"))
        return self.exporter

    def watch(self, pid, *arguments, env=None, **options):
        """Return it once it has said what it sees, with those words."""
        path = self.directory.parent / f"watch{len(self._started)}.txt"
        command = [*TRAINMON, "watch", str(pid), "--interval=0.1", *map(str, arguments)]
        with path.open("w") as output:
            watcher = psutil.Popen(
                command, stdout=output, stderr=output, env=os.environ | (env or {}), **options
            )
        self._started.append(watcher)
        watcher.said = path.read_text
        wait_for(lambda: "/monitor" in watcher.said() or watcher.poll() is not None)
        return watcher

    def runs(self):
        return {run["name"]: run for run in api(self.exporter, "status")["runs"]}

    def until(self, holds=lambda run: run["step"]):
        """Return the only run, once that holds of it."""

        def found():
            runs = [*self.runs().values()]
            return len(runs) == 1 and holds(runs[0]) and runs[0]

        try:
            return wait_for(found)
        except AssertionError:
            raise AssertionError(self.runs()) from None

    def titles(self):
        """Stop the exporter, which then sends what it has gathered."""
        self.exporter.stop()
        return [text.split("\n")[0].removeprefix("[trainmon] ") for text in self.bots.texts["wecom"]]

    def close(self):
        for process in self._started:
            with contextlib.suppress(psutil.Error):
                for each in (*process.children(recursive=True), process):
                    each.kill()
                if isinstance(process, psutil.Popen):
                    process.wait(10)


@pytest.fixture
def bots():
    with Bots() as started:
        yield started


@pytest.fixture
def host(bots, serve, tmp_path):
    if not sees_host_pids():
        pytest.skip("in a container, the driver's PIDs are not trusted")
    started = Host(tmp_path / "work", H100(tmp_path / "gpus"), bots, serve)
    yield started
    started.close()
