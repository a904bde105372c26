"""The client takes nothing from the job: no exception, no loss, and no unbounded memory."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

import trainmon
from support.scripts import python, script, torchrun
from trainmon.client import allocator, buffer, exporter_client
from trainmon.client.buffer import Call
from trainmon.client.hf_steps import Steps

GIB = 2**30


class Preempted(Exception):
    pass


class Handler:
    def __call__(self, *_):
        raise Preempted

    method = __call__


class Interrupted(dict):
    """A signal arrives while trainmon reads this."""

    ndim, shape = 0, ()

    def item(self, *_):
        signal.raise_signal(signal.SIGUSR2)

    __float__ = detach = get = item


@pytest.mark.parametrize("handler", [Handler(), Handler().method, partial(Handler.method, None)])
def test_what_a_signal_handler_raises_reaches_the_job(exporter, handler):
    arguments = SimpleNamespace(
        train_batch_size=1,
        logging_nan_inf_filter=True,
        device=torch.device("cpu"),
        gradient_accumulation_steps=1,
        world_size=1,
    )
    steps, value = Steps(SimpleNamespace(args=arguments)), Interrupted()
    guard = partial(trainmon.MemoryGuard, every=1, cut_at=None)
    before = signal.signal(signal.SIGUSR2, handler)
    try:
        with trainmon.init("r") as run:
            for call in (
                lambda: steps.add_loss(value),
                lambda: steps.count(value),
                lambda: run.log(samples=value),
                lambda: guard(memory=value.item).step(),
                lambda: [
                    each.step()
                    for each in [guard(save=value.item, memory=lambda: trainmon.Memory(97, 100))] * 9
                ],
            ):
                with pytest.raises(Preempted):
                    call()
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_the_loss_is_kept_among_thousands_of_values(exporter):
    with trainmon.init("r") as run:
        for loss in (2.0, float("nan")):
            run.log({f"layer{number}/norm": 1.0 for number in range(5000)} | {"train/total_loss": loss})
    assert exporter.value("training_findings_total", kind="non_finite") == 1


def test_calls_that_nobody_takes_are_bounded_in_bytes():
    waiting = buffer.Inbox()
    tracemalloc.start()
    for step in range(1000):
        waiting.add(
            Call(step, 0.0, {f"tag{number}": step + number / 2 for number in range(1000)}, "", (None, None))
        )
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    steps = [call.step for call in waiting.drain()]
    assert held < 1.2 * buffer.MAX_BYTES
    assert (steps, waiting.waiting()) == (list(range(waiting.dropped, 1000)), [])


def test_a_server_that_drips_its_answer_is_given_up(monkeypatch):
    monkeypatch.setattr(exporter_client, "TIMEOUT", 0.5)

    def drip():
        with contextlib.suppress(OSError), server.accept()[0] as peer:
            peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n")
            while peer.send(b" "):
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=drip, daemon=True).start()
        with pytest.raises(TimeoutError):
            exporter_client.ExporterClient(f"127.0.0.1:{server.getsockname()[1]}").push(b"{}")


def test_forked_workers_warn_once_between_them(tmp_path):
    text = """
        import os, trainmon
        run = trainmon.init()
        for epoch in range(3):
            if os.fork() == 0:
                run.log({"x": 1})
                os._exit(0)
            os.wait()
    """
    assert python(script(tmp_path, text)).stderr.count("forked child") == 1


def stand_in_cuda(monkeypatch, *, counted, free, integrated=False):
    stats = dict.fromkeys(
        ("reserved_bytes.all.current", "allocated_bytes.all.current", "allocated_bytes.all.peak"), counted
    )
    cuda = SimpleNamespace(
        memory_stats=lambda _: stats | {"num_alloc_retries": 0, "num_ooms": 0},
        mem_get_info=lambda _: (free, 80 * GIB),
        get_device_properties=lambda _: SimpleNamespace(is_integrated=integrated),
    )
    monkeypatch.setattr(allocator, "_cuda", lambda: cuda)


def test_memory_that_a_sleeping_vllm_has_freed_gives_no_reading_even_when_it_wakes(monkeypatch):
    monkeypatch.setattr(allocator, "_untrusted", set())
    stand_in_cuda(monkeypatch, counted=40 * GIB, free=39 * GIB)
    assert allocator.read_allocator(0)[0].capacity == 79 * GIB
    stand_in_cuda(monkeypatch, counted=78 * GIB, free=41 * GIB)
    assert allocator.read_allocator(0) is None
    stand_in_cuda(monkeypatch, counted=78 * GIB, free=GIB)
    assert allocator.read_allocator(0) is None
    monkeypatch.setitem(
        sys.modules,
        "vllm.device_allocator.cumem",
        SimpleNamespace(CuMemAllocator=SimpleNamespace(instance=1)),
    )
    assert allocator.read_allocator(1) is None


def test_the_page_cache_of_unified_memory_is_no_other_process(monkeypatch):
    stand_in_cuda(monkeypatch, counted=30 * GIB, free=GIB, integrated=True)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=45 * GIB))
    counts, outside = allocator.read_allocator(0)
    assert (counts.capacity, outside) == (75 * GIB, 5 * GIB)


@pytest.mark.parametrize(
    "collective", [True, False], ids=["the save is a collective", "each rank saves alone"]
)
def test_a_save_that_fails_on_one_rank_leaves_none_in_another_collective(tmp_path, collective):
    text = f"""
        import torch, torch.distributed as dist, trainmon
        from trainmon.client.guard import guard as module
        module.PEER_SAVE_SECONDS = 1 if {collective} else 120
        dist.init_process_group("gloo")
        def save():
            if dist.get_rank() == 0:
                raise MemoryError("the save needs room")
            if {collective}:
                dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.zeros(1))
        guard = trainmon.MemoryGuard(save=save, memory=lambda: trainmon.Memory(96, 100))
        for step in range(20):
            guard.step()
        dist.destroy_process_group()
    """
    done = subprocess.run(torchrun(script(tmp_path, text)), capture_output=True, text=True, timeout=120)
    assert (done.returncode != 0, "MemoryError: the save needs room" in done.stderr) == (
        collective,
        collective,
    )
