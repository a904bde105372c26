"""Random histories of jobs, played through the real readers, monitor and history on a made-up clock.

Each job logs its own number as a tag, so a run shows whose it is. After each action these must hold:

- Good news needs evidence.
- Two jobs are never one run, one job is never two, and no result or note is lost.
- Nothing is critical without a cause, and a finding clears when its cause has gone.
"""

import asyncio
import contextlib
import itertools
import math
import os
import random
import time
from dataclasses import dataclass, field

import pytest

from support.events import EventFile
from trainmon.model.host import HostReading, ProcessRef, ProcessState, Space
from trainmon.model.push_protocol import End, Entry, Push
from trainmon.model.run_status import Notes
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.sources.logs.directory import LogDirectory
from trainmon.storage import reads
from trainmon.storage.recorder import Retention, recording

TICK = 3
OOM = "Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
ENDS = {
    "finished": End("finished"),
    "crashed": End("failed", OOM),
    "stopped": End("ended", stopped_by="SIGINT"),
}


@dataclass
class Job:
    """One training, over all its launches."""

    number: int
    name: str
    way: str
    stride: int = 1
    step: int = 0
    fate: str = "training"
    nan: bool = False
    retried_by_another: bool = False
    launches: list = field(default_factory=list)
    sent: int = 0
    file: EventFile = None


class World:
    def __init__(self, seed, directory, monkeypatch):
        self.rng, self.directory, self.logs = random.Random(seed), directory, directory / "logs"
        self.logs.mkdir()
        self.now, self.jobs, self.notes, self.troubles, self.story = time.time(), [], [], 0, []
        self.pids = itertools.count(1000)
        self.sees_processes = self.rng.random() < 0.5
        self.held = contextlib.AsyncExitStack()
        monkeypatch.setattr(time, "time", lambda: self.now)

    async def start_exporter(self):
        await self.held.aclose()
        self.monitor = Monitor(Options(stall_after=12, keep_ended=self.rng.choice([20, 3600])), self.now)
        self.recorder = await self.held.enter_async_context(
            recording(self.monitor, self.directory / "data", Retention(90, 2**30))
        )
        self.source = LogDirectory(self.logs)
        await self.poll()

    async def poll(self):
        for update in self.source.poll():
            await self.recorder.load(self.monitor.archived_names(update))
            self.monitor.ingest_logs(update, self.now)

    async def push(self, job, entries=(), end=None):
        pid, started = job.launches[-1]
        common = {
            "run": job.name,
            "started": started,
            "sent": self.now,
            "process": ProcessRef(pid),
            "end": end,
        }
        launcher = [Push(client=f"L{pid}", launcher=True, **common)] if job.way == "wrapped" else []
        parent = f"L{pid}" if launcher else ""
        rank = [Push(client=str(pid), parent=parent, first=job.sent, entries=list(entries), **common)]
        job.sent += len(entries)
        for push in rank + launcher if end else launcher + rank:
            await self.recorder.load(self.monitor.archived_names(push))
            _, ingested = self.monitor.ingest_push(push, self.now)
            await self.recorder.save_push(push, ingested.points)

    async def launch(self, job, ticks=2):
        self.now += 0.5
        job.launches.append((next(self.pids), self.now))
        job.fate, job.nan, job.sent = "training", False, 0
        if job.way == "files":
            job.file = EventFile(self.logs / job.name, self.now, job.launches[-1][0])
            job.file.text("args", '{"max_steps": 100000}', self.now)
            await self.poll()
        else:
            await self.push(job)
        await self.wait(ticks)

    async def wait(self, ticks):
        for _ in range(ticks):
            self.now += TICK
            for job in self.training():
                points = []
                for back in range(5, 0, -1):
                    job.step += job.stride
                    loss = math.nan if job.nan else 2 + 1 / job.step
                    points.append(
                        Entry(job.step, self.now - back / 2, {"train/loss": loss, "job": job.number})
                    )
                if job.way == "files":
                    for each in points:
                        job.file.log(each.step, each.time, each.values)
                    os.utime(job.file.path, (self.now, self.now))
                else:
                    await self.push(job, points)
            await self.poll()
            if self.sees_processes:
                alive = {job.launches[-1][0] for job in self.training()}
                pids = (pid for job in self.jobs for pid, _ in job.launches)
                states = {
                    ProcessRef(pid): ProcessState("running" if pid in alive else "gone", 0) for pid in pids
                }
                self.monitor.ingest_host(HostReading(Space(1, 1), None, states))
            self.monitor.tick(TICK, self.now)
            self.recorder.sweep(self.now)

    def training(self):
        return [job for job in self.jobs if job.fate == "training"]

    def newest(self, name):
        return next((job for job in reversed(self.jobs) if job.name == name), None)

    async def act(self):
        rng = self.rng
        action = rng.choice(
            ["start"] * 3 + ["end"] * 4 + ["resume"] * 2 + ["nan", "restart", "note", "away", "wait"]
        )
        name = rng.choice(["a", "a", "b", "dir"])
        newest, job = self.newest(name), rng.choice(self.training() or [None])
        self.story.append((action, name, job and job.number))
        if action == "start" and not (name == "dir" and newest and newest.fate == "training"):
            if newest and newest.fate in ("crashed", "killed"):
                newest.retried_by_another = True  # A retry from scratch is an attempt.
            way = "files" if name == "dir" else rng.choice(["pushes", "wrapped"])
            self.jobs.append(Job(len(self.jobs) + 1, name, way, rng.choice([1, 10, 50])))
            await self.launch(self.jobs[-1])
        elif action == "resume" and newest and newest.fate != "training":
            newest.step -= rng.choice([0, 3]) * newest.stride
            if rng.random() < 0.3:
                await self.launch(newest, ticks=0)
                await self.end(newest, "crashed")
                await self.wait(4)
            await self.launch(newest)
        elif action == "end" and job:
            await self.end(job, rng.choice(["finished", "crashed", "killed", "stopped"]))
        elif action == "nan" and job and not job.nan:
            job.nan, self.troubles = True, self.troubles + 1
            await self.wait(1)
            if rng.random() < 0.5:
                job.nan = False
                await self.wait(11)
        elif action == "restart":
            await self.start_exporter()
        elif action == "note" and (
            runs := [each for each in self.monitor.views() if each.name not in self.recorder.notes]
        ):
            self.notes.append(f"note {len(self.story)}.")
            assert await self.recorder.set_notes({rng.choice(runs).name: Notes(description=self.notes[-1])})
        elif action == "away" and (self.logs / "dir").exists():
            (self.logs / "dir").rename(self.directory / "away")
            await self.poll()
            (self.directory / "away").rename(self.logs / "dir")
            await self.poll()
        await self.wait(rng.choice([1, 7, 14]) if action == "wait" else 0)

    async def end(self, job, fate):
        self.story.append(fate)
        self.now += 0.5
        job.fate = "killed" if job.way == "files" and fate == "stopped" else fate
        self.troubles += 2 * (job.fate in ("crashed", "killed"))  # A stall may come before the failure.
        if job.way != "files" and fate in ENDS:
            await self.push(job, end=ENDS[fate])
        elif fate == "finished":
            job.file.log(job.step, self.now, {"train/train_runtime": 1, "train/train_loss": 9})
        elif fate == "crashed":
            (console := self.logs / job.name / f"{job.launches[-1][0]}.log").write_text(OOM)
            os.utime(console, (self.now, self.now))
        await self.poll()

    async def runs(self):
        await self.recorder.history.commit([])
        names = {*self.monitor.runs, *await self.recorder.history.read(reads.names)}
        return [run.status() for name in names if (run := await self.recorder.find(name))]

    async def check(self, *, settled):
        runs = await self.runs()
        by_job = {}
        for run in runs:
            number = {tag: each.last.value for tag, each in (await self.recorder.find(run.name)).scalars()}[
                "job"
            ]
            by_job.setdefault(number, []).append(run)
        for job in self.jobs:
            own = by_job.get(job.number, [])
            if job.retried_by_another:
                assert not any(run.state == "finished" for run in own), job
                continue
            assert len(own) == 1 or (own and not settled), (job, own)
            run = max(own, key=lambda each: (each.last_progress, each.name == job.name))
            assert run.step == job.step, (job, run)
            assert (run.state == "finished") == (job.fate == "finished"), (job, run)
            assert (run.stopped_by is not None) == (job.fate == "stopped"), (job, run)
            assert run.name == job.name or job is not self.newest(job.name), (job, run)
            if job.fate in ("training", "finished", "stopped"):
                assert (run.health == "critical") == job.nan, (job, run)
                assert run.state == "running" or job.fate != "training", (job, run)
            elif settled:
                assert (run.state in ("stalled", "failed"), run.health) == (True, "critical"), (job, run)
        assert sum(each.severity == "critical" for run in runs for each in run.findings) <= self.troubles, (
            runs
        )
        notes = await self.recorder.history.read(reads.notes)
        kept = "".join(notes[run.name].description for run in runs if run.name in notes)
        assert [note for note in self.notes if note not in kept] == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 40))))
def test_a_random_history_keeps_the_rules(seed, tmp_path, monkeypatch):
    world = World(seed, tmp_path, monkeypatch)

    async def play():
        async with world.held:
            await world.start_exporter()
            for _ in range(30):
                await world.act()
                await world.check(settled=False)
            await world.wait(20)
            await world.check(settled=True)
            await world.start_exporter()
            await world.check(settled=True)

    try:
        asyncio.run(play())
    finally:
        print(*world.story, sep="\n")
