"""Who holds a GPU's memory, and which run that is."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from support.exporter import Exporter, trainmon, wait_for
from trainmon.model.gpu import Gpu, GpuReading, GpuSnapshot, Holder
from trainmon.monitor.cards import Cards
from trainmon.sources.gpu import holders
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
        monkeypatch.setattr(holders, f"_{kind}_processes", lambda _: [process])

    assert holders.Holders(own_pids=False).read(["handle"], whole=True, contested=False) == (
        Holder(None, None, 7),
    )


def test_a_list_that_an_early_535_driver_has_garbled_is_unknown(monkeypatch):
    processes = [SimpleNamespace(pid=pid, gpuInstanceId=0, usedGpuMemory=7) for pid in (1000, 0, 2**32 - 1)]
    for kind in ("compute", "graphics"):
        monkeypatch.setattr(holders, f"_{kind}_processes", lambda _: processes)

    assert holders.Holders(own_pids=True).read(["handle"], whole=True, contested=False) is None


def test_sharers_split_the_time_and_a_desktop_gets_none():
    gpu, cards = Gpu(0, "GPU-0", None, None), Cards()

    def read(seconds, percent, alice=None, bob=None):
        found = [Holder(1, "a", 1, "alice", utilization=alice), Holder(2, "a", 1, "alice", utilization=alice)]
        found += [Holder(3, "b", 1, "bob", utilization=bob), Holder(4, "Xorg", 1, "gdm", computes=False)]
        cards.take_snapshot(GpuSnapshot("", {gpu: GpuReading(percent)}, {gpu.uuid: found}), seconds, 0)

    read(2, 90)
    read(20, 0)
    read(200, 90, alice=(45, 9), bob=(0, 0))
    read(2000, None)
    assert {key[1:]: seconds for key, seconds in cards.user_seconds.items()} == {
        ("alice", "busy"): 101,
        ("alice", "idle"): 10,
        ("bob", "busy"): 1,
        ("bob", "idle"): 110,
    }


def test_holders_and_hours_are_shown_and_outlast_the_exporter(watching, card, jobs):
    exporter, user, seconds = watching(), psutil.Process().username(), "trainmon_gpu_user_seconds_total"
    pid = jobs.start("sft", "client")
    card.set(0, processes=[(pid, 2**33)], utilization=90, used_mib=8200)
    wait_for(lambda: (exporter.value(seconds, gpu="0", user=user, activity="busy") or 0) > 1)
    assert exporter.value(MEMORY, run="sft", user=user) == 2**33 and exporter.value(PROCESSES, user=user) == 1
    assert exporter.value("training_run_info", user=user) == 1
    card.set(0, utilization=0)
    wait_for(lambda: exporter.value(seconds, activity="idle") > 1)

    options = ["--url", exporter.url, "--data-dir", exporter.directory / "data"]
    held, free = (line.split() for line in trainmon("gpus", *options).stdout.splitlines()[1:])
    assert held[-6:] == [user, str(pid), psutil.Process(pid).name(), "8.0", "GiB", "sft"] and "free" in free
    card.set(0, processes=[])
    wait_for(lambda: not exporter.samples(PROCESSES))
    counted = {f"{each.labels['activity']}_hours": each.value / 3600 for each in exporter.samples(seconds)}
    for _ in ("from the exporter", "from its history"):
        (hours,) = json.loads(trainmon("gpus", "--since=7d", "--json", *options).stdout)["users"]
        assert hours.pop("user") == user and hours == pytest.approx(counted, rel=0.01)
        exporter.stop()
    assert trainmon("gpus", "--since=7d", "--data-dir", exporter.directory / "none").returncode == 2


def test_slow_calls_are_rare_and_constants_are_read_once(serve, card, tmp_path):
    serve(env=card.env)
    wait_for(lambda: card.calls()["utilization"] > 80)
    calls = card.calls()
    (counters := tmp_path / "counters.csv").write_text("DCGM_FI_DEV_SLOWDOWN_TEMP, gauge, A constant")
    serve("-f", counters, env=card.env).wait_value(89, "DCGM_FI_DEV_SLOWDOWN_TEMP", gpu="1")
    wait_for(lambda: card.calls()["utilization"] > calls["utilization"] + 60)
    assert card.calls()["slowdown_temperature"] == 2 and calls["process_utilization"] == 0
    for name in ("energy_millijoules", "profiling", "margin", "fields", "licensable", "mig_mode"):
        assert 2 < calls[name] <= calls["utilization"] / 4, name


def test_an_exporter_with_no_run_loads_no_library_that_only_runs_need(tmp_path, gpus):
    (logs := tmp_path / "logs").mkdir()
    exporter = Exporter(tmp_path, "--logdir", logs, env=gpus.env)
    try:
        exporter.wait_value(1, "trainmon_gpu_up", gpu="0")
        exporter.wait_value(1, "trainmon_source_up", source="logdir")
        loaded = Path(f"/proc/{exporter.process.pid}/maps").read_text()
    finally:
        exporter.stop()
    assert [name for name in ("nvidia-ml", "/numpy", "/yaml", "/google/_upb") if name in loaded] == [
        "nvidia-ml"
    ]
