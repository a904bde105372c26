"""The exporter's parts, wired together."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainmon.client.exporter_client import ExporterClient
from trainmon.client.outcomes import discard_outcome, read_outcomes
from trainmon.jobs.source import JobSource
from trainmon.model.address import Address
from trainmon.model.errors import SourceError
from trainmon.model.gpu import GpuSnapshot, XidUpdate
from trainmon.model.logs import FoundJob, Idle, LogUpdate, RunFiles, Unreadable
from trainmon.model.push_protocol import Push, PushResponse
from trainmon.model.run_status import WatchRequest
from trainmon.model.tags import TagRules
from trainmon.monitor.monitor import (
    ALERTMANAGER,
    CONSOLE,
    DISK,
    GPU,
    HOST,
    HPC_JOBS,
    JOBS,
    PODS,
    XID,
    Monitor,
)
from trainmon.monitor.options import Options
from trainmon.monitor.registry import new_id
from trainmon.notify.chat_settings import usable_chats
from trainmon.notify.deliveries import Deliveries
from trainmon.notify.direct import notifying
from trainmon.notify.message import Links, reachable
from trainmon.notify.notifier import Notifier
from trainmon.notify.outbox import outbox_samples
from trainmon.settings.options import Settings
from trainmon.sources.alertmanager import Alertmanager
from trainmon.sources.gpu.hpc_jobs import poll_jobs
from trainmon.sources.gpu.source import GpuSource
from trainmon.sources.gpu.xids import XidSource
from trainmon.sources.host.packages import with_versions
from trainmon.sources.host.processes import ProcessSource
from trainmon.sources.host.space import DiskSource
from trainmon.sources.logs.console import ConsoleGlobs
from trainmon.sources.logs.directory import LogDirectory, watch_directories
from trainmon.sources.logs.formats import format_of
from trainmon.sources.poller import Poller, SourceHealth, SourceId, in_thread
from trainmon.sources.push import parse_push
from trainmon.storage.recorder import Recorder, Retention, recording
from trainmon.web.access import Access
from trainmon.web.api.edits import silence_routes
from trainmon.web.api.runs import Api, status_routes
from trainmon.web.api.watch import watch_routes
from trainmon.web.app import create_app
from trainmon.web.metrics.scrape import VERSION
from trainmon.web.server import serving

log = logging.getLogger(__name__)

FLUSH_TIMEOUT, VERSIONS_TIMEOUT = 3.0, 1.0
OUTCOME_BEATS = 4


class Exporter:
    def __init__(
        self, settings: Settings, monitor: Monitor, recorder: Recorder, deliveries: Deliveries
    ) -> None:
        self.deliveries = deliveries
        self.after_push: Callable[[Push], Awaitable[None]] | None = None
        self.monitor, self.address = monitor, settings.listen
        self._settings, self._recorder = settings, recorder
        self._pollers: list[Poller[Any]] = []
        self._log_pollers: list[Poller[Any]] = []
        self._gpu_pollers: list[Poller[Any]] = []
        self._jobs: JobSource
        self._jobs_poller: Poller[Any]
        self._loop = asyncio.get_running_loop()
        self._watched = [directory.resolve() for directory in settings.logdir]
        url = settings.alertmanager_url
        self.alertmanager = Alertmanager(url, settings.data_dir) if url else None

    def start(self, gpus: GpuSource, address: Address) -> None:
        self.address = address
        monitor, settings = self.monitor, self._settings
        processes = ProcessSource(
            lambda: monitor.probe_targets, settings.interval, own_container=settings.own_container
        )
        if settings.demo:
            self._start_demo()
        else:
            self._start_gpus(gpus)
        self._host_poller = self._poll(HOST, processes.poll, monitor.ingest_host)
        self._poll(DISK, DiskSource(lambda: monitor.probe_targets).poll, monitor.ingest_disks)
        if settings.hpc_job_mapping_dir:
            self._poll(HPC_JOBS, partial(poll_jobs, settings.hpc_job_mapping_dir), monitor.ingest_hpc_jobs)
        if settings.kubernetes:
            from trainmon.sources.gpu.pods import PodSource  # gRPC is an extra, and takes 20 MiB.

            self._poll(PODS, PodSource(settings.pod_resources_kubelet_socket).poll, monitor.ingest_containers)
        if self.alertmanager:
            self._poll(ALERTMANAGER, self.alertmanager.poll, monitor.ingest_alerts)
        if settings.log:
            self._poll_logs(CONSOLE, ConsoleGlobs(settings.log).poll)
        for logs in watch_directories(settings.logdir, settings.host_logdir):
            self._poll_directory(logs)
        is_off = settings.no_discover or settings.transient or settings.own_container
        known = monitor.found_jobs(time.time())
        holders = tuple if is_off else monitor.gpu_pids
        self._jobs = JobSource(holders, self._is_read, known, monitor.options.tags, settings.keep_ended)
        self._jobs.named_files += monitor.named_files(time.time())
        self._jobs_poller = self._poll_logs(JOBS, self._jobs.poll)
        for poller in self._pollers:
            poller.start()

    def _start_gpus(self, gpus: GpuSource) -> None:
        def ingest_xids(update: XidUpdate) -> None:
            self.monitor.ingest_xids(update)
            if update.events:
                gpus.read_all_next()

        self._gpu_pollers = [
            self._poll(GPU, gpus.poll, self._ingest_gpus),
            self._poll(XID, XidSource(lambda: gpus.session).poll, ingest_xids),
        ]

    def _start_demo(self) -> None:
        from trainmon.demo.gpus import SimulatedGpus
        from trainmon.demo.trainings import start_trainings

        settings, gpus = self._settings, SimulatedGpus()
        settings.data_dir.mkdir(parents=True, exist_ok=True)
        logs = Path(tempfile.mkdtemp(prefix="demo-", dir=settings.data_dir)).resolve()
        self._poll(GPU, gpus.poll, self._ingest_gpus)
        self._poll(XID, gpus.poll_xids, self.monitor.ingest_xids)
        self._poll_directory(LogDirectory(logs, excluded=set(map(str, self._watched))))
        start_trainings(
            ExporterClient(f"http://{self.address.local}", settings.token), gpus, logs, settings.stall_after
        )

    def watch(self, directory: Path) -> None:
        """Watch one more log directory, unless it lies in one that is watched."""
        if not any(map(directory.is_relative_to, self._watched)):
            self._poll_directory(LogDirectory(directory, excluded=set(map(str, self._watched)))).start()
            self._watched.append(directory)

    def _is_read(self, file: str) -> bool:
        """Whether --logdir or --log reads the file."""
        path = Path(file)
        if any(fnmatch(file, os.path.abspath(os.path.expanduser(each))) for each in self._settings.log):
            return True
        below = (path.relative_to(each).parent.parts for each in self._watched if path.is_relative_to(each))
        return bool(format_of(path.name)) and any(
            not any(name.startswith(".") for name in each) for each in below
        )

    async def follow(self, request: WatchRequest | FoundJob) -> None:
        """Return once the job's files have been read, unless that takes long."""
        self._jobs.requests.append(request)
        if await _flush([self._jobs_poller]):
            # The kernel tells an exit status only to one who has asked before.
            self.monitor.tick(0, time.time())
            await _flush([self._host_poller])

    def stop(self) -> None:
        for poller in self._pollers:
            poller.stop()

    def _poll(
        self, source: SourceId, poll: Callable[[], Iterable[Any]], apply: Callable[[Any], None]
    ) -> Poller[Any]:
        health = self.monitor.sources[source] = SourceHealth(self._settings.interval)
        self._pollers.append(Poller(" ".join(source).strip(), poll, apply, health, len(self._pollers)))
        return self._pollers[-1]

    def _poll_directory(self, logs: LogDirectory) -> Poller[Any]:
        poller = self._poll_logs(
            SourceId("logdir", logs.name), partial(logs.poll, max(1, self._settings.interval))
        )

        def order(files: RunFiles, skip: bool) -> None:
            logs.skipped.orders.append((files, skip))
            if not skip:
                poller.poll_now()

        self._recorder.watch(logs.name, order)
        return poller

    def _poll_logs(self, source: SourceId, poll: Callable[[], Iterable[LogUpdate]]) -> Poller[Any]:
        def poll_with_history() -> Iterator[LogUpdate]:
            for update in poll():
                if names := self.monitor.archived_names(update):
                    asyncio.run_coroutine_threadsafe(self._recorder.load(names), self._loop).result()
                yield update

        self._log_pollers.append(self._poll(source, poll_with_history, self._ingest_logs))
        return self._log_pollers[-1]

    async def ingest_push(self, push: Push) -> PushResponse:
        """Return once the push would survive a kill."""
        pollers = []
        if self._settings.own_container:  # The host's paths mean nothing here.
            push = replace(push, log_files=[])
        self._jobs.named_files += push.log_files
        if push.launcher and push.end:
            # A job's last points may change its verdict, and an XID its cause, so both are read first.
            pollers += self._log_pollers if push.log_dirs or push.nearby_dirs else []
            pollers += self._gpu_pollers if push.end.outcome == "failed" else []
        if pollers:
            await self._ingest_push(replace(push, end=None))
            await _flush(pollers)
        response = await self._ingest_push(push)
        if push.end:
            await self.check_versions()
        if self.after_push:
            await self.after_push(push)
        return replace(response, chats=await self.deliveries.keys())

    async def _ingest_push(self, push: Push, *, late: bool = False) -> PushResponse:
        await self._recorder.load(self.monitor.archived_names(push))
        response, ingested = self.monitor.ingest_push(push, time.time(), late=late)
        await self._recorder.save_push(push, ingested.points)
        return response

    async def check_versions(self) -> None:
        for name, failure in self.monitor.unchecked_failures():
            with contextlib.suppress(asyncio.TimeoutError):
                self.monitor.ingest_versions(
                    name, await asyncio.wait_for(in_thread(with_versions, failure), VERSIONS_TIMEOUT)
                )

    async def ingest_outcomes(self) -> None:
        """Take the ends and the histories that jobs have left while no exporter answered."""
        await self._recorder.collect_lone_runs()
        for path, body in await in_thread(read_outcomes, self.address.port):
            try:
                await self._ingest_push(parse_push(body), late=True)
            except Exception as error:  # One bad file must not keep the exporter from starting.
                log.warning("ignoring %s: %s", path, error)
            await in_thread(discard_outcome, path)

    def _ingest_gpus(self, snapshot: GpuSnapshot) -> None:
        self.monitor.ingest_gpus(snapshot, time.time())
        self._recorder.save_gpus(snapshot)

    def _ingest_logs(self, update: LogUpdate) -> None:
        if isinstance(update, Unreadable):
            for path, reason in list(update.reasons.items())[:10]:
                log.warning("cannot read %s in %s: %s", path, update.source or "--log", reason)
        self.monitor.ingest_logs(update, time.time())
        if isinstance(update, Idle):
            self._recorder.archive_old_runs(update, time.time())


async def _flush(pollers: Iterable[Poller[Any]]) -> bool:
    """Return whether all have been read in time. They poll side by side."""
    deadline, flushes = time.monotonic() + FLUSH_TIMEOUT, [each.flush() for each in pollers]
    with contextlib.suppress(asyncio.TimeoutError):
        for done in flushes:
            await asyncio.wait_for(done.wait(), deadline - time.monotonic())
    return all(done.is_set() for done in flushes)


@contextlib.asynccontextmanager
async def exporting(settings: Settings, server: socket.socket | None = None) -> AsyncIterator[Exporter]:
    if settings.kubernetes and find_spec("grpc") is None:
        raise SourceError('--kubernetes needs gRPC. Run `pip install "trainmon[kubernetes]"`.')
    options = Options(
        interval=settings.interval,
        stall_after=settings.stall_after,
        keep_ended=settings.keep_ended,
        max_tags=settings.max_tags,
        max_series=settings.max_series,
        in_container=settings.own_container,
        tags=TagRules.parse(settings.tags),
    )
    monitor = Monitor(options, time.time())
    names = (settings.hostname.lower(), urlsplit(settings.public_url or "").hostname or "")
    layout, warnings = settings.gpu_layout(settings.hostname)
    for warning in warnings:
        log.warning("%s", warning)
    direct = settings.notify == "direct"
    # The page of a `trainmon run` is gone by the time that someone follows the link.
    links = Links(settings.public_url or (None if settings.transient else reachable(settings.page)))
    notifier = Notifier(
        usable_chats() if direct else [], settings.language, links, transient=settings.transient
    )
    outboxes = notifier.outboxes
    api = Api(monitor, settings.hostname, sends_directly=bool(outboxes), page=settings.page)
    deliveries = Deliveries(settings.hostname, settings.relay_url, settings.token, may_send=direct)
    access = Access(settings.token, settings.widened, names)
    roots = [str(each.absolute()) for each in settings.logdir]
    reading = new_id(
        VERSION, roots, settings.tags, settings.max_tags, settings.stall_after, settings.host_logdir
    )
    retention = Retention(settings.history_days, settings.history_mib * 2**20, reading)
    chat_samples = partial(outbox_samples, outboxes) if direct else tuple
    async with contextlib.AsyncExitStack() as stack:
        recorder = await stack.enter_async_context(recording(monitor, settings.data_dir, retention))
        exporter = Exporter(settings, monitor, recorder, deliveries)
        await exporter.ingest_outcomes()  # They come before any push of a later launch.
        app = create_app(api, recorder, exporter.ingest_push, access, layout, chat_samples)
        app.add_routes(status_routes(api, recorder, deliveries.of, deliveries.chats))
        app.add_routes(watch_routes(monitor, None if settings.own_container else exporter.follow))
        app.add_routes(silence_routes(exporter.alertmanager, monitor))
        if outboxes:
            deliveries.feed = await stack.enter_async_context(
                notifying(settings, monitor, notifier, recorder)
            )
        address = await stack.enter_async_context(serving(app, settings.listen, server))
        exporter.start(
            GpuSource(layout.quantities, settings.interval, lambda: monitor.contested_gpus), address
        )
        stack.callback(exporter.stop)
        for work in (_tick(monitor, recorder), _watch_outcomes(exporter)):
            stack.callback(asyncio.create_task(work).cancel)
        yield exporter
        if settings.transient:
            await api.show_the_end()


async def _watch_outcomes(exporter: Exporter) -> None:
    """A job may give up on us just as we start, or while we are frozen. So we look once soon, and then seldom."""
    for beats in itertools.count():
        await asyncio.sleep(exporter.monitor.options.beat)
        try:
            if beats % OUTCOME_BEATS == 0:
                await exporter.ingest_outcomes()
            await exporter.check_versions()
        except Exception:
            log.exception("taking the outcomes that jobs have left failed")


async def _tick(monitor: Monitor, recorder: Recorder) -> None:
    period = monitor.options.beat
    while True:
        start = time.monotonic()
        await asyncio.sleep(period)
        # Time for which we were frozen ourselves is nobody's silence.
        watched = min(time.monotonic() - start, 2 * period)
        try:
            monitor.tick(watched, time.time())
            recorder.sweep(time.time())
        except Exception:
            log.exception("judging the runs failed")
