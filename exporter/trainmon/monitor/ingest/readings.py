"""Feeds the host's and the GPUs' readings to a run's detectors."""

from collections.abc import Mapping

from trainmon.detect.growth import DISK, GPU_MEMORY, HOST_MEMORY, Sample, Subject
from trainmon.model.gpu import GpuReading
from trainmon.model.host import Space, TreeUsage
from trainmon.monitor.run.resources import GpuUsage
from trainmon.monitor.run.run import Run


def ingest_gpu_readings(run: Run, readings: Mapping[str, GpuReading], now: float) -> None:
    stepping = (
        run.lifecycle.seconds_since_progress <= run.lifecycle.timeout().usual + 2 * run.options.interval
    )
    training = stepping and not run.phase and run.step is not None
    # A job that has died without a word may have left its GPUs to another.
    if not run.pushers or run.resources.tree or any(each.reporting for each in run.pushers):
        _add_up(run.resources.gpu_usage, run.detectors.gpus.now, readings, training=training)
        launched = max(run.lifecycle.relaunches, default=run.lifecycle.began or now)
        run.resources.gpu_usage.note_use(readings, launched, now)
    run.detectors.gpus.add(readings, training=training)
    # The allocator's own figure is better where there is one, since the driver's includes the cache.
    if not any(rank.details.memory for rank in run.ranks.values()):
        spaces = [(each.memory_free_bytes, each.memory_used_bytes) for each in readings.values()]
        if known := [(free, used) for free, used in spaces if free is not None and used is not None]:
            free, used = min(known)
            _add(run, GPU_MEMORY, used, free, now)


def _add_up(
    usage: GpuUsage, before: Mapping[str, GpuReading], readings: Mapping[str, GpuReading], *, training: bool
) -> None:
    for uuid, reading in readings.items():
        then = before[uuid].energy_millijoules if uuid in before else None
        if then is not None and (reading.energy_millijoules or 0) >= then:
            usage.joules = (usage.joules or 0) + ((reading.energy_millijoules or 0) - then) / 1000
        if training and reading.utilization_percent is not None:
            usage.utilization_sum += reading.utilization_percent
            usage.readings += 1


def ingest_allocators(run: Run, now: float) -> None:
    if allocators := [memory for rank in run.ranks.values() if (memory := rank.details.memory)]:
        fullest = min(allocators, key=lambda memory: memory.capacity - memory.peak)
        usage = run.resources.gpu_usage
        usage.pressure = max(usage.pressure, fullest.pressure or 0.0)
        _add(run, GPU_MEMORY, fullest.peak, max(0, fullest.capacity - fullest.peak), now)


def ingest_tree(run: Run, tree: TreeUsage) -> None:
    if tree.memory_bytes is not None:
        _add(run, HOST_MEMORY, tree.memory_bytes, tree.available_bytes, tree.time)


def ingest_disk(run: Run, disk: Space, now: float) -> None:
    _add(run, DISK, disk.size - disk.free, disk.free, now)


def _add(run: Run, subject: Subject, used: float, free: float, now: float) -> None:
    writer = run.primary
    if (
        run.lifecycle.state != "running"
        or run.lifecycle.last_progress is None
        or (writer and writer.step is None)
    ):
        return  # Memory is meant to grow while a job loads.
    time_left = writer.time_left(run.plan) if writer else None
    run.detectors.add_usage(subject, Sample(now, used, run.step), free, time_left)
