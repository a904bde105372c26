"""The client and the memory guard on a real GPU."""

import math
import subprocess
import sys
import time

import pytest
import torch

import trainmon
from support.exporter import TRAINMON, wait_for
from support.pushes import api
from support.scripts import script, torchrun

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def hold(share):
    """A tensor that takes this share of what the job can have."""
    return torch.empty(
        int(share * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())),
        dtype=torch.uint8,
        device="cuda",
    )


def queue_work(seconds):
    """Many kernels of about 10 ms, since one long kernel can trip a driver's watchdog."""
    for _ in range(round(seconds * 100)):
        torch.cuda._sleep(2 * 10**7)


@pytest.fixture(autouse=True)
def empty_gpu():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.synchronize()


def test_log_waits_for_no_kernel_and_gives_the_allocator_and_the_uuid(exporter):
    with trainmon.init("r") as run:
        loss = torch.full((), 1.5, device="cuda", dtype=torch.bfloat16)
        run.log({"loss": loss * 1}, tokens=loss.count_nonzero())  # loading a kernel may wait
        queue_work(2.5)
        run.log({"loss": loss * 2}, tokens=loss.count_nonzero())
        assert not torch.cuda.current_stream().query()
        exporter.wait_value(3, "training_loss")
        assert exporter.value("training_tokens_total") == 2
        assert exporter.value("training_gpu_memory_reserved_bytes") == torch.cuda.memory_reserved()
        (joined,) = exporter.samples("training_run_gpu_info")
        assert exporter.value("trainmon_gpu_up", UUID=joined.labels["UUID"]) == 1


def test_finish_waits_for_the_values_of_a_gpu_that_is_behind(exporter):
    losses = [torch.tensor(1 / step, device="cuda") for step in range(1, 30)]
    with trainmon.init("r") as run:
        for step, loss in enumerate([*losses, torch.tensor(math.nan, device="cuda")], 1):
            queue_work(0.1)
            run.log({"loss": loss}, step)
    assert api(exporter, "run/points", name="r", tag="loss")["count"] == 30
    assert [each["kind"] for each in api(exporter, "run", name="r")["findings"]] == ["non_finite"]


def test_each_replay_of_a_graph_is_logged_exactly(exporter):
    count, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count += 1
    with trainmon.init("r") as run:
        for step in range(1, 501):
            graph.replay()
            run.log({"count": count}, step)
    assert api(exporter, "run/points", name="r", tag="count")["values"] == list(range(1, 501))


def test_resources_show_the_full_memory_before_an_oom(exporter, tmp_path):
    fill = """
        import time, torch
        kept = []
        for step in range(1, 200):
            kept.append(torch.empty(torch.cuda.mem_get_info()[1] // 100, dtype=torch.uint8, device="cuda"))
            print(f"step {step} loss {1 / step:.4f}")
            time.sleep(0.1)
    """
    subprocess.run(
        [*TRAINMON, "run", "--name", "r", "--", sys.executable, script(tmp_path, fill)], timeout=180
    )
    assert api(exporter, "run", name="r")["cause"] == "cuda_oom"
    assert max(share for gpu in api(exporter, "gpus", name="r").values() for share in gpu["memory"]) > 93


def test_cache_is_no_pressure_and_activations_are_cut():
    guard = trainmon.MemoryGuard(torch.nn.Linear(1, 1))
    hold(0.97)
    for activations, pieces in ((0.3, 1), (0.92, 2)):
        for _ in range(30):
            for _, share in guard.split(torch.ones(8, 1)):
                hold(activations * share)
            guard.step()
        assert guard.pieces == pieces


def test_a_leak_is_saved_and_stopped_before_it_runs_out():
    saves, kept = [], [hold(0.9)]
    guard = trainmon.MemoryGuard(save=lambda: saves.append(1))
    with pytest.raises(trainmon.GuardStop):
        for _ in range(100):
            kept.append(hold(0.001))
            guard.step()
    kept.clear()
    assert len(saves) == 2


def test_it_pauses_until_another_process_has_left(caplog):
    guard, kept = trainmon.MemoryGuard(save=lambda: None), hold(0.6)
    guard.step()
    other = """if True:
        import time, torch
        held = torch.empty(int(torch.cuda.mem_get_info()[0] * 0.97), dtype=torch.uint8, device=0)
        print(flush=True)
        time.sleep(10)
    """
    with subprocess.Popen([sys.executable, "-c", other], stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        wait_for(lambda: guard.step() or "Resumed." in caplog.text)
    del kept


@pytest.mark.parametrize(("gpu_seconds", "starved"), [(0.1, False), (0, True)])
def test_a_wait_for_data_counts_only_if_the_gpu_is_idle(serve, monkeypatch, gpu_seconds, starved):
    exporter = serve("--stall-after", 4)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    with trainmon.init("r") as run:
        for step, _ in enumerate(run.batches(time.sleep(0.05) for _ in range(150))):
            torch.cuda.synchronize()
            queue_work(gpu_seconds)
            run.log({"loss": torch.ones((), device="cuda")}, step)
        assert bool(exporter.value("training_findings_total", kind="data_wait")) == starved


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccls_flight_recorder_names_the_rank_that_skipped_a_collective(serve, monkeypatch, tmp_path):
    text = """
        import os, time, torch, torch.distributed as dist, trainmon
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        run, value = trainmon.init("r"), torch.ones(1, device="cuda")
        for step in range(9):
            time.sleep(999 if (step, rank) == (8, 1) else 0.1)
            dist.all_reduce(value)
            run.log({"loss": value.item()}, step)
    """
    exporter = serve("--stall-after", 4)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    job = subprocess.Popen(torchrun(script(tmp_path, text)))
    try:
        assert wait_for(lambda: "Rank 1 never called collective" in str(api(exporter, "runs")), timeout=120)
    finally:
        job.terminate()
        job.wait(60)
