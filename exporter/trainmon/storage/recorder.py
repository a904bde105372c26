"""Saves the monitor's runs to the history, and restores them from it. It changes no run that is in use."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.msgpack import encode

from trainmon.detect.curves.curves import FOLLOWED
from trainmon.detect.slowdown import Speed
from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.gpu import GpuSnapshot
from trainmon.model.point import Series
from trainmon.model.push_protocol import Push
from trainmon.model.run import base_name
from trainmon.model.run_status import NO_NOTES, Notes
from trainmon.monitor.deleted import Deletion
from trainmon.monitor.monitor import HISTORY, Monitor
from trainmon.monitor.options import Options
from trainmon.monitor.registry import Forgotten, Moved, client_key
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView
from trainmon.sources.poller import SourceHealth, in_thread
from trainmon.storage import lone_runs, reads, shelf, writes
from trainmon.storage.history import FAULTS, History, Write
from trainmon.storage.records import LAUNCHER, PRINTED, pusher_record, restore, run_record
from trainmon.storage.writes import GpuRows

log = logging.getLogger(__name__)
Kept = TypeVar("Kept")

REFRESH_SECONDS = 30.0
TIDY_SECONDS = 60.0


@dataclass(frozen=True)
class Retention:
    days: float
    max_bytes: int


class Saved(NamedTuple):
    signature: object  # None means that the history's copy cannot be trusted.
    clock: float


class Recorder:
    def __init__(self, monitor: Monitor, history: History, retention: Retention) -> None:
        self.history = history
        self.notes: dict[str, Notes] = {}
        self.gpu_labels: dict[str, tuple[int, str | None]] = {}  # Each UUID has its index and model.
        self.wake: Callable[[Sequence[str]], Awaitable[None]] | None = None  # It brings shelved runs back.
        self._monitor, self._registry, self._retention = monitor, monitor.registry, retention
        self._registry.journal = []
        self._saved: dict[Run, Saved] = {}
        self._gpu_rows = GpuRows()
        self._tidied = time.monotonic()
        self._epoch = time.time() - time.monotonic()
        self._lost = self._trimmed_runs = 0
        self._trims: deque[writes.Trim] = deque()  # The history's thread adds to it.
        self._collected: set[Path] = set()
        self._saved_alerts: list[AlertmanagerAlert] = []

    async def restore_current(self, now: float) -> None:
        self.notes = await self.history.read(reads.notes) or {}
        self._monitor.alerts = self._saved_alerts = await self.recall("alerts", list[AlertmanagerAlert]) or []
        self._monitor.speeds.fastest = await self.recall("speeds", dict[str, Speed]) or {}
        self._monitor.deleted.by_home = await self.recall("deleted", dict[str, list[Deletion]]) or {}
        self.gpu_labels = await self.recall("gpus", dict[str, tuple[int, str | None]]) or {}
        self._registry.archived = await self.history.read(reads.names) or set()
        if not self.history.health.error:  # A run that cannot be saved would alert again at every start.
            await self.load(
                await self.history.read(reads.current_names, now - self._monitor.options.keep_ended) or ()
            )

    async def load(self, names: Iterable[str]) -> None:
        """Bring runs back into the monitor, with any run that one of them may yet be joined to."""
        if not (names := list(names)):
            return
        await self.history.commit(self._journal_writes(time.time()))
        if (found := await self.history.read(reads.stored_runs, names)) is None:
            return
        runs = [*map(self._build, found)]
        for run in runs:
            if run.ranks and not run.lifecycle.over:
                await self._warm_up(run)
        for run in runs:
            if run.name in self._registry.archived and run.name not in self._registry.runs:
                self._saved[run] = Saved(_signature(run), time.monotonic())
                self._monitor.restore(run)
        self._registry.archived.difference_update(names)  # The history may have dropped some as too old.
        await self.load(
            run.previous for run in runs if run.undecided and run.previous in self._registry.archived
        )

    async def collect_lone_runs(self) -> None:
        """Take over the histories that `trainmon run` has written alone."""
        if self.history.health.error:
            return
        for path in await in_thread(lone_runs.released, self.history.path.parent):
            if path in self._collected:
                continue
            self._collected.add(path)  # One that fails is left where it is, for the next start.
            try:
                found = await in_thread(lone_runs.runs_in, path)
            except FAULTS as error:
                log.warning("history: cannot read %s: %s", path, error)
                continue
            await self.load({base_name(each.stored.name) for each in found} & self._registry.archived)
            changes: list[Write] = [(lone_runs.copy_gpu_readings, path)]
            for stored, announced in found:
                self._registry.take_in(run := self._build(stored), announced=announced)
                self._saved[run] = Saved(None, 0.0)
                changes += [*self._journal_writes(time.time()), *self._run_writes(run, time.time())]
                changes.append((lone_runs.copy_points, path, stored.name, run.name))
            if await asyncio.wrap_future(self.history.write(changes)):
                await in_thread(lone_runs.discard, path)
                self.notes = await self.history.read(reads.notes) or self.notes

    def keep(self, name: str, value: object) -> None:
        self.history.write([(writes.save_extra, name, encode(value))])

    async def recall(self, name: str, kind: type[Kept]) -> Kept | None:
        return await self.history.read(reads.extra, name, kind)

    async def find(self, name: str) -> RunView | None:
        """A run that has left the monitor is built anew for each caller."""
        if self.wake:
            await self.wake([name])
        self.history.write(self._journal_writes(time.time()))
        if run := self._monitor.runs.get(name):
            return RunView(run)
        stored = await self.history.read(reads.stored_runs, [name])
        return RunView(self._build(stored[0])) if stored else None

    async def save_push(self, push: Push, points: Mapping[str, Series]) -> None:
        """Return once a push that the monitor has just ingested would survive a kill."""
        run, now = self._registry.clients[client_key(push)], time.time()
        changes = [*self._journal_writes(now), *self._run_writes(run, now)]
        if (pusher := run.pusher_of(push)) and (push.entries or push.about or push.end):
            changes.append(_pusher_write(run, pusher, now, with_about=bool(push.about)))
        rank = run.ranks.get(push.rank) or run.earlier_ranks.get(push.rank)
        if push.launcher and points:
            changes.append((writes.save_points, run.name, now, PRINTED, [*points.values()]))
        elif rank and (kept := _points_to_keep(run, rank, points)):
            changes.append((writes.save_points, run.name, now, push.rank, kept))
        if changes:
            await self.history.commit(changes)

    def save_gpus(self, snapshot: GpuSnapshot) -> None:
        if rows := self._gpu_rows.add(snapshot, time.time()):
            self.history.write([(writes.save_gpus, rows)])
            labels = self.gpu_labels | {gpu.uuid: (gpu.index, gpu.name) for gpu in snapshot.readings}
            if labels != self.gpu_labels:
                self.gpu_labels = labels
                self.keep("gpus", labels)

    async def set_notes(self, notes: Mapping[str, Notes]) -> bool:
        """Return whether they were saved. They hold meanwhile, so that a second edit builds on the first."""
        now = time.time()
        changes = self._journal_writes(now)
        changes += [(writes.save_notes, name, now, encode(each)) for name, each in notes.items()]
        before = {name: self.notes.get(name, NO_NOTES) for name in notes}
        self.notes |= notes
        if not (saved := await self.history.commit(changes)):
            self.notes |= before
        return saved

    async def delete(self, names: Sequence[str]) -> bool:
        """Return whether the history has forgotten the runs too."""
        await self.load(self._registry.archived.intersection(names))
        self._monitor.delete(names, time.time())
        deleted = (writes.save_extra, "deleted", encode(self._monitor.deleted.by_home))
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
        self.history.write(changes)
        if self._monitor.alerts != self._saved_alerts:
            self._saved_alerts = self._monitor.alerts
            self.keep("alerts", self._saved_alerts)
        if self._monitor.speeds.fastest and (last or time.monotonic() - self._tidied > TIDY_SECONDS):
            self.keep("speeds", self._monitor.speeds.fastest)
        if time.monotonic() - self._tidied > TIDY_SECONDS:
            self._tidied = time.monotonic()
            self._release_saved()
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
        """Follow the registry's moves, deletions and evictions, in their order. A run that moved is then saved whole."""
        registry, changes = self._registry, list[Write]()
        journal, registry.journal = registry.journal or [], []
        for entry in journal:
            if isinstance(entry, Moved):
                if notes := self.notes.pop(entry.old, None):
                    self.notes[entry.new] = notes.joined(self.notes.get(entry.new, NO_NOTES))
                changes.append((writes.move_run, *entry, notes and encode(self.notes[entry.new])))
            elif isinstance(entry, Forgotten):
                self.notes.pop(entry.name, None)
                changes += [(writes.delete_run, entry.name), (shelf.discard, [entry.name])]
            elif entry in self._saved:
                changes += self._run_writes(entry, now)
                if registry.runs.get(entry.name) is not entry:
                    del self._saved[entry]
        if moved := {name for entry in journal if not isinstance(entry, Run) for name in entry}:
            self._release_saved()
            for run in filter(None, map(registry.runs.get, moved)):
                self._saved[run] = Saved(None, 0.0)
                changes += self._run_writes(run, now)
        return changes

    def _release_saved(self) -> None:
        """Let go of the runs that have left the monitor, as those on the shelf do without a word."""
        runs = self._registry.runs
        self._saved = {run: saved for run, saved in self._saved.items() if runs.get(run.name) is run}

    def _run_writes(self, run: Run, now: float, *, refresh: bool = False) -> Iterator[Write]:
        saved, clock, signature = self._saved.get(run), time.monotonic(), _signature(run)
        live = not run.lifecycle.over
        due = live and saved and (refresh or clock - saved.clock > REFRESH_SECONDS)
        if saved and saved.signature == signature and not due:
            return
        self._saved[run] = Saved(signature, clock)
        # Its files or its console log will be read again, so it is restored at every start.
        has_logs = (run.files and run.files.paths) or run.consoles.paths
        read_again = bool(has_logs) or not (run.pushers or run.earlier_ranks)
        record, item = encode(run_record(run)), encode(RunView(run).row())
        yield writes.save_run, run.name, now, live, read_again, record, item
        yield writes.keep_pushers, run.name, now, {*run.ranks, *run.earlier_ranks}
        if run.launcher and run.origin and run.origin.file:  # A file tells them again.
            yield writes.drop_points, run.name, PRINTED
        whole = saved and saved.signature is None
        ranks = run.earlier_ranks | run.ranks if whole else run.earlier_ranks
        for pusher in (*ranks.values(), *filter(None, [run.launcher])):
            yield _pusher_write(run, pusher, now, with_about=True)

    def _build(self, stored: reads.Stored) -> Run:
        return build_run(stored, self._monitor.options)

    async def _warm_up(self, run: Run) -> None:
        """Replay the latest points, so that the detectors know the run's level and what is wrong with it."""
        ranks = [rank for _, rank in sorted(run.ranks.items()) if rank.writer.scalars.contenders("loss")]
        if ranks:
            scalars, since = ranks[0].writer.scalars, ranks[0].details.started
            tags = [tag for role in FOLLOWED if (tag := scalars.tag_of(role))]
            onsets = [each.finding.step for each in run.lifecycle.findings.open.values() if each.finding.step]
            batch = await self.history.read(
                reads.latest_points, run.name, tags, since, min(onsets, default=None)
            )
            run.detectors.add_points(scalars, batch or {}, None)


def build_run(stored: reads.Stored, options: Options) -> Run:
    run = Run(stored.name, options, time.time())
    restore(run, stored.record, stored.pushers)
    return run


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
        run.files_read_until if lifecycle.over else bool(run.files),
        run.origin and run.origin.source,
        bool(run.read),
        lifecycle.over and hash((*run.consoles.ends.values(),)),
    )


def _pusher_write(run: Run, pusher: Pusher, now: float, *, with_about: bool) -> Write:
    details = pusher.details
    about = encode(details.about) if with_about and details.about else None
    rank = LAUNCHER if details.launcher else details.rank
    return writes.save_pusher, run.name, now, rank, encode(pusher_record(run, pusher)), about


def _points_to_keep(run: Run, rank: Rank, points: Mapping[str, Series]) -> list[Series]:
    """Each tag is kept from the lowest rank that logs it, since the others' differ only by their batches."""
    lower = [each.writer.scalars.by_tag for other, each in run.ranks.items() if other < rank.details.rank]
    own = rank.writer.scalars.by_tag
    return [series for tag, series in points.items() if tag in own and not any(tag in each for each in lower)]
