"""Keeps the history in step with the monitor, and brings runs back from it."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.msgpack import encode

from trainmon.detect.curves.curves import FOLLOWED
from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.finding import Cleared
from trainmon.model.gpu import GpuSnapshot
from trainmon.model.point import Series
from trainmon.model.push_protocol import Push, PushResponse, RunMetadata
from trainmon.monitor.monitor import HISTORY, Monitor
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import list_item
from trainmon.sources.health import SourceHealth
from trainmon.storage import reads, writes
from trainmon.storage.gpu_rows import GpuRows
from trainmon.storage.history import WRITE_TIMEOUT, History, Write
from trainmon.storage.records import LAUNCHER, inherit, pusher_record, restore, run_record

Kept = TypeVar("Kept")

REFRESH_SECONDS = 30.0
TIDY_SECONDS = 60.0
WARM_UP_POINTS = 10_000


@dataclass(frozen=True)
class Retention:
    days: float
    most_bytes: int


class Saved(NamedTuple):
    run: Run
    signature: object
    clock: float
    live: bool


class Recorder:
    def __init__(self, monitor: Monitor, history: History, retention: Retention) -> None:
        self.history = history
        self.notes: dict[str, RunMetadata] = {}  # tags and descriptions, as a user has edited them
        self._monitor, self._retention = monitor, retention
        self._saved: dict[str, Saved] = {}
        self._meetings: dict[str, asyncio.Task[None]] = {}
        self._gpu_rows = GpuRows()
        self._tidied = time.monotonic()
        self._epoch = time.time() - time.monotonic()
        self._lost = 0
        self._saved_alerts: list[AlertmanagerAlert] = []

    async def bring_back(self, now: float) -> None:
        self.notes = await self.history.read(reads.notes) or {}
        self._monitor.alerts = self._saved_alerts = await self.recall("alerts", list[AlertmanagerAlert]) or []
        if self.history.health.error:  # what cannot be brought up to date would alert again at every start
            return
        since = now - self._monitor.options.keep_ended
        for stored in await self.history.read(reads.current_runs, since) or ():
            run = self._adopt(stored)
            if run.ranks and not run.lifecycle.over:
                await self._warm_up(run, now)

    def keep(self, name: str, value: object) -> None:
        self.history.write([(writes.save_extra, name, encode(value))])

    async def recall(self, name: str, kind: type[Kept]) -> Kept | None:
        return await self.history.read(reads.extra, name, kind)

    async def find(self, name: str) -> Run | None:
        """A run that has left the monitor is built anew for each caller."""
        if run := self._monitor.runs.get(name):
            return run
        stored = await self.history.read(reads.stored_run, name)
        return self._build(stored) if stored else None

    async def ingest_push(self, push: Push) -> PushResponse:
        """Returns once the push would survive a kill."""
        monitor = self._monitor
        if not (push.launcher and monitor.registry.launched(push)):
            await self._look_up(push.run)
        launched = monitor.registry.launched(push)
        receipt = monitor.ingest_push(push, now := time.time())
        run = monitor.runs[receipt.run]
        changes = list(self._run_writes(run, now))
        if launched and launched is not run:  # its launcher may have moved, and must not be found twice
            stays = monitor.runs.get(launched.name) is launched
            changes += self._run_writes(launched, now) if stays else self._departure(launched.name, now)
        pusher = run.launcher if push.launcher else run.ranks.get(push.rank)
        if pusher and pusher.details.client == push.client and (push.entries or push.about or push.end):
            changes += [
                _pusher_write(run, pusher, now, with_about=bool(push.about)),
                *_point_writes(run, pusher, now),
            ]
        if changes:
            await self.history.commit(changes)
        return receipt

    def ingest_gpus(self, snapshot: GpuSnapshot) -> None:
        if rows := self._gpu_rows.add(snapshot, time.time()):
            self.history.write([(writes.save_gpus, rows)])

    async def set_notes(self, name: str, notes: RunMetadata) -> bool:
        if saved := await self.history.commit([(writes.save_notes, name, time.time(), encode(notes))]):
            self.notes[name] = notes
        return saved

    def sweep(self, now: float, *, last: bool = False) -> None:
        """Saves what has changed by itself. It writes even nothing, which shows that the disk answers."""
        runs, changes = self._monitor.runs, list[Write]()
        if self.history.lost > self._lost:
            self._monitor.dropped[HISTORY, "unwritten"] = self._lost = self.history.lost
            self._saved = {name: saved._replace(signature=None) for name, saved in self._saved.items()}
        for name in [name for name, saved in self._saved.items() if runs.get(name) is not saved.run]:
            changes += self._departure(name, now)
        for name, run in runs.items():
            if not (run.lifecycle.alertable and run.caught_up):
                continue
            if name in self._saved:
                changes += self._run_writes(run, now, refresh=last)
            elif name not in self._meetings and self.history.health.fresh(time.monotonic()):
                self._meetings[name] = asyncio.create_task(self._meet(name))
        self.history.write(changes)
        if self._monitor.alerts != self._saved_alerts:
            self._saved_alerts = self._monitor.alerts
            self.keep("alerts", self._saved_alerts)
        if time.monotonic() - self._tidied > TIDY_SECONDS:
            self._tidied = time.monotonic()
            # A clock that leaps ahead must not make everything old.
            now = min(now, self._epoch + time.monotonic())
            self.history.write([(writes.tidy, now, self._retention.days, self._retention.most_bytes)])

    async def save_all(self) -> None:
        self.sweep(time.time(), last=True)
        if self._meetings:
            await asyncio.wait(self._meetings.values(), timeout=WRITE_TIMEOUT)

    async def _look_up(self, name: str) -> None:
        """A name is the identity, so nothing is saved under it before its past is known."""
        runs = self._monitor.runs
        if self._is_saved(name):
            return
        if name in self._saved:
            await self.history.commit(list(self._departure(name, time.time())))
        stored = await self.history.read(reads.stored_run, name)
        if stored and not self._is_saved(name):
            if name in runs:
                inherit(runs[name], self._build(stored))
            else:
                self._adopt(stored)

    def _is_saved(self, name: str) -> bool:
        return name in self._saved and self._saved[name].run is self._monitor.runs.get(name)

    async def _meet(self, name: str) -> None:
        """A run that has come from files or a console log."""
        try:
            await self._look_up(name)
            if run := self._monitor.runs.get(name):
                self.history.write(list(self._run_writes(run, time.time())))
        finally:
            del self._meetings[name]

    def _departure(self, name: str, now: float) -> Iterator[Write]:
        """It is over, or it took another name, or its files were deleted."""
        saved = self._saved.pop(name, None)
        if saved is None or not saved.live:
            return
        run = saved.run
        if run.name != name or not (run.lifecycle.over or run.lifecycle.attempt > 1):
            yield writes.forget_run, name
            return
        if not run.lifecycle.over:  # its earlier attempts are kept
            run.lifecycle.end("ended", run.lifecycle.last_progress or run.lifecycle.began or now)
        yield from _state_writes(run, now)

    def _run_writes(self, run: Run, now: float, *, refresh: bool = False) -> Iterator[Write]:
        saved, clock, live = self._saved.get(run.name), time.monotonic(), not run.lifecycle.over
        signature = _signature(run)
        due = live and saved and (refresh or clock - saved.clock > REFRESH_SECONDS)
        if saved and saved.signature == signature and not due:
            return
        self._saved[run.name] = Saved(run, signature, clock, live)
        yield from _state_writes(run, now)
        if saved and saved.signature is None:  # writes were lost
            ranks = (run.earlier_ranks | run.ranks).values()
            yield from (_pusher_write(run, rank, now, with_about=True) for rank in ranks)

    def _build(self, stored: reads.Stored) -> Run:
        run = Run(stored.name, self._monitor.options, time.time())
        restore(run, stored.record, stored.pushers)
        return run

    def _adopt(self, stored: reads.Stored) -> Run:
        run = self._build(stored)
        self._monitor.registry.adopt(run)
        self._saved[run.name] = Saved(
            run, _signature(run), time.monotonic(), live=run.caught_up and not run.lifecycle.over
        )
        return run

    async def _warm_up(self, run: Run, now: float) -> None:
        """The detectors see the latest points again, so that they know the run's level and their open episodes."""
        ranks = [rank for _, rank in sorted(run.ranks.items()) if rank.writer.scalars.contenders("loss")]
        if ranks:
            scalars, since = ranks[0].writer.scalars, ranks[0].details.started
            tags = [tag for role in FOLLOWED if (tag := scalars.tag_of(role))]
            batch = await self.history.read(_latest_points, run.name, tags, since)
            list(run.detectors.points(scalars, batch or {}))
        for kind in ("slowdown", "memory_growth", "disk_filling"):  # their detectors begin anew
            episode = run.lifecycle.findings.active.get(kind)
            if episode and episode.finding.severity == "warning":
                run.lifecycle.findings.apply(Cleared(episode.finding.kind), now)


@contextlib.asynccontextmanager
async def recording(monitor: Monitor, directory: Path, retention: Retention) -> AsyncIterator[Recorder]:
    monitor.sources[HISTORY] = SourceHealth(max(1.0, monitor.options.interval))
    history = History(directory, monitor.sources[HISTORY])
    await history.open()
    recorder = Recorder(monitor, history, retention)
    try:
        await recorder.bring_back(time.time())
        yield recorder
    finally:
        await recorder.save_all()
        await history.close()


def _signature(run: Run) -> object:
    lifecycle = run.lifecycle
    launcher = run.launcher and run.launcher.details.client
    return (
        lifecycle.state,
        lifecycle.attempt,
        lifecycle.failure,
        lifecycle.findings.changes,
        lifecycle.timeout().known,
        launcher,
        bool(run.files),
    )


def _state_writes(run: Run, now: float) -> Iterator[Write]:
    read_again = run.files_read_until > 0 or not (
        run.pushers or run.earlier_ranks
    )  # its files, or its console log
    record, brief = encode(run_record(run)), encode(list_item(run))
    yield writes.save_run, run.name, now, not run.lifecycle.over, read_again, record, brief
    yield writes.keep_pushers, run.name, now, {*run.ranks, *run.earlier_ranks}
    if run.launcher:  # which may have come from a run of another name
        yield _pusher_write(run, run.launcher, now, with_about=True)


def _pusher_write(run: Run, pusher: Pusher, now: float, *, with_about: bool) -> Write:
    details = pusher.details
    about = encode(details.about) if with_about and details.about else None
    return (
        writes.save_pusher,
        run.name,
        now,
        LAUNCHER if details.launcher else details.rank,
        encode(pusher_record(run, pusher)),
        about,
    )


def _point_writes(run: Run, pusher: Pusher, now: float) -> Iterator[Write]:
    """Each tag is kept from the lowest rank that logs it: the others' points differ only by their batches."""
    if isinstance(pusher, Rank):
        number, batch, pusher.newest = pusher.details.rank, pusher.newest, {}
        lower = [rank.writer.scalars.by_tag for other, rank in run.ranks.items() if other < number]
        known = pusher.writer.scalars.by_tag
        if kept := [
            series for tag, series in batch.items() if tag in known and not any(tag in each for each in lower)
        ]:
            yield writes.save_points, run.name, now, number, kept


def _latest_points(db: sqlite3.Connection, name: str, tags: list[str], since: float) -> dict[str, Series]:
    latest = {tag: reads.points(db, name, tag)[-WARM_UP_POINTS:] for tag in tags}
    attempt = {tag: points[points["time"] >= since] for tag, points in latest.items()}
    return {
        tag: Series(tag, *(points[column].tolist() for column in ("step", "time", "value")))
        for tag, points in attempt.items()
    }
