"""Finds the GPUs and polls them."""

import contextlib
import logging
from collections.abc import Iterator

import pynvml

from trainmon.model.errors import SourceError
from trainmon.model.gpu import GpuSnapshot
from trainmon.sources.gpu.device import Device

log = logging.getLogger(__name__)

CAUSES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "no NVIDIA driver was found (libnvidia-ml.so.1); install one, or give the container the GPUs"
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded; see what nvidia-smi says",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA library and the loaded driver differ in version; reboot to finish the driver's upgrade"
    ),
}


class GpuSource:
    """Opens NVML at the first poll, and anew after a failure, so a driver that comes back is noticed."""

    def __init__(self) -> None:
        self._driver_version: str | None = None  # set while NVML is open
        self._devices: dict[int, Device] = {}
        self._failing: set[int] = set()

    def poll(self) -> Iterator[GpuSnapshot]:
        try:
            snapshot = self._snapshot()
        except pynvml.NVMLError as error:
            self._close()
            raise SourceError(CAUSES.get(error.value, f"NVML cannot read any GPU: {error}")) from None
        if not snapshot.readings:
            self._close()
            raise SourceError("the NVIDIA driver reports no GPU")
        yield snapshot

    def _snapshot(self) -> GpuSnapshot:
        if self._driver_version is None:
            pynvml.nvmlInit()
            self._driver_version = pynvml.nvmlSystemGetDriverVersion()
        readings, faults = {}, {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                if index not in self._devices:
                    self._devices[index] = Device(index)
                readings[self._devices[index].gpu] = self._devices[index].read()
            except pynvml.NVMLError as error:
                faults[index] = error
        if faults and not readings:
            raise next(iter(faults.values()))
        for index in sorted(faults.keys() - self._failing):
            log.warning("GPU %d cannot be read, so its metrics are left out: %s", index, faults[index])
        self._failing = set(faults)
        return GpuSnapshot(self._driver_version, readings)

    def _close(self) -> None:
        self._driver_version = None
        self._devices.clear()
        with contextlib.suppress(pynvml.NVMLError):  # it may never have opened
            pynvml.nvmlShutdown()
