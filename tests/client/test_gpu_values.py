"""Values that lie on a GPU. CPU tensors go through the slots that a GPU writes, and the test plays the late GPU."""

import math
import struct
import threading
import time

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trainmon
from support.pushes import api
from trainmon.client import sender, values


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    values.pinned_slots.cache_clear()


class Operations(TorchDispatchMode):
    """It counts those that would be a kernel or a copy. A `late` copy waits in `owed`."""

    def __init__(self, late=False):
        super().__init__()
        self.late, self.names, self.owed = late, [], []

    def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
        if not function.is_view:
            self.names.append(function.__name__)
        if self.late and function is torch.ops.aten.copy_.default:
            self.owed.append(arguments[:2])
            return arguments[0]
        return function(*arguments, **keywords or {})

    def catch_up(self, pause=0):
        for target, source in self.owed:
            time.sleep(pause)
            target.copy_(source)


@pytest.mark.parametrize("count", [1, 5, 200])
@pytest.mark.parametrize(("dtype", "operations"), [(torch.float32, 2), (torch.bfloat16, 3)])
def test_any_number_of_values_costs_the_same_operations(count, dtype, operations):
    tensors = {
        f"v{index}": torch.tensor(index / 4, requires_grad=True).to(dtype) * 1 for index in range(count)
    }
    rings = [values.pinned_slots(each) for each in (torch.float32, torch.float64)]
    with Operations() as seen:
        taken = values.take_all({"nested": tensors})
    assert len(seen.names) == operations and not any(each.tensor.requires_grad for each in rings)
    assert {tag: float(each) for tag, each in taken.items()} == {f"nested/v{n}": n / 4 for n in range(count)}


def test_values_are_exact_across_types_and_against_a_replay_that_overwrites_them():
    static = {
        "loss": torch.tensor(0.1, dtype=torch.bfloat16),
        "norm": torch.tensor(0.1),
        "tokens": torch.tensor(2**40 + 1),
        "ok": torch.tensor(True),
    }
    expected = {tag: float(each) for tag, each in static.items()}
    taken = values.take_all(static)
    for each in static.values():
        each.zero_()
    assert {tag: float(each) for tag, each in taken.items()} == expected
    assert all(
        map(math.isnan, (*struct.unpack("f", values.UNWRITTEN), *struct.unpack("d", values.UNWRITTEN * 2)))
    )


def test_slots_are_used_again_only_once_they_are_written_and_read(monkeypatch):
    monkeypatch.setattr(values, "SLOTS", 8)
    four = dict.fromkeys("abcd", torch.tensor(1.0))
    with Operations(late=True) as gpu:
        values.take_all(four)  # It is dropped while the GPU still owes it.
    kept = values.take_all(four)
    assert (values.take_all(four), values.take_all(four)) == ({}, {})
    gpu.catch_up()
    del kept
    assert all(len(values.take_all(four)) == 4 for _ in range(10))


def test_finish_waits_for_a_gpu_that_is_far_behind(exporter):
    run = trainmon.init("r", total_steps=30)
    with Operations(late=True) as gpu:
        for step in range(1, 31):
            run.log({"loss": torch.tensor(1 / step if step < 30 else math.nan)}, step)
    threading.Thread(target=gpu.catch_up, args=(0.1,)).start()
    run.finish()
    assert api(exporter, "run/points", name="r", tag="loss")["count"] == 30
    assert [each["kind"] for each in api(exporter, "run", name="r")["findings"]] == ["non_finite"]


@pytest.mark.parametrize(("exit_code", "state"), [(0, "finished"), (1, "failed")])
def test_a_stuck_gpu_costs_only_its_own_values(exporter, monkeypatch, exit_code, state):
    monkeypatch.setattr(sender, "ARRIVAL_SECONDS", 1000 if exit_code else 0.3)
    run = trainmon.init("r")
    with Operations(late=True):
        run.log({"loss": torch.tensor(1.0), "lr": 0.5}, 7)
    run.finish(exit_code)
    found = api(exporter, "run", name="r")
    assert (found["state"], found["step"], found["scalar_tags"], found["findings"][exit_code:]) == (
        state,
        7,
        ["lr"],
        [],
    )
