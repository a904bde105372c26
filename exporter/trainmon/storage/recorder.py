"""Saves the monitor's runs to the history, and restores them from it. It changes no run that is in use."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainmon.detect.curves.curves import FOLLOWED
from trainmon.detect.slowdown import Speed
from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.gpu import CardFault, GpuSnapshot
from trainmon.model.logs import Idle, RunFiles
from trainmon.model.point import Series
from trainmon.model.push_protocol import Push
from trainmon.model.run import base_name
from trainmon.model.run_status import NO_NOTES, Notes
from trainmon.monitor.cards import UserTime
from trainmon.monitor.monitor import HISTORY, Monitor
from trainmon.monitor.registry import Archived
from trainmon.monitor.retention import Deletion, surplus_of_old
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView
from trainmon.sources.poller import SourceHealth, in_thread
from trainmon.storage import lone_runs, reads, writes
from trainmon.storage.database import Refused
from trainmon.storage.history import FAULTS, History, Write
from trainmon.storage.records import Stored, build_run, encode
from trainmon.storage.unsaved import Unsaved
from trainmon.storage.writes import GpuRows

log = logging.getLogger(__name__)
Kept = TypeVar("Kept")

TIDY_SECONDS = 60.0
OPENING_SECONDS = 50.0  # Someone has opened an old run, and the page waits a minute.
LOOK_SECONDS = 0.05


@dataclass(frozen=True)
class Retention:
    days: float
    max_bytes: int
    # This is a hash of the release and the settings. If it changes, archived runs' files must be read again.
    reading: str = ""


class Recorder:
    def __init__(self, monitor: Monitor, history: History, retention: Retention) -> None:
        self.history = history
        self.notes: dict[str, Notes] = {}  # Keyed by the run's id.
        self.gpu_labels: dict[str, tuple[int, str | None]] = {}  # Each UUID has its index and model.
        # Each watched directory can be told to skip an archived run's files, or to read them again.
        self._directories: dict[str, Callable[[RunFiles, bool], None]] = {}
        self._opened: dict[str, float] = {}
        self._monitor, self.registry, self._retention = monitor, monitor.registry, retention
        self._unsaved = Unsaved(monitor, self.notes, retention.reading)
        self._gpu_rows = GpuRows()
        self._gpu_time: dict[UserTime, float] = {}  # So much has been saved.
        self._tidied = time.monotonic()
        self._epoch = time.time() - time.monotonic()
        self._lost = self._trimmed_runs = self._saved_users = 0
        self._trims: deque[writes.Trim] = deque()  # The history's thread adds to it.
        self._saved_faults: dict[str, CardFault] = {}
        self._collected: set[Path] = set()
        self._saved_alerts: list[AlertmanagerAlert] = []

    async def restore_current(self, now: float) -> None:
        self.notes |= await self.history.read(reads.notes) or {}
        self._monitor.alerts = self._saved_alerts = await self.recall("alerts", list[AlertmanagerAlert]) or []
        self._monitor.speeds.fastest = await self.recall("speeds", dict[str, Speed]) or {}
        self._monitor.speeds.last_trained = await self.recall("trained", dict[str, dict[str, str]]) or {}
        self._monitor.deleted.by_path = await self.recall("deleted", dict[str, list[Deletion]]) or {}
        self._monitor.cards.restore(await self.recall("faults", dict[str, CardFault]) or {})
        self._monitor.users = await self.recall("users", set[str]) or set()
        self.gpu_labels = await self.recall("gpus", dict[str, tuple[int, str | None]]) or {}
        registry, current = self.registry, []
        for each in await self.history.read(reads.all_runs, now - self._monitor.options.keep_ended) or ():
            if not each.has_record:
                registry.reserved_ids[each.name] = each.id
                continue
            # A change of name is lost if the disk was full until the end.
            name = registry.free_name(each.name) if each.name in registry.archived else each.name
            is_skipped = each.skipped_under == self._retention.reading
            registry.archive(
                name, Archived(each.id, each.files if is_skipped else RunFiles(each.files.run_paths))
            )
            if each.is_current and not is_skipped:
                current.append(name)
        if not self.history.health.error:  # A run that cannot be saved would alert again at every start.
            await self.load(current)

    def watch(self, source: str, order: Callable[[RunFiles, bool], None]) -> None:
        """It must come before the directory's first poll."""
        self._directories[source] = order
        for each in self.registry.archived.values():
            if each.files.source == source:
                order(each.files, True)

    def archive_old_runs(self, directory: Idle, now: float) -> None:
        if not self.history.health.error and (
            old := surplus_of_old(self.registry, directory, self._opened, now)
        ):
            self.registry.evict(old, now)
            self.history.write(self._unsaved.of_journal(now))
            for files in old.values():
                self._directories[directory.source](files, True)

    async def load(self, names: Iterable[str]) -> None:
        """Bring runs back into the monitor, with any run whose next attempt one of them may yet prove to be."""
        archived = self.registry.archived
        if not (wanted := {archived[name].id: name for name in names if name in archived}):
            return
        await self.history.commit(self._unsaved.of_journal(time.time()))
        if (runs := await self.history.read(self._read_runs, wanted)) is None:
            return
        for run in runs:
            if run.ranks and not run.lifecycle.over:
                await self._warm_up(run)
        by_id = {run.id: run for run in runs}
        for key, name in wanted.items():
            if name in archived and archived[name].id == key:
                files = archived.pop(name).files
                if found := by_id.get(key):  # The history may have dropped some as too old.
                    found.name = name
                    if files.modified:
                        self._unsaved.distrust(found)
                    else:
                        self._unsaved.trust(found)
                    self.registry.add(found)
                if files.source in self._directories:
                    self._directories[files.source](files, False)
        await self.load(run.previous for run in runs if run.undecided and run.previous)

    async def collect_lone_runs(self) -> None:
        """Take over the histories that `trainmon run` has written alone."""
        if self.history.health.error:
            return
        for path in await in_thread(lone_runs.released, self.history.path.parent):
            if path in self._collected:
                continue
            self._collected.add(path)  # One that fails is left where it is, for the next start.
            try:
                found, notes, announced = await in_thread(lone_runs.runs_in, path)
                runs = {self._build(each): each.id for each in found}
            except (*FAULTS, Refused) as error:
                log.warning("history: cannot read %s: %s", path, error)
                continue
            await self.load({base_name(run.name) for run in runs})
            changes: list[Write] = [(lone_runs.copy_gpu_readings, path)]
            # A run that was set aside comes before the one that took its name.
            for run in sorted(runs, key=lambda each: each.lifecycle.began or 0):
                self.registry.take_in(run, announced=announced)
                self._unsaved.distrust(run)
                changes += [*self._unsaved.of_journal(time.time()), *self._unsaved.of_run(run, time.time())]
                changes.append((lone_runs.copy_points, path, runs[run], run.id))
                if runs[run] in notes:
                    self.notes[run.id] = notes[runs[run]]
                    changes.append((writes.save_notes, run.id, self.notes[run.id]))
            if await asyncio.wrap_future(self.history.write(changes)):
                await in_thread(lone_runs.discard, path)

    def keep(self, **values: object) -> None:
        self.history.write([(writes.save_extra, name, encode(value)) for name, value in values.items()])

    async def recall(self, name: str, kind: type[Kept]) -> Kept | None:
        return await self.history.read(reads.extra, name, kind)

    async def find(self, name: str, *, whole: bool = False) -> RunView | None:
        """A run that has left the monitor is built again for each caller. For a `whole` one, its files are read again."""
        runs, entry = self._monitor.runs, self.registry.archived.get(name)
        if whole and entry and entry.files.source in self._directories:
            await self.load([name])
            self._opened[entry.id], deadline = time.time(), time.monotonic() + OPENING_SECONDS
            while name in runs and time.monotonic() < deadline and _is_unread(runs[name], entry.files):
                await asyncio.sleep(LOOK_SECONDS)
        self.history.write(self._unsaved.of_journal(time.time()))
        if name in runs:
            return RunView(runs[name])
        if entry and (found := await self.history.read(self._read_runs, [entry.id])):
            found[0].name = name
            return RunView(found[0])
        return None

    async def save_push(self, push: Push, points: Mapping[str, Series]) -> None:
        """Return once a push that the monitor has just ingested would survive a kill."""
        if changes := self._unsaved.of_push(push, points, time.time()):
            await self.history.commit(changes)

    def save_gpus(self, snapshot: GpuSnapshot) -> None:
        if rows := self._gpu_rows.add(snapshot, time.time()):
            self.history.write([(writes.save_gpus, rows), self._gpu_time_write()])
            labels = self.gpu_labels | {gpu.uuid: (gpu.index, gpu.name) for gpu in snapshot.readings}
            if labels != self.gpu_labels:
                self.gpu_labels = labels
                self.keep(gpus=labels)

    async def gpu_hours(self, since: float) -> list[dict[str, Any]] | None:
        await self.history.commit([self._gpu_time_write()])
        return await self.history.read(reads.gpu_hours, since)

    def _gpu_time_write(self) -> Write:
        before, self._gpu_time = self._gpu_time, dict(self._monitor.cards.user_seconds)
        added = ((key.user, key.activity, each - before.get(key, 0)) for key, each in self._gpu_time.items())
        return writes.add_gpu_time, time.time(), [row for row in added if row[2]]

    async def set_notes(self, notes: Mapping[str, Notes]) -> bool:
        """Return whether they were saved. They hold meanwhile, so that a second edit builds on the first."""
        now = time.time()
        changes = self._unsaved.of_journal(now)
        for run in (each for each in self._monitor.runs.values() if each.id in notes):
            changes += self._unsaved.of_run(run, now)
        changes += [(writes.save_notes, key, each) for key, each in notes.items()]
        before = {key: self.notes.get(key, NO_NOTES) for key in notes}
        self.notes |= notes
        if not (saved := await self.history.commit(changes)):
            self.notes |= before
        return saved

    async def delete(self, ids: Sequence[str]) -> bool:
        """Return whether the history has forgotten the runs too."""
        await self.load(self.registry.names_of(ids).values())
        self._monitor.delete([*self.registry.names_of(ids).values()], time.time())
        deleted = (writes.save_extra, "deleted", encode(self._monitor.deleted.by_path))
        return await self.history.commit([*self._unsaved.of_journal(time.time()), deleted])

    def sweep(self, now: float, *, last: bool = False) -> None:
        """Save what has changed by itself. Even nothing is written, which shows that the disk answers."""
        if self.history.lost > self._lost:
            self._monitor.dropped[HISTORY, "unwritten"] = self._lost = self.history.lost
            self._unsaved.distrust_all()
        changes = self._unsaved.of_all(now, refresh=last)
        if last:
            changes += [(writes.save_gpus, self._gpu_rows.rest()), self._gpu_time_write()]
        self.history.write(changes)
        if self._monitor.alerts != self._saved_alerts:
            self._saved_alerts = self._monitor.alerts
            self.keep(alerts=self._saved_alerts)
        if self._monitor.count_users() and len(self._monitor.users) != self._saved_users:
            self._saved_users = len(self._monitor.users)
            self.keep(users=self._monitor.users)
        if self._monitor.cards.faults != self._saved_faults:
            self._saved_faults = dict(self._monitor.cards.faults)
            self.keep(faults=self._saved_faults)
        speeds, is_due = self._monitor.speeds, time.monotonic() - self._tidied > TIDY_SECONDS
        if (speeds.fastest or speeds.last_trained) and (last or is_due):
            self.keep(speeds=speeds.fastest, trained=speeds.last_trained)
        if is_due:
            self._tidied = time.monotonic()
            # A clock that leaps ahead must not make everything old.
            now = min(now, self._epoch + time.monotonic())
            days, max_bytes = self._retention.days, self._retention.max_bytes
            self.history.write([(writes.tidy, now, days, max_bytes, self._trims.append)])
        while self._trims:
            self._tell_of(self._trims.popleft())

    def _tell_of(self, trim: writes.Trim) -> None:
        if trim.expired:
            log.info("history: removed %d runs that were past --history-days", trim.expired)
        if trim.runs or trim.points:
            self._trimmed_runs += trim.runs
            self._monitor.dropped[HISTORY, "trimmed"] += trim.points
            self.history.notice = (
                f"the history is at its limit of {self._retention.max_bytes // 2**20} MiB (--history-mib), so its oldest "
                f"{self._trimmed_runs} runs and {self._monitor.dropped[HISTORY, 'trimmed']:,} points were removed"
            )
            log.warning("history: %s", self.history.notice)

    def _build(self, stored: Stored) -> Run:
        return build_run(stored, self._monitor.options, time.time())

    def _read_runs(self, db: sqlite3.Connection, ids: Iterable[str]) -> list[Run]:
        return [*map(self._build, reads.stored_runs(db, ids))]

    async def _warm_up(self, run: Run) -> None:
        """Replay the latest points, so that the detectors know the run's level and what is wrong with it."""
        ranks = [rank for _, rank in sorted(run.ranks.items()) if rank.writer.scalars.contenders("loss")]
        if ranks:
            scalars, since = ranks[0].writer.scalars, ranks[0].details.started
            tags = [tag for role in FOLLOWED if (tag := scalars.tag_of(role))]
            onsets = [each.finding.step for each in run.lifecycle.findings.open.values() if each.finding.step]
            batch = await self.history.read(
                reads.latest_points, run.id, tags, since, min(onsets, default=None)
            )
            run.detectors.add_points(scalars, batch or {}, None)


def _is_unread(run: Run, files: RunFiles) -> bool:
    return not files.modified.keys() <= {file for each in run.logs if not each.replay for file in each.read}


@contextlib.asynccontextmanager
async def recording(monitor: Monitor, directory: Path, retention: Retention) -> AsyncIterator[Recorder]:
    monitor.sources[HISTORY] = SourceHealth(max(1.0, monitor.options.interval))
    history = History(directory, monitor.sources[HISTORY])
    await history.open()
    recorder = Recorder(monitor, history, retention)
    try:
        await recorder.restore_current(time.time())
        yield recorder
    finally:
        recorder.sweep(time.time(), last=True)
        await history.close()
