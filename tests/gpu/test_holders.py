"""Who holds a GPU's memory, and which run that is."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.exporter import wait_for
from trainmon.model.gpu import Holder
from trainmon.sources.gpu import device
from trainmon.sources.host.namespace import sees_host_pids

MEMORY, PROCESSES = "trainmon_gpu_process_memory_bytes", "trainmon_gpu_processes"
TRAINER = "import sys, trainmon; trainmon.init(run='sft').log({'loss': 1}); sys.stdin.read()"


def test_memory_is_summed_without_pids_and_an_unknown_amount_is_absent(serve, gpus):
    gpus.set(0, processes=[(5_000_001, 300), (5_000_002, 40)], graphics_processes=[(5_000_002, 40)])
    gpus.set(1, processes=[(5_000_003, -1)])
    exporter = serve(env=gpus.env)

    exporter.wait_value(1, PROCESSES, gpu="1")
    assert exporter.value(PROCESSES, gpu="0") == 2
    assert [(each.labels, each.value) for each in exporter.samples(MEMORY)] == [
        ({"gpu": "0", "UUID": gpus.uuid(0)}, 340)
    ]


@pytest.mark.skipif(not sees_host_pids(), reason="in a container, the driver's PIDs are not trusted")
def test_a_run_is_joined_to_the_gpu_that_its_process_holds(serve, gpus):
    exporter = serve(env=gpus.env)
    command = [sys.executable, "-c", TRAINER, "--api-key=hush"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=os.environ | {"TRAINMON_URL": exporter.url}
    ) as job:
        gpus.set(1, processes=[(job.pid, 2**33)])

        exporter.wait_value(2**33, MEMORY, gpu="1", run="sft")
        assert exporter.samples(MEMORY)[0].labels["process"].startswith("python")
        joined = wait_for(lambda: exporter.samples("training_run_gpu_info", run="sft"))
        assert [each.labels["UUID"] for each in joined] == [gpus.uuid(1)]
        assert "hush" not in exporter.scrape()


def test_in_a_container_a_pid_names_nobody(monkeypatch):
    process = SimpleNamespace(pid=os.getpid(), gpuInstanceId=0, usedGpuMemory=7)
    for kind in ("compute", "graphics"):
        monkeypatch.setattr(device, f"_{kind}_processes", lambda _: [process])

    assert device.read_holders(["handle"], own_pids=False) == (Holder(None, None, 7),)


def test_a_list_that_an_early_535_driver_has_garbled_is_unknown(monkeypatch):
    processes = [SimpleNamespace(pid=pid, gpuInstanceId=0, usedGpuMemory=7) for pid in (1000, 0, 2**32 - 1)]
    for kind in ("compute", "graphics"):
        monkeypatch.setattr(device, f"_{kind}_processes", lambda _: processes)

    assert device.read_holders(["handle"], own_pids=True) is None
