"""GPU readings as samples, named and labelled as dcgm-exporter's are."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from trainmon.model import metrics
from trainmon.model.gpu import (
    THROTTLE_REASONS,
    Gpu,
    GpuSnapshot,
    Holder,
    MigInstance,
    recovery_name,
    xid_kind,
)
from trainmon.model.gpu_fields import LAST_XID
from trainmon.model.gpu_layout import DIALECTS, HOST_LABELS, Devices, GpuLayout
from trainmon.model.metrics import Sample
from trainmon.monitor.monitor import HPC_JOBS, PODS, Monitor


def gpu_samples(monitor: Monitor, layout: GpuLayout) -> Iterator[Sample]:
    if not (snapshot := monitor.last_gpus):
        return
    jobs = monitor.hpc_jobs if monitor.fresh(HPC_JOBS) else {}
    containers = monitor.containers if monitor.fresh(PODS) else {}
    for gpu, instance, values in _devices(snapshot, monitor.gpus is not None, layout):
        # Only a privileged process hears the XIDs of MIG instances, so there silence does not mean 0.
        if (xid := monitor.xids.last_code(gpu)) or (xid == 0 and gpu not in snapshot.instances):
            values = {**values, LAST_XID: xid}
        identity = _identity(gpu, instance, layout)
        if held := next(filter(None, map(containers.get, _device_ids(gpu, instance))), None):
            identity.update(zip(layout.pod_labels, held, strict=True))
        for job in jobs.get(f"{gpu.index}.{instance.id}" if instance else str(gpu.index)) or [""]:
            labels = {
                dialects: identity | _context(dialects, layout, snapshot.driver_version, job)
                for dialects in DIALECTS.values()
            }
            for quantity, (metric, unit), dialects in layout.series:
                if (value := values.get(quantity)) is not None:
                    own = labels[dialects] | _xid(int(value)) if quantity == LAST_XID else labels[dialects]
                    yield Sample(metric, own, unit.convert(value))


def _devices(
    snapshot: GpuSnapshot, fresh: bool, layout: GpuLayout
) -> Iterator[tuple[Gpu, MigInstance | None, Mapping[str, float]]]:
    """Yield the chosen GPUs and instances. One that does not answer has no values, but keeps its last XID."""
    number = 0
    for gpu, reading in snapshot.readings.items():
        instances = snapshot.instances.get(gpu, {})
        if layout.devices.whole(gpu.index, bool(instances)):
            yield gpu, None, reading.values if fresh else {}
        for instance, own in instances.items():
            if layout.devices.instance(number):
                yield gpu, instance, own.values if fresh else {}
            number += 1
    for gpu, failure in snapshot.lost.items():
        if layout.devices.watches(gpu.index):
            yield gpu, None, failure.values if fresh else {}


def _device_ids(gpu: Gpu, instance: MigInstance | None) -> tuple[str, ...]:
    """Return the ids that a Kubernetes device plugin may use for the device."""
    if instance:
        return instance.uuid, f"nvidia{gpu.index}/gi{instance.id}"
    return gpu.uuid, f"nvidia{gpu.index}"


def _identity(gpu: Gpu, instance: MigInstance | None, layout: GpuLayout) -> dict[str, str]:
    model = gpu.name or ""
    labels = {
        "gpu": str(gpu.index),
        layout.uuid_label: gpu.uuid,
        "pci_bus_id": gpu.pci_bus_id or "",
        "device": f"nvidia{gpu.index}",
        "modelName": "-".join(model.split()) if layout.dashed_model_name else model,
    }
    if instance:
        labels |= {"GPU_I_PROFILE": instance.profile, "GPU_I_ID": str(instance.id)}
    return labels


def _context(dialects: tuple[str, ...], layout: GpuLayout, driver: str, job: str) -> dict[str, str]:
    labels = {HOST_LABELS[dialect]: layout.hostname for dialect in dialects}
    labels |= {name: driver for dialect in dialects for name in layout.driver_labels[dialect]}
    return {name: text for name, text in (labels | {"hpc_job": job}).items() if text}


def _xid(code: int) -> dict[str, str]:
    return {"err_code": str(code), "err_msg": xid_kind(code).meaning if code else "No Error"}


def gpu_health_samples(monitor: Monitor, devices: Devices) -> Iterator[Sample]:
    last, fresh = monitor.last_gpus, monitor.gpus
    # With no driver the first poll ends at once, so one that has not ended is waiting on a driver.
    yield Sample(metrics.GPU_EXPECTED, {}, int(last is None or last.expected))
    if last and last.out_of_reach:
        yield Sample(metrics.GPU_OUT_OF_REACH, {}, 1)
    runs = monitor.runs_by_pid()
    for gpu in monitor.known_gpus:
        if not devices.watches(gpu.index):
            continue
        yield Sample(metrics.GPU_UP, _labels(gpu), int(bool(fresh and gpu in fresh.readings)))
        if last and (fresh or last.outage):  # An outage is told once, and holds until the next reading.
            yield from _condition_samples(gpu, last)
        if fresh:
            yield from _holder_samples(gpu, fresh.holders.get(gpu.uuid, ()), runs)
    for (gpu, user, activity), seconds in monitor.cards.user_seconds.items():
        if devices.watches(gpu.index):
            labels = _labels(gpu) | {"user": user, "activity": activity}
            yield Sample(metrics.GPU_USER_SECONDS, labels, round(seconds, 3))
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


def _holder_samples(gpu: Gpu, holders: tuple[Holder, ...], runs: dict[int | None, str]) -> Iterator[Sample]:
    groups = defaultdict(list)
    for holder in holders:
        groups[holder.name, runs.get(holder.pid), holder.user].append(holder.memory_bytes)
    for texts, sizes in groups.items():
        named = zip(("process", "run", "user"), texts, strict=True)
        labels = _labels(gpu) | {key: text for key, text in named if text}
        yield Sample(metrics.GPU_PROCESSES, labels, len(sizes))
        if None not in sizes:
            yield Sample(metrics.GPU_PROCESS_MEMORY, labels, sum(filter(None, sizes)))


def _labels(gpu: Gpu) -> dict[str, str]:
    return {"gpu": str(gpu.index), "UUID": gpu.uuid} if gpu.uuid else {"gpu": str(gpu.index)}
