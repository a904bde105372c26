"""The host, its runs' processes and our own process as series."""

import resource
from collections.abc import Iterator, Mapping

import psutil

from trainmon.model import metrics
from trainmon.model.metrics import Metric, Sample
from trainmon.model.push_protocol import Allocator
from trainmon.monitor.monitor import DISK, HOST, Monitor


def host_samples(monitor: Monitor) -> Iterator[Sample]:
    host = monitor.host if monitor.fresh(HOST) else None
    if host:
        yield from _known(
            {}, {metrics.HOST_AVAILABLE: host.memory.free, metrics.HOST_LIMIT: host.memory.size}
        )
    if host and (shared := host.shared_memory):
        yield from _known({}, {metrics.SHM_FREE: shared.free, metrics.SHM_SIZE: shared.size})
    for run in monitor.live_runs():
        labels, resources = {"run": run.name}, run.resources
        if host and (tree := resources.tree):
            yield from _known(
                labels,
                {
                    metrics.RUN_MEMORY: tree.memory_bytes,
                    metrics.RUN_HEADROOM: tree.available_bytes,
                    metrics.RUN_READ: resources.read.total,
                    metrics.RUN_WRITTEN: resources.written.total,
                },
            )
        if monitor.fresh(DISK) and (disk := resources.disk):
            yield from _known(labels, {metrics.RUN_DISK_FREE: disk.free, metrics.RUN_DISK_SIZE: disk.size})
        for number, details in run.live_ranks.items():
            if memory := details.memory:
                yield from _known(labels | {"rank": str(number)}, _allocator_values(memory))
        for rank, uuid in monitor.gpus_of(run.name):
            of_rank = {} if rank is None else {"rank": str(rank)}
            yield Sample(metrics.RUN_GPU, labels | of_rank | {"UUID": uuid}, 1)


def _allocator_values(memory: Allocator) -> dict[Metric, float | None]:
    return {
        metrics.ALLOCATED: memory.allocated,
        metrics.ALLOCATED_PEAK: memory.peak,
        metrics.RESERVED: memory.reserved,
        metrics.PRESSURE: memory.pressure,
        metrics.ALLOC_RETRIES: memory.retries,
        metrics.ALLOC_FAILURES: memory.failures,
    }


def _known(labels: Mapping[str, str], values: Mapping[Metric, float | None]) -> Iterator[Sample]:
    return (Sample(metric, labels, value) for metric, value in values.items() if value is not None)


def process_samples() -> Iterator[Sample]:
    """These have the names of prometheus_client's, whose import would take 1 MiB."""
    we = psutil.Process()
    memory, limit = we.memory_info(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    for name, meaning, value in (
        ("virtual_memory_bytes", "Virtual memory.", memory.vms),
        ("resident_memory_bytes", "Resident memory.", memory.rss),
        ("start_time_seconds", "When the exporter started.", we.create_time()),
        ("cpu_seconds_total", "User and system CPU time.", sum(we.cpu_times()[:2])),
        ("open_fds", "Open file descriptors.", we.num_fds()),
        ("max_fds", "The limit on open file descriptors.", limit),
    ):
        yield Sample(Metric(f"process_{name}", "counter" if "total" in name else "gauge", meaning), {}, value)
