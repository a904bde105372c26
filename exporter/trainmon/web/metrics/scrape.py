"""Everything in /metrics."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version

from trainmon.model import metrics
from trainmon.model.gpu_layout import GpuLayout
from trainmon.model.metrics import Sample
from trainmon.monitor.monitor import CONSOLE, Monitor
from trainmon.sources.poller import SourceId
from trainmon.web.metrics.exposition import Family, families_of, render
from trainmon.web.metrics.gpu_samples import gpu_health_samples, gpu_samples
from trainmon.web.metrics.host_samples import host_samples, process_samples
from trainmon.web.metrics.run_samples import run_samples

log = logging.getLogger(__name__)
VERSION = version("trainmon")
ROOM_STEPS = 100


class Scraper:
    def __init__(self, monitor: Monitor, hostname: str, gpu_layout: GpuLayout, page: str = "") -> None:
        self._monitor, self._hostname, self._gpu_layout, self._page = monitor, hostname, gpu_layout, page
        # There may be a thousand old runs, which never change, so their text is written once.
        self._old: dict[str, Family] = {}
        self._old_version: object = None
        self._old_dropped = 0

    def scrape(self, more: Iterable[Sample] = ()) -> bytes:
        monitor = self._monitor
        parts: list[Callable[[], Iterable[Sample]]] = [
            lambda: gpu_samples(monitor, self._gpu_layout),
            lambda: gpu_health_samples(monitor, self._gpu_layout.devices),
            self._run_samples,
            lambda: host_samples(monitor),
            monitor.groups.samples,
            lambda: _own_samples(monitor, self._hostname),
            process_samples,
        ]
        samples: list[Sample] = []
        for part in parts:
            try:
                samples.extend(part())
            except Exception:
                log.exception("a part of the scrape failed; the rest is served")
        return render([*samples, *more], self._old)

    def _run_samples(self) -> list[Sample]:
        """Old runs get the room that the others leave under the cap."""
        monitor, now, cap = self._monitor, time.time(), self._monitor.options.max_series
        samples, dropped = run_samples(
            monitor.exported_runs(now, old=False), cap, self._page, monitor.guarding
        )
        room = cap - len(samples)
        room -= room % (1 + cap // ROOM_STEPS)  # The text then outlasts small changes in the live runs.
        if (latest := (room, monitor.old_runs_version(now))) != self._old_version:
            old, self._old_dropped = run_samples(
                monitor.exported_runs(now, old=True), room, self._page, monitor.guarding
            )
            self._old, self._old_version = families_of(old), latest
        return [*samples, Sample(metrics.SERIES_DROPPED, {}, dropped + self._old_dropped)]


def _own_samples(monitor: Monitor, hostname: str) -> Iterator[Sample]:
    yield Sample(metrics.BUILD_INFO, {"version": VERSION, "Hostname": hostname}, 1)
    clock = time.monotonic()
    for source, health in monitor.sources.items():
        labels = _labels(source)
        yield Sample(metrics.SOURCE_UP, labels, int(health.up(clock)))
        if (age := health.age(clock)) is not None:
            yield Sample(metrics.SOURCE_AGE, labels, round(age, 3))
        if health.duration is not None:
            yield Sample(metrics.SOURCE_DURATION, labels, round(health.duration, 6))
    for path, reasons in monitor.unreadable.items():
        yield Sample(
            metrics.SOURCE_UNREADABLE, _labels(SourceId("logdir", path) if path else CONSOLE), len(reasons)
        )
    for (source, reason), count in monitor.dropped.items():
        yield Sample(metrics.SOURCE_DROPPED, _labels(source) | {"reason": reason}, count)


def _labels(source: SourceId) -> dict[str, str]:
    return {"source": source.kind, "path": source.path} if source.path else {"source": source.kind}
