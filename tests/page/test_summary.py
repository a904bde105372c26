"""A summary's numbers, against what the job is known to have done."""

import time

from pytest import approx

from support.cluster import Job
from support.events import EventFile
from support.watch import Watch
from trainmon.model.push_protocol import End, Entry
from trainmon.monitor.run.pushers import HEARTBEAT_TIMEOUT
from trainmon.web.api.run_json import summary_json


def summary_of(job):
    return summary_json(job.monitor.view(job.name))


def test_every_second_is_booked_once_and_as_it_was_spent():
    job = Job(ranks=2)
    job.wait(39)
    job.train(101)
    for _ in range(20):  # each evaluation begins and ends between two pushes
        job.wait(3)
        job.push([Entry(job.step, job.now - 2, phase="eval"), Entry(job.step, job.now - 0.5)])
    job.train(1)
    job.wait(599)
    job.train(11)
    job.push(end=End("finished"))
    summary = summary_of(job)
    assert summary["seconds"] == approx({"starting": 40, "training": 141, "eval": 30, "stalled": 600})
    assert summary["duration"] == approx(811)


def test_the_weeks_between_attempts_are_not_its_duration_and_a_fresh_start_has_its_own_best():
    job = Job()
    for first, evaluated, best, duration in [(0, 0.1, 0.1, 10), (5, 0.2, 0.1, 20), (0, 0.7, 0.7, 10)]:
        job.step = first
        job.train(10, loss=1, eval_loss=evaluated)
        job.push(end=End("finished"))
        summary = summary_of(job)
        assert (summary["best_eval_loss"]["value"], summary["duration"]) == (best, duration)
        job.now += 21 * 86_400
        job.launch()


def test_the_silence_that_ends_a_run_is_not_training(tmp_path):
    watch = Watch(tmp_path, stall_after=1)
    start = time.time() - 0.9
    events = EventFile(tmp_path / "r", start)
    for step in range(5):
        events.log(step, start + step / 10, {"loss": 1})
    watch.poll()
    watch.wait(60)
    summary = summary_json(watch.monitor.view("r"))
    assert summary["outcome"] == "ended"
    assert sum(summary["seconds"].values()) <= summary["duration"] + 1e-6 < 30


def test_energy_is_that_of_its_gpus_until_it_dies():
    job = Job(ranks=2)
    for second in range(1000):
        job.silent = {0, 1} if second > 100 else set()  # and another job has its GPUs
        job.gpus = {rank: {"energy_millijoules": 10**9 + 300_000 * second} for rank in (0, 1)}
        job.train(1)
    assert job.run.resources.gpu_usage.joules == approx(2 * 300 * (100 + HEARTBEAT_TIMEOUT))
