"""GPU metrics that dcgm-exporter lacks: availability, faults, and the processes that hold memory."""

from collections import defaultdict
from collections.abc import Iterator

from trainmon.model import metrics
from trainmon.model.gpu import THROTTLE_REASONS, Gpu, GpuSnapshot, Holder, recovery_name
from trainmon.model.gpu_layout import Devices
from trainmon.model.series import Sample
from trainmon.model.xids import xid_kind
from trainmon.monitor.monitor import Monitor


def gpu_health_samples(monitor: Monitor, devices: Devices) -> Iterator[Sample]:
    last, fresh = monitor.last_gpus, monitor.gpus
    # With no driver the first poll ends at once, so one that has not ended is waiting on a driver.
    yield Sample(metrics.GPU_EXPECTED, {}, int(last is None or last.expected))
    if last and last.out_of_reach:
        yield Sample(metrics.GPU_OUT_OF_REACH, {}, 1)
    runs = monitor.runs_by_pid()
    gpus = [*last.readings, *last.lost] if last else []
    for gpu in gpus:
        if not devices.watches(gpu.index):
            continue
        yield Sample(metrics.GPU_UP, _labels(gpu), int(bool(fresh and gpu in fresh.readings)))
        if fresh:
            yield from _condition_samples(gpu, fresh)
            yield from _holder_samples(gpu, fresh.holders.get(gpu.uuid, ()), runs)
    for count, (gpu, code, time) in monitor.xids.counts.values():
        if devices.watches(gpu.index):
            labels, kind = _labels(gpu) | {"xid": str(code)}, xid_kind(code)
            yield Sample(metrics.GPU_XIDS, labels, count)
            described = labels | {"severity": kind.severity, "meaning": kind.meaning, "advice": kind.action}
            yield Sample(metrics.GPU_LAST_XID, described, round(time, 3))


def _condition_samples(gpu: Gpu, snapshot: GpuSnapshot) -> Iterator[Sample]:
    reading = snapshot.readings.get(gpu)
    action = (reading or snapshot.lost[gpu]).recovery_action
    if action is not None:
        yield Sample(metrics.GPU_RECOVERY, _labels(gpu) | {"action": recovery_name(action)}, action)
    if reading and (bits := reading.clock_event_reasons) is not None:
        # Each reason is a series, since PromQL cannot test a bit.
        for reason, bit in THROTTLE_REASONS.items():
            yield Sample(metrics.GPU_THROTTLED, _labels(gpu) | {"reason": reason}, int(bool(bits & bit)))


def _holder_samples(gpu: Gpu, holders: tuple[Holder, ...], runs: dict[int, str]) -> Iterator[Sample]:
    groups = defaultdict(list)
    for holder in holders:
        groups[holder.name, runs.get(holder.pid) if holder.pid else None].append(holder.memory_bytes)
    for (name, run), sizes in groups.items():
        labels = _labels(gpu) | {key: text for key, text in (("process", name), ("run", run)) if text}
        yield Sample(metrics.GPU_PROCESSES, labels, len(sizes))
        if None not in sizes:
            yield Sample(metrics.GPU_PROCESS_MEMORY, labels, sum(filter(None, sizes)))


def _labels(gpu: Gpu) -> dict[str, str]:
    return {"gpu": str(gpu.index), "UUID": gpu.uuid} if gpu.uuid else {"gpu": str(gpu.index)}
