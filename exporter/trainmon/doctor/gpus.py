"""The driver, and for each GPU what is missing and why."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from trainmon.doctor.verdict import Verdict
from trainmon.model.errors import SourceError
from trainmon.model.gpu import Gpu, GpuReading, GpuSnapshot, recovery_name
from trainmon.model.gpu_fields import LAST_XID
from trainmon.model.gpu_layout import GpuLayout
from trainmon.settings.options import Settings
from trainmon.sources.gpu.profiling import MIN_GAP_SECONDS
from trainmon.sources.gpu.source import GpuSource
from trainmon.sources.gpu.xids import XidSource
from trainmon.sources.host.namespace import sees_host_pids

RESET = "stop its jobs and trainmon, and run nvidia-smi -r"
FAULTS = {
    "ecc_uncorrected": f"has had uncorrectable memory errors; {RESET}",
    "remap_failed": "could not remap a bad memory row; have the card replaced",
}


def check_gpus(settings: Settings) -> Iterator[Verdict]:
    layout, warnings = settings.gpu_layout(settings.hostname)
    yield from (Verdict("note", warning) for warning in warnings)
    source = GpuSource(layout.quantities | FAULTS.keys())
    snapshot, outage = _poll_twice(source)
    if outage:
        yield Verdict("problem" if snapshot.expected else "note", outage)
        return
    yield Verdict("ok", f"driver {snapshot.driver_version}")
    watched = _xid_watched(source)
    for gpu, failure in snapshot.lost.items():
        if layout.devices.watches(gpu.index):
            yield Verdict("problem", f"{_title(gpu)} cannot be read: {failure.reason}")
    for gpu, reading in snapshot.readings.items():
        if layout.devices.watches(gpu.index):
            yield from _faults(gpu, reading)
            yield from _coverage(gpu, snapshot, layout, gpu in watched)
    if not sees_host_pids():
        fix = "share the host's PIDs with the container (--pid=host)"
        yield Verdict("note", f"the processes that hold GPU memory are counted but not named; {fix}")


def _poll_twice(source: GpuSource) -> tuple[GpuSnapshot, str | None]:
    """Poll twice, since rates need two readings. An outage also yields a snapshot before it is raised."""
    snapshots: list[GpuSnapshot] = []
    try:
        snapshots.extend(source.poll())
        time.sleep(2 * MIN_GAP_SECONDS)
        snapshots.extend(source.poll())
    except SourceError as error:
        return snapshots[-1], str(error)
    return snapshots[-1], None


def _xid_watched(source: GpuSource) -> frozenset[Gpu]:
    try:
        return next(XidSource(lambda: source.session).poll()).watched
    except SourceError:
        return frozenset()


def _faults(gpu: Gpu, reading: GpuReading) -> Iterator[Verdict]:
    if reading.recovery_action:
        fix = f"to reset it, {RESET}; else reboot"
        yield Verdict(
            "problem", f"GPU {gpu.index} needs the action {recovery_name(reading.recovery_action)}; {fix}"
        )
    for quantity, fault in FAULTS.items():
        if reading.values.get(quantity):
            yield Verdict("problem", f"GPU {gpu.index} {fault}")


def _coverage(gpu: Gpu, snapshot: GpuSnapshot, layout: GpuLayout, watched: bool) -> Iterator[Verdict]:
    instances = snapshot.instances.get(gpu, {})
    parts = {f"{_title(gpu)}, MIG {each.profile} with id {each.id}": own for each, own in instances.items()}
    for title, reading in (parts or {_title(gpu): snapshot.readings[gpu]}).items():
        missing = {**reading.missing, **({} if watched else {LAST_XID: "the driver sends no events for it"})}
        details = _absent_series(missing, layout)
        if gpu.uuid not in snapshot.holders:
            details.append("absent, since the driver does not list its processes: trainmon_gpu_processes")
        yield Verdict("ok", title, tuple(details))


def _absent_series(missing: Mapping[str, str], layout: GpuLayout) -> list[str]:
    by_reason = defaultdict(list)
    for series in layout.series:
        if series.quantity in missing:
            by_reason[missing[series.quantity]].append(series.name.metric.name)
    return [f"absent, since {reason}: {', '.join(names)}" for reason, names in by_reason.items()]


def _title(gpu: Gpu) -> str:
    return ", ".join(filter(None, (f"GPU {gpu.index}", gpu.name, gpu.uuid)))
