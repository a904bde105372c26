"""Memory readings are scripted; tests/on_gpu has the real ones."""

import os
import random
import signal
import threading

import pytest
import torch

import trainmon
from support.exporter import wait_for
from trainmon import Memory, MemoryGuard
from trainmon.client.guard import guard as guard_module


def guarded(need, steps=100, outside=lambda: 0, model=None, rows=8, **settings):
    """`need` is of 100 in all, by step and pieces. Returns the guard, its saves and whether it stopped."""
    now, saves = [0], []

    def memory():
        return Memory(need(now[0], guard.pieces), 100 - outside(), outside())

    settings.setdefault("save", lambda: saves.append(now[0]))
    guard = MemoryGuard(model or torch.nn.Linear(1, 1), memory=memory, **settings)
    try:
        for now[0] in range(1, steps + 1):
            list(guard.split(torch.ones(rows, 1)))
            guard.step()
    except trainmon.GuardStop as stop:
        return guard, saves, stop.code
    return guard, saves, None


def said(caplog):
    return [record.getMessage() for record in caplog.records if "guard" in record.getMessage()]


def test_80_is_one_warning(caplog):
    guard, saves, stop = guarded(lambda step, pieces: 83)
    assert (guard.pieces, saves, stop, len(said(caplog))) == (1, [], None, 1)


def test_90_halves_the_micro_batch_until_there_is_room(caplog):
    guard, saves, _ = guarded(lambda step, pieces: 88 + 6 / pieces)
    assert (guard.pieces, saves) == (4, [])
    assert ["from 8 to 4" in said(caplog)[0], "from 4 to 2" in said(caplog)[1]] == [True, True]


def test_an_evaluations_peak_cuts_nothing():
    guard, saves, _ = guarded(lambda step, pieces: 97 if step % 20 == 0 else 60)
    assert (guard.pieces, saves) == (1, [])


@pytest.mark.parametrize("seed", range(10))
def test_a_job_flat_at_96_goes_on(seed):
    rng = random.Random(seed)
    guard, saves, stop = guarded(lambda step, pieces: rng.uniform(94.5, 97.5), steps=3000, rows=1)
    assert (guard.pieces, len(saves), stop) == (1, 1, None)


def test_a_cut_that_does_not_help_is_not_repeated():
    assert guarded(lambda step, pieces: 96)[0].pieces == 2


def test_a_growing_job_saves_and_stops_as_a_failure(exporter):
    with trainmon.init("r", total_steps=1000):
        _, saves, stop = guarded(lambda step, pieces: 70 + step / 10, steps=300)
    assert (stop, len(saves), 255 < saves[-1] < 290) == (trainmon.GUARD_EXIT_STATUS, 2, True), saves
    assert exporter.value("training_failure_info", cause="cuda_oom") == 1
    assert exporter.value("training_findings_total", kind="guard") == 4  # warn, cut, save, stop


@pytest.mark.parametrize("settings", [{"save": None}, {"save": lambda: 1 / 0}, {"stop": False}])
def test_it_never_stops_without_a_checkpoint_or_against_orders(settings):
    assert guarded(lambda step, pieces: 70 + step / 10, steps=300, **settings)[2] is None


def test_a_pause_lasts_while_another_process_holds_the_memory(exporter, monkeypatch, caplog):
    monkeypatch.setattr(guard_module, "PAUSE_POLL_SECONDS", 0.05)
    other = [0]

    def need(step, pieces):
        if step == 21 and not left.is_alive():
            other[0] = 28
            left.start()
        return 70

    def leave():
        exporter.wait_value(1, "training_run_state", state="paused")
        other[0] = 0

    left = threading.Thread(target=leave)
    with trainmon.init("r"):
        guard, saves, stop = guarded(need, outside=lambda: other[0], pause_seconds=40)
    assert (guard.pieces, saves, stop) == (1, [25], None)
    assert said(caplog)[-1].endswith("Resumed.")


def test_a_pause_is_bounded(caplog):
    readings = iter(range(10_000))
    _, saves, stop = guarded(
        lambda *_: 70, outside=lambda: 28 * (next(readings) > 20), pause_seconds=0.05, rows=1
    )
    assert (len(saves), stop, said(caplog)[-1].endswith("Resumed anyway.")) == (1, None, True)


def test_always_pause_waits_for_a_signal(caplog):
    threading.Thread(
        target=lambda: wait_for(lambda: "USR1" in caplog.text) and os.kill(os.getpid(), signal.SIGUSR1)
    ).start()
    _, saves, _ = guarded(lambda *_: 96, always_pause=True)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert saves == [5]


@pytest.mark.parametrize(
    ("model", "rows", "reason"), [(torch.nn.BatchNorm1d(1), 8, "BatchNorm"), (None, 1, "unsplittable")]
)
def test_an_unsafe_cut_is_refused_with_its_reason(caplog, model, rows, reason):
    assert guarded(lambda *_: 92, model=model, rows=rows)[0].pieces == 1
    assert reason in said(caplog)[0]


def test_a_failing_reading_is_one_warning(caplog):
    assert guarded(lambda *_: 1 / 0)[1:] == ([], None)
    assert len(caplog.records) == 1


@pytest.mark.parametrize("pieces", [2, 4, 16])
def test_pieces_of_uneven_lengths_give_the_whole_gradient(pieces):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20)).double()
    inputs, labels = torch.randint(20, (2, 7, 30))
    for row, length in enumerate([0, 2, 30, 5, 17, 1, 9]):
        labels[row, length:] = -100

    def gradient(guard):
        model.zero_grad()
        for piece, share in guard.split(
            {"x": inputs, "labels": labels, "names": list("abcdefg"), "scale": 1}
        ):
            assert len(piece["names"]) == len(piece["x"])
            (torch.nn.functional.cross_entropy(model(piece["x"]).mT, piece["labels"]) * share).backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    guard = MemoryGuard(model)
    whole = gradient(guard)
    guard.pieces = pieces
    torch.testing.assert_close(gradient(guard), whole, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("backends", "in_use", "device"),
    [
        ("cpu:gloo,cuda:nccl", [3], "cpu"),
        ("cuda:nccl", [3], "cuda:3"),
        ("cuda:nccl", [0, 3], "cuda"),
        ("npu:hccl", [], "npu"),
    ],
)
def test_ranks_agree_on_a_device_that_their_backend_takes(monkeypatch, backends, in_use, device):
    monkeypatch.setattr(guard_module, "devices_in_use", lambda: in_use)
    assert guard_module._device(backends) == device
