"""What an exporter with no run costs, beside nvitop-exporter. It exits 1 if a target is missed.

python benchmarks/idle_cost.py

With no NVIDIA driver, it reads one stand-in GPU whose slow calls take as long as an H100's. The peer needs calls
that the stand-in lacks, so it is then left out.
"""

import ctypes
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.exporter import Exporter, free_port, request
from support.gpus import StandInGpus

INTERVAL, WARM_UP, MEASURED = 3, 8, 48  # These are seconds. The last holds two rounds of the slow calls.
MAX_MIB_ON_STAND_IN, MAX_RATIO = 56, 0.5
NVITOP_SHARE = 0.0037  # nvitop-exporter took this share of a core for one real H100, at the same interval.
# To learn its own address, the peer would open a socket to an outside one.
PEER = "from nvitop_exporter import cli; cli.get_ip_address = lambda: '127.0.0.1'; cli.main()"


def cpu_seconds(pid):
    """This clock counts nanoseconds, also of threads that have ended. psutil has only ticks of 10 ms."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def shares_of_a_core(pids):
    time.sleep(WARM_UP)
    before = [cpu_seconds(pid) for pid in pids]
    time.sleep(MEASURED)
    return [(cpu_seconds(pid) - start) / MEASURED for pid, start in zip(pids, before, strict=True)]


def mib(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


def on_the_stand_in(scratch):
    gpus = StandInGpus(Path(scratch, "gpus"), 1)
    gpus.charge_real_costs()
    exporter = Exporter(scratch, "--interval", INTERVAL, env=gpus.env)
    try:
        (share,) = shares_of_a_core([exporter.process.pid])
        exporter.scrape()
        resident = mib(exporter.process.pid)
    finally:
        exporter.stop()
    print(f"trainmon, on a stand-in: {share:.3%} of a core, {resident:.1f} MiB")
    return resident > MAX_MIB_ON_STAND_IN or share > MAX_RATIO * NVITOP_SHARE


def beside_the_peer(scratch):
    exporter, port = Exporter(scratch, "--interval", INTERVAL), free_port()
    options = ["--bind-address", "127.0.0.1", "--port", str(port), "--interval", str(INTERVAL)]
    peer = subprocess.Popen([sys.executable, "-c", PEER, *options])
    try:
        ours, theirs = shares_of_a_core([exporter.process.pid, peer.pid])
        assert "DCGM_FI_DEV_GPU_TEMP" in exporter.scrape()
        assert "gpu_temperature" in request(f"http://127.0.0.1:{port}/metrics")[1]
        print(f"nvitop-exporter: {theirs:.3%} of a core, {mib(peer.pid):.1f} MiB")
        print(
            f"trainmon: {ours:.3%} of a core ({ours / theirs:.2f} times that), {mib(exporter.process.pid):.1f} MiB"
        )
    finally:
        exporter.stop()
        peer.terminate()
        peer.wait()
    return ours > MAX_RATIO * theirs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit((beside_the_peer if shutil.which("nvidia-smi") else on_the_stand_in)(directory))
