"""All live state."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainmon.model.alertmanager_alert import AlertmanagerAlert, AlertmanagerReading, Silence
from trainmon.model.gpu import Container, GpuSnapshot
from trainmon.model.host import DiskReading, HostReading, ProbeTargets
from trainmon.model.logs import CaughtUp, Checkpoints, ConsoleText, LogChunk, LogUpdate, Unreadable
from trainmon.model.push_protocol import Push, PushResponse
from trainmon.model.shelf import Woken
from trainmon.monitor.alert_log import XidLog, merged
from trainmon.monitor.deleted import Deleted, Deletion
from trainmon.monitor.ingest import readings
from trainmon.monitor.ingest.console import ingest_console
from trainmon.monitor.ingest.files import ingest_chunk, on_caught_up, on_files_gone
from trainmon.monitor.ingest.pace import Speeds, judge_pace
from trainmon.monitor.ingest.push import Ingested, ingest_push
from trainmon.monitor.log_router import LogRouter
from trainmon.monitor.options import Options
from trainmon.monitor.push_router import PushRouter, possible_names
from trainmon.monitor.pushgateway_store import PushedGroups
from trainmon.monitor.registry import Forgotten, Registry, client_key
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.view import RunView
from trainmon.monitor.run.watchdog import check_timeouts, how_stuck
from trainmon.monitor.shelf import Shelf
from trainmon.monitor.twins import Twins
from trainmon.sources.poller import SourceHealth, SourceId

GPU = SourceId("gpu")
XID = SourceId("xid")
HPC_JOBS = SourceId("hpc_jobs")
PODS = SourceId("pods")
HOST = SourceId("host")
DISK = SourceId("disk")
CONSOLE = SourceId("log")
PUSH = SourceId("push")
HISTORY = SourceId("history")
ALERTMANAGER = SourceId("alertmanager")
PACE_CHECKS = 8  # Waiting and speed are judged so many times in --stall-after.


class StillRunningError(Exception):
    """It holds the run's name."""


class Monitor:
    def __init__(self, options: Options, now: float) -> None:
        self.options = options
        self.registry = Registry(options, now)
        self.runs = self.registry.runs
        self._pushes, self._logs = PushRouter(self.registry), LogRouter(self.registry)
        self._twins = Twins(self.registry)
        self.deleted, self.shelf = Deleted(), Shelf(self.registry)
        self.groups = PushedGroups()
        self.sources: dict[SourceId, SourceHealth] = {}
        self.dropped: Counter[tuple[SourceId, str]] = Counter()
        self.unreadable: dict[str, dict[str, str]] = {}  # Each watched directory's paths have their reasons.
        self.last_gpus: GpuSnapshot | None = None  # It may be old, so only `gpus` may be shown.
        self.xids = XidLog()
        self.hpc_jobs: dict[str, list[str]] = {}  # Keyed by GPU, or GPU.INSTANCE.
        self.containers: dict[str, Container] = {}  # Keyed by the id of the device that each holds.
        self.host: HostReading | None = None
        self.alerts: list[AlertmanagerAlert] = []
        self.silences: list[Silence] = []
        # Other threads read this, so it is replaced and never changed.
        self.probe_targets: dict[str, ProbeTargets] = {}
        self.speeds = Speeds()
        self._started, self._pace_due = now, 0.0

    @property
    def gpus(self) -> GpuSnapshot | None:
        return self.last_gpus if self.fresh(GPU) else None

    def fresh(self, source: SourceId) -> bool:
        """Whether a source's last reading may still be shown: a frozen number is a wrong one."""
        return source in self.sources and self.sources[source].fresh(time.monotonic())

    def view(self, name: str) -> RunView | None:
        run = self.runs.get(name)
        return RunView(run) if run and run.caught_up else None

    def views(self) -> list[RunView]:
        return [RunView(run) for run in self.runs.values() if run.caught_up]

    def exported_runs(self, now: float, *, old: bool) -> Iterator[RunView]:
        """Live runs come first, so that a cap cuts the others. An `old` run was over before trainmon looked."""
        yield from map(
            RunView, sorted(self._exported(now, old), key=lambda run: -(run.lifecycle.ended or math.inf))
        )

    def old_runs_version(self, now: float) -> object:
        """Return something that changes whenever the exported old runs do."""
        return [
            (
                run.name,
                run.files_read_until,
                run.lifecycle.ended,
                run.lifecycle.state,
                run.lifecycle.findings.changes,
            )
            for run in self._exported(now, old=True)
        ]

    def _exported(self, now: float, old: bool) -> Iterator[Run]:
        for run in self.runs.values():
            ended = run.lifecycle.ended
            recent = ended is None or now - max(ended, self._started) < self.options.keep_ended
            if run.caught_up and recent and old == (ended is not None and not run.lifecycle.alertable):
                yield run

    def live_runs(self) -> list[RunView]:
        return [*map(RunView, self.registry.live())]

    def is_being_read(self, name: str) -> bool:
        """After a restart, nothing is known of a run until its files have been read again."""
        return name in self.runs and not self.runs[name].caught_up

    def gpus_of(self, name: str) -> list[tuple[int | None, str]]:
        """Return ranks and UUIDs: as the client names them, or else where the run's processes hold memory."""
        run = self.runs[name]
        named = {(number, uuid) for number, rank in run.ranks.items() for uuid in rank.details.gpus}
        if named:
            return [*sorted(named)]
        tree, gpus = run.resources.tree, self.gpus
        holders = gpus.holders if gpus else {}
        if tree and (
            held := [uuid for uuid, found in holders.items() if tree.pids & {each.pid for each in found}]
        ):
            return [(None, uuid) for uuid in held]
        # In a container, the driver does not say whose the memory is.
        if (
            not gpus
            or any(each.pid for found in holders.values() for each in found)
            or (tree and tree.uses_gpu is False)
        ):
            return []
        if run.launcher and run.launcher.details.gpus:
            return [(None, uuid) for uuid in run.launcher.details.gpus]
        only = [gpu.uuid for gpu in gpus.readings] if tree and len(gpus.readings) == 1 else []
        # A driver that lists no process may only be unable to, as it is in many containers.
        return [(None, uuid) for uuid in only if tree and (tree.uses_gpu or holders.get(uuid, True))]

    def runs_by_pid(self) -> dict[int, str]:
        trees = ((run.name, run.resources.tree) for run in self.registry.live())
        return {pid: name for name, tree in trees if tree for pid in tree.pids}

    def owner_of(self, chunk: LogChunk) -> str:
        """Return the name of the run that a chunk which has been read belongs to, if any."""
        run = self._logs.owner(chunk.place.home, chunk.time)
        return run.name if run else ""

    def archived_names(self, news: Push | LogUpdate) -> Sequence[str]:
        """Return the runs that must be loaded from the history before this is ingested."""
        by_home = self.registry.archived_homes
        if isinstance(news, Push):
            names = [] if self._pushes.known_run(news) else possible_names(news)
        elif isinstance(news, LogChunk):
            names = [news.place.run, news.place.long_name, *by_home.get(news.place.home, ())]
        else:
            names = [news.run, *by_home.get(news.path, ())] if isinstance(news, ConsoleText) else []
        return [name for name in names if name in self.registry.archived]

    def restore(self, run: Run) -> None:
        """Take a run from the history. A console log that was joined to it is about to be read again."""
        self.registry.restore(run)
        if run.pushers:
            self._twins.join(run)

    def ingest_gpus(self, snapshot: GpuSnapshot) -> None:
        self.last_gpus = snapshot
        by_uuid = {gpu.uuid: reading for gpu, reading in snapshot.readings.items()}
        for run in self._watched_runs():
            own = {uuid: by_uuid[uuid] for _, uuid in self.gpus_of(run.name) if uuid in by_uuid}
            readings.ingest_gpu_readings(run, own, time.time())

    @property
    def current_alerts(self) -> list[AlertmanagerAlert]:
        """While Alertmanager cannot be asked, none is known to be firing."""
        return self.alerts if self.fresh(ALERTMANAGER) else merged(self.alerts, ())

    def ingest_alerts(self, reading: AlertmanagerReading) -> None:
        self.alerts, self.silences = merged(self.alerts, reading.alerts), reading.silences

    def ingest_hpc_jobs(self, jobs: dict[str, list[str]]) -> None:
        self.hpc_jobs = jobs

    def ingest_containers(self, containers: dict[str, Container]) -> None:
        self.containers = containers

    def ingest_host(self, reading: HostReading) -> None:
        self.host = reading
        for run in self._watched_runs():
            run.resources.update(run.name, self.probe_targets[run.name].processes, reading)
            if run.name in reading.estimates:
                readings.ingest_tree(run, reading.estimates[run.name])

    def ingest_disks(self, reading: DiskReading) -> None:
        for run in self._watched_runs():
            run.resources.disk = reading.by_run.get(run.name)
            if run.resources.disk:
                readings.ingest_disk(run, run.resources.disk, time.time())

    def ingest_logs(self, update: LogUpdate, now: float) -> None:
        if self.deleted.covers(update):
            return
        if isinstance(update, Unreadable):
            self.unreadable[update.source] = update.reasons
        elif isinstance(update, Woken):
            self.shelf.remove(update.name, now)
        elif isinstance(update, ConsoleText):
            if run := self._logs.run_for_console(update):
                run.read[update.file] = update.path, update.modified
                ingest_console(run, update, now)
                check_timeouts(run, 0, now)
                self.registry.settle(run)
                if update.at_end and run.name in self.runs:
                    self._twins.join(run)
        elif isinstance(update, LogChunk):
            source, copied = SourceId("logdir", update.place.source), self._logs.is_copy(update)
            self.dropped[source, "damaged"] += update.content.damaged
            for chunk in self._logs.launches_in(update):
                run = self._logs.run_for(chunk)
                run.read[chunk.file] = chunk.place.home, chunk.modified
                self.dropped[source, "tag_cap"] += ingest_chunk(run, chunk, now, copied=copied)
                self.registry.settle(run)
        elif isinstance(update, Checkpoints):
            if run := self._logs.owner(update.place.home, math.inf):
                run.checkpoints = update.steps
        else:
            for run in self._logs.runs_at(update.place):
                (on_caught_up if isinstance(update, CaughtUp) else on_files_gone)(run, now)
                self._twins.join(run)

    def ingest_push(self, push: Push, now: float, *, late: bool = False) -> tuple[PushResponse, Ingested]:
        """A `late` push was left on this host's disk, so its times are on our clock."""
        if late and not self._pushes.known_run(push):  # Only the end of a run that we watched is news now.
            now = min(now, push.sent)
        run = self._pushes.run_for(push, now)
        ingested = ingest_push(run, push, now, 0.0 if late else now - push.sent)
        for reason, count in ingested.dropped.items():
            self.dropped[PUSH, reason] += count
        if push.memory:
            readings.ingest_allocators(run, now)
        if push.client not in run.retired_clients:
            self._logs.claim(run, push)
        self.registry.settle(run)
        run = self.registry.clients[client_key(push)]
        if ingested.points:
            self._twins.join(run)
        pusher = run.pusher_of(push)
        has_about = bool(not pusher or pusher.details.about)
        response = PushResponse(
            run.name,
            run.lifecycle.state,
            run.quiet,
            has_about,
            self.options.beat,
            run.step,
            has_loss=bool(run.origin),
            has_client=bool(run.ranks),
        )
        if push.launcher:
            response = replace(response, stuck=how_stuck(run), findings=run.lifecycle.standing)
        return response, ingested

    def delete(self, names: Sequence[str], now: float) -> None:
        """Forget runs that are in memory or on the shelf. Raise StillRunningError, and change nothing, if one would come back."""
        runs = [self.runs[name] for name in dict.fromkeys(names) if name in self.runs]
        for run in runs:
            abandoned = run.lifecycle.state == "stalled" and not any(each.reporting for each in run.pushers)
            if run.caught_up and not (run.lifecycle.over or abandoned):
                raise StillRunningError(run.name)
        for run in runs:
            for home, since, until in self._logs.periods_of(run):
                # A file server's clock may be ahead of ours.
                self.deleted.add(home, Deletion(since, until, max(now, run.files_read_until)))
        self.registry.forget(runs)
        for shelved in filter(None, map(self.shelf.runs.get, names)):
            for home in shelved.homes:
                self.deleted.add(home, Deletion(0.0, math.inf, now))
            self.shelf.remove(shelved.name, now)
            self.registry.record(Forgotten(shelved.name))

    def conclude(self) -> None:
        """Nothing more will be read, so a log that ends in an error is not waited for."""
        for run in self.registry.live():
            if error := run.fatal_error:
                run.fail(error.diagnosis, error.time)

    def tick(self, seconds: float, now: float) -> None:
        """Let `seconds` of silence pass for each run that we could have heard from."""
        self.registry.settle_all()
        blind = {source.path for source in self.sources if source.path and not self.fresh(source)}
        for run in self.registry.live():
            if run.pushers or not run.files or run.files.place.source not in blind:
                check_timeouts(run, seconds, now)
        self._pace_due -= seconds
        if self._pace_due <= 0:
            self._pace_due = self.options.stall_after / PACE_CHECKS
            self._judge_paces(now)
        self.registry.evict_ended(now)
        self.probe_targets = {run.name: run.probe_targets for run in self.registry.live()}

    def _judge_paces(self, now: float) -> None:
        names = {gpu.uuid: gpu.name or "" for gpu in self.last_gpus.readings} if self.last_gpus else {}
        for run in self.registry.live():
            judge_pace(run, now)
            self.speeds.compare(run, (names.get(uuid, "") for uuid in run.resources.gpu_usage.gpus))

    def _watched_runs(self) -> list[Run]:
        return [
            self.runs[name]
            for name in self.probe_targets
            if name in self.runs and not self.runs[name].lifecycle.over
        ]
