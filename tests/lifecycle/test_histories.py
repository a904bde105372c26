"""Random histories of jobs, played through the real readers, monitor and history on a made-up clock.

Each job logs its own number as a tag, so a run shows whose it is. After each action these must hold:

- Good news needs evidence.
- Two jobs are never one run, one job is never two, and no result or note is lost.
- Nothing is critical without a cause, and a finding clears when its cause has gone.
- `--stop-on` is told of a NaN only if that job's own loss has been NaN three times in a row.
- A restart of the exporter changes no verdict.

A job pushes, or is wrapped, or writes event files, or only prints. The jobs of a sweep share a seed, and each has
event files and a Slurm log. Those that only print follow each other in one `nohup.out`, as in a shell loop.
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
from support.printed import write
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
    bad_in_a_row: int = 0
    spoilt: bool = False  # An earlier fold of this attempt ended with a NaN that had not cleared.
    went_bad: bool = False
    silent_since: float = 0.0
    may_be_two: bool = False

    def interrupt(self, now):
        """Until its heartbeat is overdue, a killed job may be alive, so its next launch is held apart.

        That launch stays apart if it is relaunched meanwhile, or if the exporter restarts.
        """
        is_held = (
            self.launches and self.silent_since < self.launches[-1][1] and now < self.silent_since + 6 * TICK
        )
        self.may_be_two |= bool(is_held) and self.way in ("pushes", "wrapped", "printed")

    def loss(self):
        if self.way == "sweep" and self.step <= 4:  # The learning rate is still warming up.
            return (2.314, 2.127, 2.451, 2.086)[self.step - 1]
        return round(2 + self.number / 1000 + 1 / self.step**0.3, 4)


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
            "host": "node",
            "started": started,
            "sent": self.now,
            "process": ProcessRef(pid),
            "end": end,
        }
        launcher = [Push(client=f"L{pid}", launcher=True, **common)] if job.way == "wrapped" else []
        parent = f"L{pid}" if launcher else ""
        own = {"launcher": job.way == "printed", "first": job.sent, "entries": list(entries)}
        rank = [Push(client=str(pid), parent=parent, **own, **common)]
        job.sent += len(entries)
        for push in rank + launcher if end else launcher + rank:
            await self.recorder.load(self.monitor.archived_names(push))
            response, ingested = self.monitor.ingest_push(push, self.now)
            assert "non_finite" not in response.findings or job.went_bad, job
            if job.way == "printed" and job.bad_in_a_row >= 3 and entries:
                assert "non_finite" in response.findings, job
            await self.recorder.save_push(push, ingested.points)

    async def launch(self, job, ticks=2):
        self.now += 0.5
        job.interrupt(self.now)
        job.launches.append((next(self.pids), self.now))
        job.fate, job.nan, job.sent, job.spoilt, job.went_bad = "training", False, 0, False, False
        if job.way == "console":
            await self.print(job, "loading the data\n")
        elif job.way in ("files", "sweep"):
            job.file = EventFile(self.logs / job.name, self.now, job.launches[-1][0])
            job.file.text("args", '{"max_steps": 100000}', self.now)
            await self.poll()
        else:
            await self.push(job)
        await self.wait(ticks)

    async def print(self, job, text):
        path = self.logs / ("nohup.out" if job.way == "console" else f"slurm/slurm-{job.number}.out")
        write(path, text)
        os.utime(path, (self.now, self.now))

    async def wait(self, ticks, bad_step=None):
        for _ in range(ticks):
            self.now += TICK
            for job in self.training():
                points = []
                for back in range(5, 0, -1):
                    job.step += job.stride
                    loss = math.nan if job.nan or (job is bad_step and back == 3) else job.loss()
                    job.bad_in_a_row = job.bad_in_a_row + 1 if math.isnan(loss) else 0
                    job.went_bad |= job.bad_in_a_row >= 3
                    points.append(
                        Entry(job.step, self.now - back / 2, {"train/loss": loss, "job": job.number})
                    )
                if job.way in ("files", "sweep"):
                    for each in points:
                        job.file.log(each.step, each.time, each.values)
                    os.utime(job.file.path, (self.now, self.now))
                if job.way in ("console", "sweep"):
                    line = "step {}/100000 loss {:.4f} job {:.1f}\n"
                    await self.print(
                        job, "".join(line.format(each.step, *each.values.values()) for each in points)
                    )
                elif job.way != "files":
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
            ["start"] * 3
            + ["end"] * 4
            + ["resume"] * 2
            + ["nan", "blip", "fold", "restart", "restart", "note", "away", "wait"]
        )
        name = rng.choice(["a", "a", "b", "dir", "nohup", "sweep"])
        newest, job = self.newest(name), rng.choice(self.training() or [None])
        self.story.append((action, name, job and job.number))
        if action == "start" and not (name in ("dir", "nohup") and newest and newest.fate == "training"):
            if newest and newest.fate in ("crashed", "killed") and name != "nohup":
                newest.retried_by_another = True  # A retry from scratch is an attempt.
            ways = {"dir": "files", "nohup": "console", "sweep": "sweep"}
            way, number = ways.get(name) or rng.choice(["pushes", "wrapped", "printed"]), len(self.jobs) + 1
            # Only steps that go back show the next job in a console, so its jobs log at the same interval.
            stride = {"sweep": 1, "console": 10}.get(way, rng.choice([1, 10, 50]))
            self.jobs.append(Job(number, f"sweep/{number}" if way == "sweep" else name, way, stride))
            await self.launch(self.jobs[-1], ticks=3)
        elif action == "resume" and newest and newest.fate != "training":
            # A console shows a resume only by steps that go back.
            newest.step -= rng.choice([0, 3][newest.way == "console" and newest.nan :]) * newest.stride
            if rng.random() < 0.3 and newest.fate in ("crashed", "killed") and newest.way != "console":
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
        elif action == "blip" and job and not job.nan:
            self.troubles += 1
            await self.wait(1, bad_step=job)
            if rng.random() < 0.5:
                await self.restart()
            await self.wait(11)
        elif action == "fold" and job and job.way == "printed":
            job.step, job.spoilt, job.nan = 0, job.spoilt or job.nan, False
            await self.wait(3)
        elif action == "restart":
            await self.restart()
        elif action == "note" and (
            runs := [each for each in self.monitor.views() if each.id not in self.recorder.notes]
        ):
            self.notes.append(f"note {len(self.story)}.")
            assert await self.recorder.set_notes({rng.choice(runs).id: Notes(description=self.notes[-1])})
        elif action == "away" and (self.logs / "dir").exists():
            (self.logs / "dir").rename(self.directory / "away")
            await self.poll()
            (self.directory / "away").rename(self.logs / "dir")
            await self.poll()
        await self.wait(rng.choice([1, 7, 14]) if action == "wait" else 0)

    async def restart(self):
        async def verdicts():
            return {
                run.id: (run.name, run.state, run.health, run.attempt, run.step) for run in await self.runs()
            }

        for job in self.jobs:
            job.interrupt(self.now)
            job.silent_since = self.now if job.fate == "killed" else job.silent_since
        before = await verdicts()
        await self.start_exporter()
        assert await verdicts() == before

    async def end(self, job, fate):
        self.story.append(fate)
        self.now += 0.5
        pushes = job.way in ("pushes", "wrapped", "printed")
        job.fate = "killed" if not pushes and fate == "stopped" else fate
        if fate == "killed":
            job.interrupt(self.now)
            job.silent_since = self.now
        self.troubles += 2 * (job.fate in ("crashed", "killed"))  # A stall may come before the failure.
        if pushes and fate in ENDS:
            await self.push(job, end=ENDS[fate])
        elif job.way == "console":  # The shell reports a kill.
            killed = f"job.sh: line 3: {job.launches[-1][0]} Killed  python train.py\n"
            words = {"finished": "`Trainer.fit` stopped: `max_epochs=4` reached.\n", "crashed": OOM}
            await self.print(job, words.get(fate, killed))
            await self.wait(12 * (fate == "finished"))
        elif job.way == "sweep" and fate == "crashed":
            await self.print(job, OOM)
        elif fate == "finished":
            job.file.log(job.step, self.now, {"train/train_runtime": 1, "train/train_loss": 9})
        elif fate == "crashed":
            (console := self.logs / job.name / f"{job.launches[-1][0]}.log").write_text(OOM)
            os.utime(console, (self.now, self.now))
        await self.poll()

    async def runs(self):
        self.recorder.sweep(self.now)
        await self.recorder.history.commit([])
        names = {
            *self.monitor.runs,
            *(each.name for each in await self.recorder.history.read(reads.all_runs, 0)),
        }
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
            assert len(own) == 1 or (own and (job.may_be_two or not settled)), (job, own)
            run = max(own, key=lambda each: (each.last_progress, each.name == job.name))
            assert run.step == job.step, (job, run)
            assert (run.state == "finished") == (job.fate == "finished"), (job, run)
            assert (run.stopped_by is not None) == (job.fate == "stopped"), (job, run)
            assert run.name == job.name or job is not self.newest(job.name), (job, run)
            if job.fate in ("training", "finished", "stopped"):
                assert (run.health == "critical") == (job.nan or job.spoilt), (job, run)
                assert run.state == "running" or job.fate != "training", (job, run)
            elif settled:
                assert (run.state in ("stalled", "failed"), run.health) == (True, "critical"), (job, run)
        assert sum(each.severity == "critical" for run in runs for each in run.findings) <= self.troubles, (
            runs
        )
        notes = await self.recorder.history.read(reads.notes)
        kept = "".join(notes[run.id].description for run in runs if run.id in notes)
        assert [note for note in self.notes if note not in kept] == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 20))))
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
            await world.restart()
            await world.check(settled=True)

    try:
        asyncio.run(play())
    finally:
        print(*world.story, sep="\n")
