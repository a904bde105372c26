"""GPU readings as samples, labelled as dcgm-exporter labels them."""

from collections.abc import Iterator

from trainmon.model.gpu import GpuSnapshot
from trainmon.model.gpu_fields import DCGM_FIELDS
from trainmon.model.series import Sample


def gpu_samples(snapshot: GpuSnapshot, hostname: str) -> Iterator[Sample]:
    for gpu, reading in snapshot.readings.items():
        labels = {
            "gpu": str(gpu.index),
            "UUID": gpu.uuid,
            "pci_bus_id": gpu.pci_bus_id or "",
            "device": f"nvidia{gpu.index}",
            "modelName": gpu.name or "",
            "Hostname": hostname,
            "DCGM_FI_DRIVER_VERSION": snapshot.driver_version,
        }
        for field in DCGM_FIELDS:
            if (value := field.value(reading)) is not None:
                yield Sample(field.metric, labels, value)
