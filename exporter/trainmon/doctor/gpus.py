"""The driver, and for each GPU what is missing and why."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from trainmon.doctor.verdict import Verdict, note, ok, problem
from trainmon.model.errors import SourceError
from trainmon.model.finding import Localized
from trainmon.model.gpu import Gpu, GpuReading, GpuSnapshot, recovery_name
from trainmon.model.gpu_fields import LAST_XID
from trainmon.model.gpu_layout import GpuLayout
from trainmon.model.translations import translated
from trainmon.settings.options import Settings
from trainmon.sources.gpu.profiling import MIN_GAP_SECONDS
from trainmon.sources.gpu.source import GpuSource
from trainmon.sources.gpu.xids import XidSource
from trainmon.sources.host.namespace import sees_host_pids

RESET = Localized(
    "stop its jobs and trainmon, and run nvidia-smi -r", "先停止卡上的任务和 trainmon，再运行 nvidia-smi -r"
)
FAULTS = {
    "ecc_uncorrected": Localized(
        f"has had uncorrectable memory errors; {RESET.en}", f"出现过无法纠正的显存错误；请{RESET.zh}"
    ),
    "remap_failed": Localized(
        "could not remap a bad memory row; have the card replaced", "未能重映射损坏的显存行；请更换这张卡"
    ),
}


def check_gpus(settings: Settings) -> Iterator[Verdict]:
    layout, warnings = settings.gpu_layout(settings.hostname)
    yield from (note(*translated(warning)) for warning in warnings)
    source = GpuSource(layout.quantities | FAULTS.keys())
    snapshot, outage = _poll_twice(source)
    if outage:
        yield Verdict("problem" if snapshot.expected else "note", translated(outage))
        return
    yield ok(f"driver {snapshot.driver_version}", f"驱动版本 {snapshot.driver_version}")
    watched = _xid_watched(source)
    for gpu, failure in snapshot.lost.items():
        if layout.devices.watches(gpu.index):
            title, reason = _title(gpu), translated(failure.reason)
            yield problem(f"{title} cannot be read: {reason.en}", f"{title} 无法读取：{reason.zh}")
    for gpu, reading in snapshot.readings.items():
        if layout.devices.watches(gpu.index):
            yield from _faults(gpu, reading)
            yield from _coverage(gpu, snapshot, layout, gpu in watched)
    if not sees_host_pids():
        fix = "share the host's PIDs with the container (--pid=host)"
        yield note(
            f"the processes that hold GPU memory are counted but not named; {fix}",
            "只能统计占用显存的进程数，无法得知是哪些进程；请让容器共享主机的 PID（--pid=host）",
        )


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
        action = recovery_name(reading.recovery_action)
        yield problem(
            f"GPU {gpu.index} needs the action {action}; to reset it, {RESET.en}; else reboot",
            f"GPU {gpu.index} 需要执行恢复操作 {action}；如需重置，请{RESET.zh}；否则请重启主机",
        )
    for quantity, fault in FAULTS.items():
        if reading.values.get(quantity):
            yield problem(f"GPU {gpu.index} {fault.en}", f"GPU {gpu.index} {fault.zh}")


def _coverage(gpu: Gpu, snapshot: GpuSnapshot, layout: GpuLayout, watched: bool) -> Iterator[Verdict]:
    name = _title(gpu)
    parts = {
        Localized(
            f"{name}, MIG {each.profile} with id {each.id}", f"{name}, MIG {each.profile}（id {each.id}）"
        ): own
        for each, own in snapshot.instances.get(gpu, {}).items()
    }
    for title, reading in (parts or {Localized(name, name): snapshot.readings[gpu]}).items():
        missing = {**reading.missing, **({} if watched else {LAST_XID: "the driver sends no events for it"})}
        details = _absent_series(missing, layout)
        if gpu.uuid not in snapshot.holders:
            reason = Localized("the driver does not list its processes", "驱动不列出卡上的进程")
            details.append(_absent(reason, "trainmon_gpu_processes"))
        yield Verdict("ok", title, tuple(details))


def _absent_series(missing: Mapping[str, str], layout: GpuLayout) -> list[Localized]:
    by_reason = defaultdict(list)
    for series in layout.series:
        if series.quantity in missing:
            by_reason[missing[series.quantity]].append(series.name.metric.name)
    return [_absent(translated(reason), ", ".join(names)) for reason, names in by_reason.items()]


def _absent(reason: Localized, names: str) -> Localized:
    return Localized(f"absent, since {reason.en}: {names}", f"缺少的指标（{reason.zh}）：{names}")


def _title(gpu: Gpu) -> str:
    return ", ".join(filter(None, (f"GPU {gpu.index}", gpu.name, gpu.uuid)))
