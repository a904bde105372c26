"""The exporter's parts, wired together."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from trainmon.cli.settings import Settings
from trainmon.model.logs import LogUpdate, Unreadable
from trainmon.model.tags import TagRules
from trainmon.monitor.health import Health, SourceId
from trainmon.monitor.monitor import CONSOLE, DISK, GPU, HOST, HPC_JOBS, XID, Monitor
from trainmon.monitor.options import Options
from trainmon.monitor.poller import Poller
from trainmon.sources.gpu.hpc_jobs import poll_jobs
from trainmon.sources.gpu.source import GpuSource
from trainmon.sources.gpu.xids import XidSource
from trainmon.sources.host.disks import DiskSource
from trainmon.sources.host.processes import ProcessSource
from trainmon.sources.logs.console import ConsoleGlobs
from trainmon.sources.logs.directory import watch_directories
from trainmon.web.access import Access
from trainmon.web.app import create_app
from trainmon.web.server import serving

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def exporting(settings: Settings) -> AsyncIterator[Monitor]:
    options = Options(
        interval=settings.interval,
        stall_after=settings.stall_after,
        keep_ended=settings.keep_ended,
        max_tags=settings.max_tags,
        max_series=settings.max_series,
        tags=TagRules.parse(settings.tags),
    )
    monitor = Monitor(options, time.time())
    names = (settings.hostname.lower(), urlsplit(settings.public_url or "").hostname or "")
    layout, warnings = settings.gpu_layout(settings.hostname)
    for warning in warnings:
        log.warning("%s", warning)
    app = create_app(monitor, Access(settings.token, settings.widened, names), settings.hostname, layout)
    pollers = _pollers(monitor, settings, GpuSource(layout.quantities))
    async with serving(app, settings.listen):
        for poller in pollers:
            poller.start()
        ticker = asyncio.create_task(_tick(monitor))
        try:
            yield monitor
        finally:
            ticker.cancel()
            for poller in pollers:
                poller.stop()


def _pollers(monitor: Monitor, settings: Settings, gpus: GpuSource) -> list[Poller[Any]]:
    def poller(
        source: SourceId, poll: Callable[[], Iterable[Any]], apply: Callable[[Any], None]
    ) -> Poller[Any]:
        monitor.sources[source] = Health(settings.interval)
        return Poller(" ".join(source).strip(), poll, apply, monitor.sources[source])

    def take_logs(update: LogUpdate) -> None:
        if isinstance(update, Unreadable):
            for path, reason in list(update.reasons.items())[:10]:
                log.warning("cannot read %s in %s: %s", path, update.source, reason)
        monitor.take_logs(update, time.time())

    job_files = settings.hpc_job_mapping_dir
    processes = ProcessSource(lambda: monitor.wanted, settings.interval, own_container=settings.own_container)
    return [
        poller(GPU, gpus.poll, monitor.take_gpus),
        poller(XID, XidSource(lambda: gpus.session).poll, monitor.xids.take),
        *([poller(HPC_JOBS, partial(poll_jobs, job_files), monitor.take_hpc_jobs)] if job_files else []),
        poller(HOST, processes.poll, monitor.take_host),
        poller(DISK, DiskSource(lambda: monitor.wanted).poll, monitor.take_disks),
        *([poller(CONSOLE, ConsoleGlobs(settings.log).poll, take_logs)] if settings.log else []),
        *(
            poller(SourceId("logdir", each.name), partial(each.poll, max(1, settings.interval)), take_logs)
            for each in watch_directories(settings.logdir, settings.host_logdir)
        ),
    ]


async def _tick(monitor: Monitor) -> None:
    period = min(1.0, monitor.options.interval)
    while True:
        start = time.monotonic()
        await asyncio.sleep(period)
        # Time for which we were frozen ourselves is nobody's silence.
        watched = min(time.monotonic() - start, 2 * period)
        try:
            monitor.tick(watched, time.time())
        except Exception:
            log.exception("judging the runs failed")
