"""Everything in /metrics."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version

from trainmon.model import metrics
from trainmon.model.gpu_layout import GpuLayout
from trainmon.model.series import Sample
from trainmon.monitor.monitor import Monitor
from trainmon.sources.health import SourceId
from trainmon.web.metrics.gpu_health_samples import gpu_health_samples
from trainmon.web.metrics.gpu_samples import gpu_samples
from trainmon.web.metrics.host_samples import host_samples
from trainmon.web.metrics.run_samples import run_samples

log = logging.getLogger(__name__)
VERSION = version("trainmon")


def scrape(monitor: Monitor, hostname: str, gpu_layout: GpuLayout, page: str = "") -> list[Sample]:
    parts: list[Callable[[], Iterable[Sample]]] = [
        lambda: gpu_samples(monitor, gpu_layout),
        lambda: gpu_health_samples(monitor, gpu_layout.devices),
        lambda: run_samples(monitor.exported_runs(time.time()), monitor.options.max_series, page),
        lambda: host_samples(monitor),
        monitor.groups.samples,
        lambda: _own_samples(monitor, hostname),
    ]
    samples: list[Sample] = []
    for part in parts:
        try:
            samples.extend(part())
        except Exception:
            log.exception("a part of the scrape failed; the rest is served")
    return samples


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
        yield Sample(metrics.SOURCE_UNREADABLE, _labels(SourceId("logdir", path)), len(reasons))
    for (source, reason), count in monitor.dropped.items():
        yield Sample(metrics.SOURCE_DROPPED, _labels(source) | {"reason": reason}, count)


def _labels(source: SourceId) -> dict[str, str]:
    return {"source": source.kind, "path": source.path} if source.path else {"source": source.kind}
