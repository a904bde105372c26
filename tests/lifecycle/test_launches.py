"""Launches that are hard to tell apart, on a made-up clock."""

import asyncio
import sqlite3
import time

import pytest

from support.cluster import START, Job
from support.events import EventFile
from support.watch import Watch
from trainmon.model.logs import RunFiles
from trainmon.model.push_protocol import End, Entry, Push
from trainmon.model.run_status import Notes
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.storage import reads, writes
from trainmon.storage.recorder import Retention, recording

OOM = "Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def shown(monitor):
    return {run.name: (run.state, run.attempt, run.status().step) for run in monitor.views()}


def launch(job, steps, end=None):
    job.now += 1
    job.launch()
    for step in steps:
        job.now += 1
        job.push([Entry(step, job.now, {"loss": 1.0})])
    job.push(end=end)


@pytest.mark.parametrize(
    ("first", "second", "resumes"),
    [
        ([10, 20, 30, 40], [50, 100], False),
        ([14, 40, 70, 5000], [23, 35], False),
        ([10, 20, 30, 40], [50, 60], True),
        ([10, 20, 5000], [510, 520], True),
        ([1000, 1001, 1500], [1501, 1502], True),
    ],
)
def test_a_resume_is_told_from_a_start_by_its_first_two_steps(first, second, resumes):
    job = Job()
    job.push([Entry(step, job.now, {"loss": 1.0}) for step in first], end=End("finished"))
    launch(job, second)
    assert [*shown(job.monitor)] == (["job"] if resumes else ["job~1", "job"])


def test_a_launch_from_the_checkpoint_of_a_live_job_takes_nothing_from_it():
    job = Job()
    job.train(10)
    job.monitor.ingest_push(
        Push("job", "b", job.now, job.now, entries=[Entry(6, job.now), Entry(7, job.now)]), job.now
    )
    job.train(2)
    assert shown(job.monitor) == {"job~1": ("running", 1, 12), "job": ("running", 1, 7)}


def test_a_job_with_no_parent_does_not_join_a_launcher_on_its_host():
    monitor = Monitor(Options(), START)
    monitor.ingest_push(Push("x", "l", START, START, launcher=True, host="h"), START)
    monitor.ingest_push(Push("x", "c", START + 1, START + 1, host="h", end=End("failed")), START + 1)
    monitor.ingest_push(
        Push("x", "l", START, START + 2, launcher=True, host="h", end=End("finished")), START + 2
    )
    assert shown(monitor) == {"x~1": ("finished", 1, None), "x": ("failed", 1, None)}


def test_a_crash_before_the_job_has_named_itself_stays_in_its_run():
    monitor = Monitor(Options(), START)
    monitor.ingest_push(Push("train", "1", START, START, launcher=True, end=End("failed", OOM)), START)
    monitor.ingest_push(Push("train", "2", START + 60, START + 60, launcher=True), START + 60)
    monitor.ingest_push(Push("own", "c", START + 61, START + 61, parent="2"), START + 61)
    assert shown(monitor) == {"own": ("running", 2, None)}
    assert (monitor.view("own").finding_counts["failure"], monitor.view("own").alerting.last_raised) == (
        1,
        {},
    )


def first_job(directory, start, summary=True):
    events = EventFile(directory / "out", start).text("args", '{"max_steps": 100}', start)
    for step in range(10, 101, 10):
        events.log(step, start + step / 10, {"train/loss": 0.5, "eval/loss": 0.4})
    if summary:
        events.log(100, start + 11, {"train/train_runtime": 1, "train/train_loss": 0.7})
    return Watch(directory)


@pytest.mark.parametrize("summary", [True, False], ids=["finished", "at its total"])
@pytest.mark.parametrize("settings", [True, False], ids=["settings first", "an evaluation first"])
@pytest.mark.parametrize("steps", [(10, 20), (50, 60)], ids=["afresh", "resumed"])
def test_a_launch_in_files_is_judged_however_its_first_records_arrive(tmp_path, summary, settings, steps):
    now = time.time()
    watch = first_job(tmp_path, now - 60, summary)
    events = EventFile(tmp_path / "out", now - 9, pid=2)
    if settings:
        events.text("args", '{"max_steps": 100}', now - 9)
    for step, tag in [(0, "eval/loss"), *((step, "train/loss") for step in steps)]:
        events.log(step, now - 8 + step / 10, {tag: 9})
        watch.poll()
    runs = {
        name: (run["attempt"], run["step"], run["metrics"]["best_eval_loss"])
        for name, run in watch.runs.items()
    }
    best = pytest.approx(0.4)
    assert runs == ({"out": (2, 60, best)} if steps[0] > 10 else {"out~1": (1, 100, best), "out": (1, 20, 9)})


def test_a_launch_in_a_finished_directory_that_dies_before_its_first_step_has_failed(tmp_path):
    watch = first_job(tmp_path, time.time() - 60)
    EventFile(tmp_path / "out", time.time(), pid=2).text("args", '{"max_steps": 100}', time.time() - 1)
    (tmp_path / "out/train.log").write_text(OOM)
    watch.poll()
    watch.wait(60)
    assert shown(watch.monitor) == {"out~1": ("finished", 1, 100), "out": ("failed", 1, None)}


@pytest.mark.parametrize(
    ("module", "query"), [(writes, "_row_of"), (reads, "stored_runs")], ids=["write", "read"]
)
def test_one_fault_of_the_history_costs_no_earlier_result(tmp_path, monkeypatch, module, query):
    def fail(*_):
        raise sqlite3.OperationalError("disk I/O error")

    async def push(client, steps, **fields):
        now = time.time()
        sent = Push(
            "x", client, now, now, entries=[Entry(step, now, {"loss": 1.0}) for step in steps], **fields
        )
        await recorder.load(monitor.archived_names(sent))
        await recorder.save_push(sent, monitor.ingest_push(sent, now)[1].points)

    async def play():
        nonlocal recorder
        async with recording(monitor, tmp_path, Retention(90, 2**30)) as recorder:
            await push("a", [1, 2, 3], end=End("finished"))
            first = monitor.runs["x"]
            await recorder.set_notes({first.id: Notes(description="good")})
            monitor.registry.evict({first: RunFiles()}, time.time())
            with monkeypatch.context() as patch:
                patch.setattr(module, query, fail)
                await push("b", [])
            await push("b", [1, 2])
            ids = {(await recorder.find(name)).id: name for name in ("x~1", "x")}
            points = [await recorder.history.read(reads.points, each, "loss") for each in ids]
            return [each["step"].tolist() for each in points], [
                *map(ids.get, await recorder.history.read(reads.notes))
            ]

    monitor, recorder = Monitor(Options(), time.time()), None
    assert asyncio.run(play()) == ([[1, 2, 3], [1, 2]], ["x~1"])
