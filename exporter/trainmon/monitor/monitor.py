"""All live state."""

import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from trainmon.detect.console.advice import may_be_of_versions
from trainmon.model.alertmanager_alert import AlertmanagerAlert, AlertmanagerReading, Silence
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.gpu import Container, Gpu, GpuSnapshot, XidUpdate
from trainmon.model.host import DiskReading, HostReading, ProbeTargets, ProcessRef
from trainmon.model.logs import (
    FOUND,
    CaughtUp,
    Checkpoints,
    FoundJob,
    Idle,
    LogChunk,
    LogsGone,
    LogUpdate,
    Unreadable,
)
from trainmon.model.push_protocol import GpusState, Push, PushResponse
from trainmon.model.run_status import CardStatus, HitRun, RunStatus, Watched
from trainmon.monitor.alert_log import XidLog, merged
from trainmon.monitor.cards import Cards
from trainmon.monitor.ingest import readings
from trainmon.monitor.ingest.files import follow_chunk, on_caught_up, on_files_gone, read_chunk
from trainmon.monitor.ingest.push import Ingested, ingest_push
from trainmon.monitor.ingest.readings import Speeds, judge_pace
from trainmon.monitor.options import Options
from trainmon.monitor.pushgateway_store import PushedGroups
from trainmon.monitor.registry import Registry, client_key
from trainmon.monitor.retention import Deleted, without_files
from trainmon.monitor.routing.jobs import place_job
from trainmon.monitor.routing.launches import settle
from trainmon.monitor.routing.logs import LogRouter
from trainmon.monitor.routing.pushes import PushRouter, possible_names
from trainmon.monitor.run import gpus as run_gpus
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.verdict import evidence_of, judge
from trainmon.monitor.run.view import RunView
from trainmon.monitor.run.watchdog import check_timeouts, how_stuck
from trainmon.monitor.sweeps import Sweeps
from trainmon.sources.host.users import is_trusted
from trainmon.sources.poller import SourceHealth, SourceId

log = logging.getLogger(__name__)

GPU = SourceId("gpu")
XID = SourceId("xid")
HPC_JOBS = SourceId("hpc_jobs")
PODS = SourceId("pods")
HOST = SourceId("host")
DISK = SourceId("disk")
CONSOLE = SourceId("log")
JOBS = SourceId("jobs")
PUSH = SourceId("push")
HISTORY = SourceId("history")
ALERTMANAGER = SourceId("alertmanager")
JUDGING = SourceId("runs")
FAULT_SECONDS = 300.0  # A fault in judging a run is shown for so long after it last happened.
LATE_SECONDS = 86_400.0  # An end that a job has left on disk is news for so long.
TIE_SECONDS = run_gpus.LATE_SECONDS + 10  # For so long, a GPU fault may still explain a crash.
PACE_CHECKS = 8  # Waiting and speed are judged so many times in --stall-after.


class StillRunningError(Exception):
    """It holds the run's name."""


class Monitor:
    def __init__(self, options: Options, now: float) -> None:
        self.options = options
        self.registry = Registry(options, now)
        self.runs = self.registry.runs
        self._pushes, self._logs = PushRouter(self.registry), LogRouter(self.registry)
        self.deleted = Deleted()
        self._faults: dict[str, tuple[float, str]] = {}  # Keyed by the run's id.
        self.groups = PushedGroups()
        self.sources: dict[SourceId, SourceHealth] = {}
        self.dropped: Counter[tuple[SourceId, str]] = Counter()
        self.unreadable: dict[str, dict[str, str]] = {}  # Each watched directory's paths have their reasons.
        self.last_gpus: GpuSnapshot | None = None  # It may be old, so only `gpus` may be shown.
        self.xids, self.cards, self._gpus_read = XidLog(), Cards(), now
        self.hpc_jobs: dict[str, list[str]] = {}  # Keyed by GPU, or GPU.INSTANCE.
        self.containers: dict[str, Container] = {}  # Keyed by the id of the device that each holds.
        self.host: HostReading | None = None
        self.alerts: list[AlertmanagerAlert] = []
        self.silences: list[Silence] = []
        # Other threads read these two, so they are replaced and never changed.
        self.contested_gpus: frozenset[str] = frozenset()
        self.probe_targets: dict[str, ProbeTargets] = {}
        self._checked: set[tuple[str, str]] = set()
        self.speeds, self.users = Speeds(), set[str]()
        self.started, self._pace_due = now, 0.0

    @property
    def gpus(self) -> GpuSnapshot | None:
        return self.last_gpus if self.fresh(GPU) else None

    @property
    def known_gpus(self) -> list[Gpu]:
        """Those of the last reading, whether they answered or not, by their index."""
        last = self.last_gpus
        return sorted([*last.readings, *last.lost], key=lambda gpu: gpu.index) if last else []

    def fresh(self, source: SourceId) -> bool:
        """Whether a source's last reading may still be shown: a frozen number is a wrong one."""
        return source in self.sources and self.sources[source].fresh(time.monotonic())

    def view(self, name: str) -> RunView | None:
        run = self.runs.get(name)
        return RunView(run) if run and run.caught_up else None

    def views(self) -> list[RunView]:
        return [RunView(run) for run in self.runs.values() if run.caught_up]

    def note_sweeps(self) -> Sweeps:
        return Sweeps(self.runs.values()).mark_trials()

    def statuses(self, views: Iterable[RunView]) -> list[RunStatus]:
        """Each status also has the run's place in its sweep, which a message needs."""
        sweeps = self.note_sweeps()
        return [each.status(sweeps.trial_of(each)) for each in views]

    def count_users(self) -> int:
        """Those of runs that have left memory count too. One person may be known both by name and by number."""
        self.users |= {run.user for run in self.runs.values() if run.user}
        numbers = sum(map(str.isdecimal, self.users))
        return max(numbers, len(self.users) - numbers)

    def runs_of(self, command: str) -> list[RunView]:
        """Return the runs that one `trainmon run` has made."""
        return [RunView(run) for run in self.runs.values() if command and run.command == command]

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
                run.read_until,
                run.lifecycle.ended,
                run.lifecycle.state,
                run.lifecycle.findings.changes,
            )
            for run in self._exported(now, old=True)
        ]

    def _exported(self, now: float, old: bool) -> Iterator[Run]:
        for run in self.runs.values():
            ended = run.lifecycle.ended
            recent = ended is None or now - max(ended, self.started) < self.options.keep_ended
            if run.caught_up and recent and old == (ended is not None and not run.lifecycle.alertable):
                yield run

    def live_runs(self) -> list[RunView]:
        return [*map(RunView, self.registry.live())]

    def is_being_read(self, name: str) -> bool:
        """After a restart, nothing is known of a run until its files have been read again."""
        return name in self.runs and not self.runs[name].caught_up

    def gpus_of(self, name: str) -> list[tuple[int | None, str]]:
        return run_gpus.gpus_of(self.runs[name], self.gpus)

    def runs_by_pid(self) -> dict[int | None, str]:
        """Return the run of each process that holds a GPU for one."""
        holders = [each for found in self.gpus.holders.values() for each in found] if self.gpus else []
        runs = self.registry.live() if holders else ()
        return {each.pid: run.name for run in runs for each in run_gpus.own_holders(run, holders)}

    def gpu_pids(self) -> list[int]:
        """Another thread may call it."""
        holders = gpus.holders.values() if (gpus := self.last_gpus) else ()
        return [each.pid for found in holders for each in found if each.pid and each.computes]

    def found_jobs(self, now: float) -> list[FoundJob]:
        """Return the discovered jobs whose files are to be read again after a restart."""
        return [run.job for run in self._recent_runs(now) if run.job]

    def named_files(self, now: float) -> list[str]:
        """Return the log files that `trainmon run` has named, which are read again too."""
        launchers = filter(None, (run.launcher for run in self._recent_runs(now)))
        return [file for each in launchers for file in each.details.log_files]

    def _recent_runs(self, now: float) -> list[Run]:
        limit = self.options.keep_ended
        return [run for run in self.runs.values() if now - (run.lifecycle.ended or now) < limit]

    def watched(self, process: ProcessRef) -> Watched | None:
        runs = [run for run in self.runs.values() if run.job and run.job.process == process and run.caught_up]
        run = max(runs, key=lambda each: each.lifecycle.ended or math.inf, default=None)
        return Watched(run.job, RunView(run).status()) if run and run.job else None

    def card_statuses(self) -> list[CardStatus]:
        holders, found = self.gpus.holders if self.gpus else {}, []
        for gpu in self.known_gpus:
            fault = self.cards.faults.get(gpu.uuid)
            hit = [
                HitRun(f"{run.id}/{run.lifecycle.attempt}", run.name, run.lifecycle.state, run.step)
                for run in (self.runs.values() if fault else ())
                if fault and run_gpus.is_hit_by(run, fault)
            ]
            shown = [replace(each, ancestors=()) for each in holders.get(gpu.uuid, ())]
            found.append(CardStatus(gpu.index, gpu.uuid, shown, self.cards.trend(gpu.uuid), fault, hit))
        return found

    def archived_names(self, news: Push | LogUpdate) -> Sequence[str]:
        """Return the runs that must be loaded from the history before this is ingested."""
        registry, names, run_paths = self.registry, list[str](), list[str]()
        if isinstance(news, Push) and not self._pushes.known_run(news):
            names = [each for name in possible_names(news) for each in (name, f"{news.user}/{name}")]
        elif isinstance(news, LogChunk):
            names, run_paths = [news.location.run, news.location.long_name], news.run_paths
        elif isinstance(news, LogsGone):
            run_paths = [news.run_path]
        names += [name for run_path in run_paths for name in tuple(registry.archived_paths.get(run_path, ()))]
        return [name for name in names if name in registry.archived]

    @contextlib.contextmanager
    def guarding(self, run: Run | RunView) -> Iterator[None]:
        """A fault in judging or showing one run costs only that run, and is shown as that of a source."""
        try:
            yield
        except Exception as error:
            if run.id not in self._faults:
                log.exception("judging %s failed", run.name)
            self._faults[run.id] = time.monotonic(), f"cannot judge {run.name}: {error!r}"
            self._show_faults()

    def _show_faults(self) -> None:
        clock = time.monotonic()
        self._faults = {run: each for run, each in self._faults.items() if clock - each[0] < FAULT_SECONDS}
        if self._faults or JUDGING in self.sources:
            reason = max(self._faults.values(), default=(0, None))[1]
            self.sources[JUDGING] = SourceHealth(self.options.interval, clock, error=reason)

    def ingest_gpus(self, snapshot: GpuSnapshot, now: float) -> None:
        before, self.last_gpus = self.last_gpus, snapshot
        # Nobody knows who held a card while the driver hung, or while we were frozen.
        seconds, self._gpus_read = min(max(0, now - self._gpus_read), 2 * self.options.interval), now
        self.cards.take_snapshot(snapshot, seconds if before else 0, now)
        answers = {gpu.uuid: each for gpu, each in snapshot.readings.items()}
        lost = {gpu.uuid for gpu in snapshot.lost}
        contested: set[str] = set()
        for run in self._watched_runs():
            with self.guarding(run):
                uuids = {uuid for _, uuid in run_gpus.gpus_of(run, snapshot)}
                own = {
                    uuid: run_gpus.own_reading(run, answers[uuid], snapshot.holders.get(uuid, ()))
                    for uuid in uuids & answers.keys()
                }
                readings.ingest_gpu_readings(run, own, now, uuids & lost)
                run.detectors.gpus.is_shared = any(own[uuid] is not answers[uuid] for uuid in own)
                run_gpus.note_room(run, snapshot)
                contested.update(run_gpus.contested_gpus(run, snapshot))
        self.contested_gpus = frozenset(contested)
        self._tie_to_cards(self.runs.values(), now)

    def ingest_xids(self, update: XidUpdate) -> None:
        self.xids.take(update)
        for event in update.events:
            self.cards.take_xid(event)
        if update.events:
            self._tie_to_cards(self.runs.values(), update.events[-1].time)

    def _tie_to_cards(self, runs: Iterable[Run], now: float) -> None:
        """Blame a run's hang or recent crash on a faulty or crowded GPU, where the evidence fits."""
        if not ((gpus := self.last_gpus) and gpus.expected):
            return
        for run in runs:
            lifecycle = run.lifecycle
            is_recent = lifecycle.ended is None or (lifecycle.failure and now - lifecycle.ended < TIE_SECONDS)
            if is_recent and lifecycle.alertable:
                with self.guarding(run):
                    run_gpus.tie_to_cards(run, gpus, self.cards, now)
                    answered = now if gpus.outage else self._gpus_read
                    run.resources.awaits_driver = run_gpus.awaits_driver(run, answered, now)

    def _state_of_gpus(self, run: Run, now: float) -> GpusState:
        gpus, faults = self.last_gpus, self.cards.standing_faults
        if not (gpus and gpus.expected):
            return ""
        own = run.gpu_usage.fault
        if (own and own.needs != "nothing") or (
            run.gpu_usage.gpus and len(faults) >= len(gpus.readings) + len(gpus.lost)
        ):
            return "failed"
        is_answering = gpus.outage or now - self._gpus_read < 1.5 * self.options.interval
        return "" if not run.gpu_usage.gpus else "sound" if is_answering else "silent"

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
            run.user = run.user or next(
                (each.user for each in run.resources.processes.values() if each.user), ""
            )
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
        elif isinstance(update, LogChunk):
            copied = self._logs.is_copy(update)
            if self.options.in_container:  # Its names for the files' owners are not the host's.
                update = replace(update, user="")
            for chunk in () if self.deleted.covers(update) else update.trainings():
                if run := self._logs.run_for(chunk, now):
                    with self.guarding(run):
                        self._ingest_chunk(run, chunk, now, copied=copied)
        elif isinstance(update, Checkpoints):
            if run := self.registry.owner(update.run_path, math.inf):
                run.checkpoints = update.steps
        elif isinstance(update, FoundJob):
            place_job(self.registry, update, now)
        elif isinstance(update, Idle):
            self._logs.matcher.match_points(now)
        else:
            for run in self.registry.runs_in(update.run_path):
                with self.guarding(run):
                    (on_caught_up if isinstance(update, CaughtUp) else on_files_gone)(
                        run, update.run_path, now
                    )
                    self._logs.matcher.reconsider(run, now)

    def _ingest_chunk(self, run: Run, chunk: LogChunk, now: float, *, copied: bool) -> None:
        is_console, run.user = chunk.content.source == "console", run.user or chunk.user
        own, reading = read_chunk(run, chunk, now)
        if is_console and own not in run.shown_logs:  # It must not be blamed on a run whose log it is not.
            run = self._logs.matcher.detach_misplaced(run, now).get(own, run)
        # An evaluation before the first step may be dated 0, and would pass for a start from scratch.
        if run.undecided and (own.has_loss or not chunk.content.series):
            run.held.append((chunk, now))
        follow_chunk(run, own, reading, chunk, now, copied=copied)
        if chunk.location.source not in ("", FOUND):
            self.dropped[SourceId("logdir", chunk.location.source), "damaged"] += chunk.content.damaged
            self.dropped[SourceId("logdir", chunk.location.source), "tag_cap"] += reading.dropped
        settle(self.registry, run)
        if is_console and chunk.at_end:
            for each in self.registry.runs_in(own.run_path)[:1]:
                check_timeouts(each, 0, now)
                self._tie_to_cards([each], now)
                self._logs.matcher.reconsider(each, now)

    def ingest_push(self, push: Push, now: float, *, late: bool = False) -> tuple[PushResponse, Ingested]:
        """A `late` push was left on this host's disk, so its times are on our clock."""
        if late and now - push.sent > LATE_SECONDS and not self._pushes.known_run(push):
            now = push.sent
        run = self._pushes.run_for(push, now)
        if run.undecided and (push.entries or push.end or push.console or not run.held):
            run.held.append((push, now))
        ingested = Ingested()
        with self.guarding(run):
            ingested = ingest_push(run, push, now, 0.0 if late else now - push.sent)
            for reason, count in ingested.dropped.items():
                self.dropped[PUSH, reason] += count
            if push.entries and not run.lifecycle.over:
                self.speeds.note_training(run)
            if push.memory:
                readings.ingest_allocators(run, now)
            settle(self.registry, run)
        run = self.registry.clients[client_key(push)]
        with self.guarding(run):
            if push.client not in run.retired_clients:  # Its own points come first, and beat a guessed log's.
                self._logs.claim(run, push, now)
                self._logs.claim_earlier(run, push, now)
            if ingested.points:
                self._logs.matcher.reconsider(run, now)
        if push.end:
            self.note_sweeps()  # Its advice may be asked for, or saved for good, before the next tick.
            self._tie_to_cards([run], now)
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
            with self.guarding(run):
                response = replace(
                    response,
                    stuck=how_stuck(run),
                    reads_logs=bool(push.log_files or run.location) if push.job else None,
                    began_again=run.began_again,
                    findings=run.standing,
                    gpus=self._state_of_gpus(run, now),
                )
            if push.end and (failure := run.lifecycle.failure) and (failure.fault or failure.room):
                response = replace(response, diagnosis=asdict(replace(failure, traceback="")))
            response = replace(response, other_clients=pusher.other_clients if pusher else [])
            if (rank := run.first_rank) and (process := rank.details.process):
                response = replace(response, client_pid=process.pid)
        return response, ingested

    def unchecked_failures(self) -> list[tuple[str, Diagnosis]]:
        """Return each new failure that a version may explain, once, with its run's name. Only we may read our files."""
        failures = {
            (run.id, failure.traceback): (run.name, failure)
            for run in self.runs.values()
            if (failure := run.lifecycle.failure)
            and run.lifecycle.alertable
            and may_be_of_versions(failure)
            and is_trusted(run.user)
        }
        before, self._checked = self._checked, {*failures}
        return [each for key, each in failures.items() if key not in before and not each[1].versions]

    def ingest_versions(self, name: str, checked: Diagnosis) -> None:
        run = self.runs.get(name)
        if not (run and (failure := run.lifecycle.failure) and failure.traceback == checked.traceback):
            return
        if versions := checked.versions or self.speeds.changed_versions(run):
            run.fail(replace(failure, versions=versions), run.lifecycle.ended or 0)

    def delete(self, names: Sequence[str], now: float) -> None:
        """Forget runs that are in memory. Raise StillRunningError, and change nothing, if one would come back."""
        runs = [self.runs[name] for name in dict.fromkeys(names) if name in self.runs]
        for run in runs:
            abandoned = run.lifecycle.state == "stalled" and not any(each.reporting for each in run.pushers)
            if run.caught_up and not (run.lifecycle.over or abandoned):
                raise StillRunningError(run.name)
        for run in runs:
            self.deleted.add(run, self.registry, now)
        self.registry.forget(runs)

    def conclude(self) -> None:
        """Nothing more will be read, so a log that ends in an error is not waited for."""
        for run in self.registry.live():
            if error := run.fatal_error:
                judge(run, error.time, evidence_of(run, output_is_final=True))

    def tick(self, seconds: float, now: float) -> None:
        """Let `seconds` of silence pass for each run that we could have heard from."""
        registry, self._pace_due = self.registry, self._pace_due - seconds
        for run in [*registry.undecided.values()]:
            with self.guarding(run):
                settle(registry, run)
        blind = {source.path for source in self.sources if source.path and not self.fresh(source)}
        names = {gpu.uuid: gpu.name or "" for gpu in self.last_gpus.readings} if self.last_gpus else {}
        targets, gpus = {}, self.gpus
        outage = self.last_gpus if self.last_gpus and self.last_gpus.outage else None
        for run in registry.live():
            with self.guarding(run):
                if known := gpus or outage:
                    run_gpus.judge_use(run, known, self.cards, now)
                # The last load before the driver hung must not pass for work.
                if self.last_gpus and not gpus:
                    run.detectors.gpus.add({}, training=False)
                if run.pushers or not run.location or run.location.source not in blind:
                    check_timeouts(run, seconds, now)
                if self._pace_due <= 0:
                    judge_pace(run, now)
                    self.speeds.compare(run, (names.get(uuid, "") for uuid in run.gpu_usage.gpus))
                if not run.lifecycle.over:
                    targets[run.name] = run.probe_targets
        if self._pace_due <= 0:
            self._pace_due = self.options.stall_after / PACE_CHECKS
        self._tie_to_cards(self.runs.values(), now)
        self.note_sweeps()
        registry.evict(without_files(registry, now), now)
        self.probe_targets = targets
        self._show_faults()
        self._logs.matcher.match_points(now)

    def _watched_runs(self) -> list[Run]:
        return [
            self.runs[name]
            for name in self.probe_targets
            if name in self.runs and not self.runs[name].lifecycle.over
        ]
