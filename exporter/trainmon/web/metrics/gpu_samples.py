"""GPU readings as samples, named and labelled as dcgm-exporter's are."""

from collections.abc import Iterator, Mapping

from trainmon.model.gpu import Gpu, GpuSnapshot, MigInstance
from trainmon.model.gpu_fields import LAST_XID
from trainmon.model.gpu_layout import DIALECTS, HOST_LABELS, GpuLayout
from trainmon.model.series import Sample
from trainmon.model.xids import xid_kind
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
    yield from ((gpu, None, {}) for gpu in snapshot.lost if layout.devices.watches(gpu.index))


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
