"""All live state."""

import math
import time
from collections import Counter
from collections.abc import Iterator

from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.errors import PushError
from trainmon.model.gpu import Container, GpuSnapshot
from trainmon.model.host import DiskReading, HostReading, ProbeTargets
from trainmon.model.logs import CaughtUp, ConsoleText, LogChunk, LogsGone, LogUpdate, Unreadable
from trainmon.model.push_protocol import Push, PushResponse
from trainmon.monitor.alert_log import merged
from trainmon.monitor.ingest import readings
from trainmon.monitor.ingest.console import ingest_console
from trainmon.monitor.ingest.files import ingest_chunk
from trainmon.monitor.ingest.push import ingest_push
from trainmon.monitor.options import Options
from trainmon.monitor.pushgateway_store import PushedGroups
from trainmon.monitor.registry import Registry
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.watchdog import check_timeouts
from trainmon.monitor.xid_log import XidLog
from trainmon.sources.health import SourceHealth, SourceId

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


class Monitor:
    def __init__(self, options: Options, now: float) -> None:
        self.options = options
        self.registry = Registry(options, now)
        self.runs = self.registry.runs
        self.groups = PushedGroups()
        self.sources: dict[SourceId, SourceHealth] = {}
        self.dropped: Counter[tuple[SourceId, str]] = Counter()
        self.unreadable: dict[str, dict[str, str]] = {}  # by watched directory and path: the reason
        self.last_gpus: GpuSnapshot | None = None  # however old; `gpus` is what may be shown
        self.xids = XidLog()
        self.hpc_jobs: dict[str, list[str]] = {}  # by GPU, or GPU.INSTANCE
        self.containers: dict[str, Container] = {}  # by the id of the device that each holds
        self.host: HostReading | None = None
        self.alerts: list[AlertmanagerAlert] = []
        self.probe_targets: dict[
            str, ProbeTargets
        ] = {}  # other threads read it, so it is replaced and never changed
        self._started = now

    @property
    def gpus(self) -> GpuSnapshot | None:
        return self.last_gpus if self.fresh(GPU) else None

    def fresh(self, source: SourceId) -> bool:
        """Whether a source's last reading may still be shown: a frozen number is a wrong one."""
        return source in self.sources and self.sources[source].fresh(time.monotonic())

    def exported_runs(self, now: float) -> Iterator[Run]:
        """Live runs first, so that a cap cuts the others."""
        keep = self.options.keep_ended
        for run in sorted(self.runs.values(), key=lambda run: -(run.lifecycle.ended or math.inf)):
            if run.caught_up and (
                run.lifecycle.ended is None or now - max(run.lifecycle.ended, self._started) < keep
            ):
                yield run

    def live_runs(self) -> list[Run]:
        return self.registry.live()

    def gpus_of(self, run: Run) -> list[tuple[int | None, str]]:
        """Ranks and UUIDs: as the client names them, or else where the run's processes hold memory."""
        named = {(number, uuid) for number, rank in run.ranks.items() for uuid in rank.details.gpus}
        if named:
            return [*sorted(named)]
        pids = run.resources.tree.pids if run.resources.tree else frozenset()
        holders = self.gpus.holders if self.gpus and pids else {}
        return [(None, uuid) for uuid, found in holders.items() if any(each.pid in pids for each in found)]

    def runs_by_pid(self) -> dict[int, str]:
        trees = ((run.name, run.resources.tree) for run in self.live_runs())
        return {pid: name for name, tree in trees if tree for pid in tree.pids}

    def ingest_gpus(self, snapshot: GpuSnapshot) -> None:
        self.last_gpus = snapshot
        by_uuid = {gpu.uuid: reading for gpu, reading in snapshot.readings.items()}
        for run in self._watched_runs():
            own = {uuid: by_uuid[uuid] for _, uuid in self.gpus_of(run) if uuid in by_uuid}
            readings.ingest_gpu_readings(run, own, time.time())

    @property
    def current_alerts(self) -> list[AlertmanagerAlert]:
        """While Alertmanager cannot be asked, none is known to be firing."""
        return self.alerts if self.fresh(ALERTMANAGER) else merged(self.alerts, ())

    def ingest_alerts(self, firing: list[AlertmanagerAlert]) -> None:
        self.alerts = merged(self.alerts, firing)

    def ingest_hpc_jobs(self, jobs: dict[str, list[str]]) -> None:
        self.hpc_jobs = jobs

    def ingest_containers(self, containers: dict[str, Container]) -> None:
        self.containers = containers

    def ingest_host(self, reading: HostReading) -> None:
        self.host = reading
        for run in self._watched_runs():
            run.resources.update(run.name, run.probe_targets.processes, reading)
            if run.name in reading.estimates:
                readings.ingest_tree(run, reading.estimates[run.name])

    def ingest_disks(self, reading: DiskReading) -> None:
        for run in self._watched_runs():
            run.resources.disk = reading.by_run.get(run.name)
            if run.resources.disk:
                readings.ingest_disk(run, run.resources.disk, time.time())

    def ingest_logs(self, update: LogUpdate, now: float) -> None:
        if isinstance(update, Unreadable):
            self.unreadable[update.source] = update.reasons
        elif isinstance(update, ConsoleText):
            if run := self.registry.run_for_log(update):
                ingest_console(run, update, now)
                check_timeouts(run, 0, now)
        else:
            self._take_files(update, now)

    def _take_files(self, update: LogChunk | CaughtUp | LogsGone, now: float) -> None:
        name = self.registry.name_at(update.place)
        if isinstance(update, LogChunk):
            source = SourceId("logdir", update.place.source)
            self.dropped[source, "damaged"] += update.content.damaged
            self.dropped[source, "tag_cap"] += ingest_chunk(self.registry.get_or_create(name), update, now)
        elif run := self.runs.get(name):
            if isinstance(update, CaughtUp):
                run.caught_up, run.files_known_until = True, 0.0
                check_timeouts(run, 0, now)
                run.free_detectors(now)
            elif run.pushers:
                run.files = None
            else:
                del self.runs[name]

    def ingest_push(self, push: Push, now: float) -> PushResponse:
        launched = self.registry.launched(push)
        name = launched.name if launched and push.launcher else push.run
        if name not in self.runs and len(self.probe_targets) >= self.options.max_runs:
            raise PushError(f"{len(self.probe_targets)} runs are live already, which is the limit")
        run = self.registry.get_or_create(name)
        if len(run.ranks) >= self.options.max_ranks and push.rank not in run.ranks and not push.launcher:
            raise PushError(f"{len(run.ranks)} ranks push to this run already, which is the limit")
        if launched and launched is not run and push.client not in run.retired_clients:
            self.registry.follow_name(launched, run, push, now)
        for reason, count in ingest_push(run, push, now).items():
            self.dropped[PUSH, reason] += count
        if push.memory:
            readings.ingest_allocators(run, now)
        self.registry.claim(push.log_dirs, run)
        pusher = run.launcher if push.launcher else run.ranks.get(push.rank)
        has_about = bool(not pusher or pusher.details.about)
        return PushResponse(run.name, run.lifecycle.state, run.quiet, has_about, self.options.beat)

    def tick(self, seconds: float, now: float) -> None:
        """Let `seconds` of silence pass for each run that we could have heard from."""
        blind = {source.path for source in self.sources if not self.fresh(source)}
        for run in self.live_runs():
            if run.pushers or not run.files or run.files.place.source not in blind:
                check_timeouts(run, seconds, now)
        self.registry.evict(now)
        self.probe_targets = {run.name: run.probe_targets for run in self.live_runs()}

    def _watched_runs(self) -> list[Run]:
        return [
            self.runs[name]
            for name in self.probe_targets
            if name in self.runs and not self.runs[name].lifecycle.over
        ]
