"""Saves the monitor's runs to the history, and restores them from it. It changes no run that is in use."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trainmon.detect.curves.curves import FOLLOWED
from trainmon.detect.slowdown import Speed
from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.gpu import CardFault, GpuSnapshot
from trainmon.model.logs import OUTPUT, Idle, RunFiles
from trainmon.model.point import Series
from trainmon.model.push_protocol import Push
from trainmon.model.run import base_name
from trainmon.model.run_status import NO_NOTES, Notes
from trainmon.monitor.cards import UserTime
from trainmon.monitor.monitor import HISTORY, Monitor
from trainmon.monitor.registry import Archived, Evicted, Removed, Renamed, client_key
from trainmon.monitor.retention import Deletion, surplus_of_old
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView
from trainmon.sources.poller import SourceHealth, in_thread
from trainmon.storage import lone_runs, reads, writes
from trainmon.storage.database import Refused
from trainmon.storage.history import FAULTS, History, Write
from trainmon.storage.records import LAUNCHER, PRINTED, Stored, build_run, encode, pusher_record
from trainmon.storage.writes import GpuRows

log = logging.getLogger(__name__)
Kept = TypeVar("Kept")

REFRESH_SECONDS = 30.0
TIDY_SECONDS = 60.0
OPENING_SECONDS = 50.0  # Someone has opened an old run, and the page waits a minute.
LOOK_SECONDS = 0.05


@dataclass(frozen=True)
class Retention:
    days: float
    max_bytes: int
    reading: str = (
        ""  # Under other settings or in another release, the same files may come to something else.
    )


class Saved(NamedTuple):
    signature: object  # None means that the history's copy cannot be trusted.
    clock: float


class Recorder:
    def __init__(self, monitor: Monitor, history: History, retention: Retention) -> None:
        self.history = history
        self.notes: dict[str, Notes] = {}  # Keyed by the run's id.
        self.gpu_labels: dict[str, tuple[int, str | None]] = {}  # Each UUID has its index and model.
        # Each watched directory can be told to skip an archived run's files, or to read them again.
        self._directories: dict[str, Callable[[RunFiles, bool], None]] = {}
        self._opened: dict[str, float] = {}
        self._monitor, self.registry, self._retention = monitor, monitor.registry, retention
        self.registry.journal = []
        self._saved: dict[Run, Saved] = {}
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
        self.notes = await self.history.read(reads.notes) or {}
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
            self.history.write(self._journal_writes(now))
            for files in old.values():
                self._directories[directory.source](files, True)

    async def load(self, names: Iterable[str]) -> None:
        """Bring runs back into the monitor, with any run whose next attempt one of them may yet prove to be."""
        archived = self.registry.archived
        if not (wanted := {archived[name].id: name for name in names if name in archived}):
            return
        await self.history.commit(self._journal_writes(time.time()))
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
                    self._saved[found] = Saved(
                        None if files.modified else _signature(found), time.monotonic()
                    )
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
                self._saved[run] = Saved(None, 0.0)
                changes += [*self._journal_writes(time.time()), *self._run_writes(run, time.time())]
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
        self.history.write(self._journal_writes(time.time()))
        if name in runs:
            return RunView(runs[name])
        if entry and (found := await self.history.read(self._read_runs, [entry.id])):
            found[0].name = name
            return RunView(found[0])
        return None

    async def save_push(self, push: Push, points: Mapping[str, Series]) -> None:
        """Return once a push that the monitor has just ingested would survive a kill."""
        run, now = self.registry.clients[client_key(push)], time.time()
        changes = [*self._journal_writes(now), *self._run_writes(run, now)]
        if (pusher := run.pusher_of(push)) and (push.entries or push.about or push.end):
            changes.append(_pusher_write(run, pusher, with_about=bool(push.about)))
        rank = run.ranks.get(push.rank) or run.earlier_ranks.get(push.rank)
        if push.launcher and points:
            changes.append((writes.save_points, run.id, PRINTED, [*points.values()]))
        elif rank and (kept := _points_to_keep(run, rank, points)):
            changes.append((writes.save_points, run.id, push.rank, kept))
        if changes:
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
        changes = self._journal_writes(now)
        for run in (each for each in self._monitor.runs.values() if each.id in notes):
            changes += self._run_writes(run, now)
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
        return await self.history.commit([*self._journal_writes(time.time()), deleted])

    def sweep(self, now: float, *, last: bool = False) -> None:
        """Save what has changed by itself. Even nothing is written, which shows that the disk answers."""
        if self.history.lost > self._lost:
            self._monitor.dropped[HISTORY, "unwritten"] = self._lost = self.history.lost
            self._saved = {run: saved._replace(signature=None) for run, saved in self._saved.items()}
        changes = self._journal_writes(now)
        for run in self._monitor.runs.values():
            # An old run that nobody saw train is only read from its files again, unless it was renamed.
            if run.caught_up and (run.lifecycle.alertable or run in self._saved):
                changes += self._run_writes(run, now, refresh=last)
        self.history.write([*changes, self._gpu_time_write()] if last else changes)
        if self._monitor.alerts != self._saved_alerts:
            self._saved_alerts = self._monitor.alerts
            self.keep(alerts=self._saved_alerts)
        if self._monitor.count_users() and len(self._monitor.users) != self._saved_users:
            self._saved_users = len(self._monitor.users)
            self.keep(users=self._monitor.users)
        if self._monitor.cards.faults != self._saved_faults:
            self._saved_faults = dict(self._monitor.cards.faults)
            self.keep(faults=self._saved_faults)
        if (self._monitor.speeds.fastest or self._monitor.speeds.last_trained) and (
            last or time.monotonic() - self._tidied > TIDY_SECONDS
        ):
            self.keep(speeds=self._monitor.speeds.fastest, trained=self._monitor.speeds.last_trained)
        if time.monotonic() - self._tidied > TIDY_SECONDS:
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

    def _journal_writes(self, now: float) -> list[Write]:
        """Follow the registry's changes, in their order."""
        registry, changes = self.registry, list[Write]()
        journal, registry.journal = registry.journal or [], []
        for entry in journal:
            if isinstance(entry, Renamed):
                changes.append((writes.rename_run, *entry))
            elif isinstance(entry, Removed):
                self._saved.pop(entry.run, None)
                changes.append((writes.delete_run, entry.run.id, entry.heir))
                if (notes := self.notes.pop(entry.run.id, None)) and entry.heir:
                    self.notes[entry.heir] = notes.joined(self.notes.get(entry.heir, NO_NOTES))
                    changes.append((writes.save_notes, entry.heir, self.notes[entry.heir]))
            elif isinstance(entry, Evicted):
                run, files = entry
                self._saved[run] = Saved(None, 0.0)
                # A run that nobody saw train is nothing but its files.
                is_kept = files.modified or run.lifecycle.alertable or run.caught_up or run.id in self.notes
                changes += (
                    self._run_writes(run, now, files=files) if is_kept else [(writes.delete_run, run.id)]
                )
                del self._saved[run]
            elif registry.runs.get(entry.name) is entry and (
                entry in self._saved
                or base_name(entry.name) != entry.name
                or entry.previous
                or entry.lifecycle.alertable
                or entry.id in self.notes
            ):
                self._saved[entry] = Saved(None, 0.0)
                changes += self._run_writes(entry, now)
        return changes

    def _run_writes(
        self, run: Run, now: float, *, refresh: bool = False, files: RunFiles | None = None
    ) -> Iterator[Write]:
        """A run that leaves memory comes with its `files`."""
        saved, clock, signature = self._saved.get(run), time.monotonic(), _signature(run)
        live = not run.lifecycle.over
        due = live and saved and (refresh or clock - saved.clock > REFRESH_SECONDS)
        if saved and saved.signature == signature and not due:
            return
        with self._monitor.guarding(run):
            yield from [*self._all_writes(run, now, files, whole=bool(saved and saved.signature is None))]
            self._saved[run] = Saved(signature, clock)

    def _all_writes(self, run: Run, now: float, files: RunFiles | None, *, whole: bool) -> Iterator[Write]:
        live = not run.lifecycle.over
        columns = writes.RunColumns(
            name=run.name,
            updated=now if live or run.lifecycle.alertable else min(now, run.lifecycle.ended or now),
            live=live,
            has_files=bool(files.modified) if files else any(each.run_path != OUTPUT for each in run.logs),
            skipped_under=self._retention.reading if files and files.modified else None,
            files=encode(files or RunFiles(tuple(run.run_paths))),
            brief=encode(RunView(run).row()),
            record=encode(run),
        )
        yield writes.save_run, run.id, columns
        yield writes.keep_pushers, run.id, {*run.ranks, *run.earlier_ranks}
        if run.launcher and run.origin and run.origin.file:  # A file tells them again.
            yield writes.drop_points, run.id, PRINTED
        ranks = run.earlier_ranks | run.ranks if whole else run.earlier_ranks
        for pusher in (*ranks.values(), *filter(None, [run.launcher])):
            yield _pusher_write(run, pusher, with_about=True)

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


def _signature(run: Run) -> object:
    """A run is saved at once when this changes, and otherwise only now and then while it is live."""
    lifecycle = run.lifecycle
    return (
        lifecycle.status,
        lifecycle.attempt,
        lifecycle.failure,
        lifecycle.findings.changes,
        lifecycle.timeout().known,
        run.launcher and run.launcher.details.client,
        run.undecided,
        run.is_trial,
        run.job
        and (run.job.process, run.job.files, *run.job.outputs.values(), run.job.is_alive, run.job.is_read),
        run.read_until if lifecycle.over else bool(run.shown),
        run.origin and run.origin.source,
        (
            *run.run_paths.values(),
            len(run.logs),
            *((each.firm, each.kept) for each in lifecycle.findings.open.values()),
        ),
        lifecycle.over and hash((*(each.data for each in run.consoles.values()),)),
    )


def _pusher_write(run: Run, pusher: Pusher, *, with_about: bool) -> Write:
    details = pusher.details
    about = encode(details.about) if with_about and details.about else None
    rank = LAUNCHER if details.launcher else details.rank
    return writes.save_pusher, run.id, rank, pusher_record(run, pusher), about


def _points_to_keep(run: Run, rank: Rank, points: Mapping[str, Series]) -> list[Series]:
    """Each tag is kept from the lowest rank that logs it, since the others' differ only by their batches."""
    lower = [each.writer.scalars.by_tag for other, each in run.ranks.items() if other < rank.details.rank]
    own = rank.writer.scalars.by_tag
    return [series for tag, series in points.items() if tag in own and not any(tag in each for each in lower)]
