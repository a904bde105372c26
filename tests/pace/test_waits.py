"""Waiting, speed and the account of a run's time, on a simulated clock with made-up GPU readings."""

import pickle
import sys
import threading
import time
import types

import pytest

import trainmon
from support.cluster import Job
from support.watch import Watch
from trainmon.client import stack_location
from trainmon.detect.collectives import judge_collectives
from trainmon.detect.waiting import Circumstances, DataWait, RankPace
from trainmon.model.host import TreeUsage
from trainmon.model.push_protocol import Allocator, Collective, End
from trainmon.monitor.run.view import RunView

ON_GPU = Allocator(1, 1, 1, 9)


def gpu(utilization, clock=1900):
    return {"utilization_percent": utilization, "power_watts": 400, "sm_clock_mhz": clock}


def train(job, steps, wait=0.0, seconds=1):
    for _ in range(steps):
        for details in job.details:
            details["data_wait"] = details.get("data_wait", 0) + wait
        job.train(1, seconds)


@pytest.mark.parametrize(
    ("utilization", "message"), [(97, None), (55, "It waits for data for 45% of each step.")]
)
def test_waiting_that_the_gpu_hides_is_no_finding(utilization, message):
    job = Job(total=36_000)
    job.gpus, job.details[0]["memory"] = {0: gpu(utilization)}, ON_GPU
    train(job, 200, wait=0.6)
    assert [each["message"].partition(" That will cost 4.5 h")[0] for each in job.findings] == [
        message
    ] * bool(message)


def test_the_finding_clears_when_the_data_comes():
    job = Job()
    train(job, 200, wait=0.6)
    train(job, 200)
    found = job.finding("data_wait")
    assert (found["active"], found["message"]) == (False, "It waits for data for 60% of each step.")


@pytest.mark.parametrize(("kind", "waits"), [("data_wait", (0.6, 0.6)), ("straggler", (0, 0.6))])
def test_a_wait_that_begins_mid_run_gets_its_whole_share_and_a_current_cost(kind, waits):
    job = Job(ranks=2, total=1100)
    train(job, 200)
    for step in range(900):
        for details, wait in zip(job.details, waits, strict=True):
            details["data_wait"] += wait
        job.train(1)
        if step == 299:
            assert "60% of each step" in (message := job.finding(kind)["message"])
            assert message.endswith("That will cost 6 min of the 10 min that are left.")
    assert "cost" not in job.finding(kind)["message"] and len(job.findings) == 1


@pytest.mark.parametrize(
    ("odd", "words"),
    [(gpu(99, 1100), "its GPU runs at 1100 MHz, and theirs at 1900"), (gpu(60, 1100), "on the host")],
)
def test_gpu_readings_name_the_straggler_and_its_reason(odd, words):
    job = Job(ranks=4)
    job.gpus = dict.fromkeys(range(4), gpu(99)) | {2: odd}
    train(job, 200)
    assert "wait for rank 2" in (message := job.finding("straggler")["message"]) and words in message


@pytest.mark.parametrize(("cores", "found"), [(4.0, ["its loader's workers are always busy."]), (0.5, [])])
def test_with_no_timings_it_says_likely(cores, found):
    job = Job()
    job.gpus = {0: gpu(30)}
    for _ in range(8):
        job.train(100)
        job.host(
            "running",
            trees={"job": TreeUsage(job.now, frozenset(range(5)), 1, 1, 1, 1, None, cores * job.step)},
        )
    assert [
        each["message"].removeprefix("It is likely waiting for data: its GPUs are 30% busy, and ")
        for each in job.findings
    ] == found


def test_logged_timings_and_a_logged_mfu_are_used(tmp_path):
    line = "Iter(train) [{}/900]  time: 0.50  data_time: 0.30  mfu: 21.5  loss: 1.5\n"
    (tmp_path / "train.log").write_text("".join(map(line.format, range(1, 40))))
    watch = Watch(tmp_path)
    watch.wait(1)
    assert (watch.run["metrics"]["mfu"], watch.series("training_data_wait_ratio")) == (
        21.5,
        {("train",): 0.6},
    )
    assert [each["kind"] for each in watch.run["findings"]] == ["data_wait"]


def test_the_account_adds_up_over_a_stall_a_crash_and_a_resume():
    job = Job(total=1000)
    job.gpus = {0: gpu(0)}
    job.train(1, 50)
    train(job, 299, wait=0.25)
    job.phase("checkpoint")
    job.wait(30)
    job.phase("")
    job.wait(200)
    train(job, 100, wait=0.25)
    job.push(end=End("failed"))
    job.now += 500
    job.step, job.details[0]["data_wait"] = 300, 0
    job.launch()
    train(job, 301, wait=0.25)
    job.push(end=End("finished"))
    summary = RunView(job.run).summary
    expected = {
        "starting": 51,
        "training": 450,
        "data_wait": 150,
        "checkpoint": 30,
        "stalled": 200,
        "redone": 100,
    }
    assert summary.account == pytest.approx(expected | {"between_attempts": 500}, abs=12)
    assert sum(summary.account.values()) == pytest.approx(job.now - job.run.lifecycle.began)
    assert (summary.goodput, summary.lost_gpu_hours) == pytest.approx((0.3, 0.125), abs=0.01)


@pytest.mark.parametrize(("script", "found"), [("same", 1), ("other", 0)])
def test_an_earlier_run_that_was_faster_is_named_with_what_differs(script, found):
    first = Job(name="monday")
    first.details[0].update(script="same", setup={"torch": "2.12"})
    first.train(200)
    first.push(end=End("finished"))
    second = Job(name="tuesday", monitor=first.monitor)
    second.run.lifecycle.began += 1000
    second.details[0].update(script=script, setup={"torch": "2.13"})
    second.train(200, seconds=2)
    words = "2 times as long as in monday, an earlier run of the same script and settings."
    words += " What differs: torch is 2.13, and was 2.12."
    assert [words in each["message"] for each in second.findings] == [True] * found


@pytest.mark.parametrize(
    ("world", "words"), [(2, "suspect the network or a GPU"), (4, "Rank 0, 1 waits in collective 7")]
)
def test_only_an_exporter_that_sees_all_ranks_blames_the_network(world, words):
    called = dict.fromkeys(range(2), (Collective("0", 7, "all_reduce", "Float[3]", True),))
    assert words in judge_collectives(called, {}, world).message.en


def test_the_parts_of_a_coalesced_collective_are_not_taken_for_a_hang():
    part, closing = (Collective("0", 7, "all_gather", "Float[3]", pending) for pending in (True, False))
    called = dict.fromkeys(range(2), (part, part, closing))
    assert judge_collectives(called, {}, 2).message.en == "No rank is in a collective."


def test_a_recorder_that_blocks_or_has_changed_costs_only_its_sign(monkeypatch):
    gate = threading.Event()
    dumps = types.SimpleNamespace(_dump_fr_trace_json=lambda: gate.wait() and b'{"entries": [{"new": 1}]}')
    monkeypatch.setitem(
        sys.modules, "torch", types.SimpleNamespace(_C=types.SimpleNamespace(_distributed_c10d=dumps))
    )
    monkeypatch.setattr(stack_location, "distributed", lambda: True)
    reading = stack_location.Reading()
    (thread,) = (each for each in threading.enumerate() if each.name == "trainmon-recorder")
    gate.set()
    thread.join()
    assert reading.collectives is None


def test_timed_batches_stand_in_for_the_loader(exporter):
    class Loader(list):
        num_workers = 3

    def slow():
        time.sleep(0.05)
        yield 1
        raise KeyError("the user's own")

    with trainmon.init("r") as run:
        batches = run.batches(Loader([1, 2]))
        assert (len(batches), [*batches, *batches], batches.num_workers, next(batches)) == (
            2,
            [1, 2, 1, 2],
            3,
            1,
        )
        with run.phase("eval"), pytest.raises(KeyError):
            list(run.batches(slow()))
        assert run._waited < 0.05
        assert next(iter(run.batches(slow()))) == 1 and run._waited >= 0.05
        assert list(pickle.loads(pickle.dumps(run)).batches("ab")) == ["a", "b"]


def test_advice_on_workers_names_the_training_loader():
    """MMEngine sorts its settings, so the test set's loader comes first."""
    settings = {"test_dataloader.num_workers": 2, "train_dataloader.num_workers": 0}
    wait = DataWait()
    wait.judge([RankPace(0, data_wait=0.6)], Circumstances(10, None, settings, 8))
    assert wait.finding.advice[0].en.startswith("train_dataloader.num_workers is 0,")
