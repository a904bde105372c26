import os
import subprocess
import sys
import time

import psutil
import pytest

from support.exporter import wait_for
from trainmon.detect.hangs import BUSY_CORES
from trainmon.model.host import ProbeTargets, ProcessRef, Space
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.host.processes import ActivityMeter, ProcessSource
from trainmon.sources.host.space import within_cgroup

MIB = 2**20
# 100 MiB that three forked workers share with their parent, and 20 MiB of its own in each.
TRAINER = """
import os, sys, trainmon
shared = bytearray(b"x") * 100 * 2**20
for _ in range(3):
    if os.fork() == 0:
        own = bytearray(b"y") * 20 * 2**20
        open("/dev/zero", "rb").read(50 * 2**20)
        os.write(1, b".")
        os.read(0, 1)
        os._exit(0)
run = trainmon.init(run="tree")
run.log({"loss": 1})
os.read(0, 1)
"""


def test_a_runs_whole_tree_is_measured_and_shared_pages_count_once(serve, tmp_path):
    exporter = serve()
    env = os.environ | {"TRAINMON_URL": exporter.url}
    command = [sys.executable, "-c", TRAINER]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, cwd=tmp_path
    ) as job:
        job.stdout.read(3)
        wait_for(lambda: (exporter.value("training_read_bytes_total", run="tree") or 0) > 150 * MIB)
        wait_for(lambda: 160 * MIB < exporter.value("training_host_memory_bytes") < 220 * MIB)
        disk = os.statvfs(tmp_path)
        exporter.wait_value(disk.f_blocks * disk.f_frsize, "training_disk_size_bytes", run="tree")
        assert (
            0
            < exporter.value("trainmon_host_memory_available_bytes")
            <= exporter.value("trainmon_host_memory_limit_bytes")
        )
        assert exporter.value("trainmon_shm_size_bytes") > 0
    exporter.wait_value(None, "training_host_memory_bytes")


def test_a_pid_is_believed_only_in_its_own_namespace(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        ours, from_a_file = (
            ProcessRef(child.pid, pid_space()),
            ProcessRef(child.pid, alive_at=time.time() + 5),
        )
        doubtful = (ProcessRef(child.pid, "another/1"), ProcessRef(child.pid, alive_at=time.time() - 600))
        source = ProcessSource(lambda: {"r": ProbeTargets((ours, from_a_file, *doubtful), ())})
        assert set(next(source.poll()).processes) == {ours, from_a_file}
        monkeypatch.setattr("trainmon.sources.host.processes.sees_host_pids", lambda: False)
        contained = next(
            ProcessSource(lambda: {"r": ProbeTargets((from_a_file,), ())}, own_container=True).poll()
        )
        assert (contained.processes, contained.shared_memory) == ({}, None)
        child.communicate(b"\n")
    assert [state.status for state in next(source.poll()).processes.values()] == ["gone", "gone"]


@pytest.mark.parametrize(
    "files",
    [
        {
            "job/memory.max": "1000",
            "job/memory.current": "900",
            "job/memory.stat": "active_file 50\ninactive_file 150",
        }
        | {"job/step/memory.max": "max", "job/step/memory.current": "1", "job/step/memory.stat": ""},
        {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "900"}
        | {"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200"},
    ],
)
def test_available_memory_is_within_the_cgroups_limit_and_counts_cache_as_free(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert within_cgroup(Space(5000, 8000), "/job/step", tmp_path) == Space(300, 1000)
    assert within_cgroup(Space(100, 8000), "/job/step", tmp_path) == Space(100, 1000)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel counts no waits")
def test_a_process_that_waits_for_a_core_is_busy_and_a_sleeping_one_is_not():
    endless = ["sh", "-c", "while :; do :; done"]
    started = _, starved, sleeping = [*map(psutil.Popen, (endless, endless, ["sleep", "100"]))]
    try:
        for each in started:
            each.cpu_affinity([min(os.sched_getaffinity(0))])
        starved.nice(14)  # It gets a twentieth of the core.
        meters = {each.pid: ActivityMeter() for each in (starved, sleeping)}

        def busy():
            time.sleep(0.2)
            found = ((pid, meter.measure(frozenset([pid]))) for pid, meter in meters.items())
            return [pid for pid, activity in found if activity and activity.cores > BUSY_CORES]

        wait_for(lambda: busy() == [starved.pid])
    finally:
        for each in started:
            each.kill()
            each.wait()
