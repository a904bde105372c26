"""Finding and polling the GPUs."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import pynvml

from trainmon.model.errors import SourceError
from trainmon.model.gpu import ALWAYS_READ, RESET, Gpu, GpuFailure, GpuSnapshot
from trainmon.sources.gpu.answers import GONE, NEEDS_RESET, describe
from trainmon.sources.gpu.device import Device

PCI_DEVICES = Path("/sys/bus/pci/devices")


class Outage(NamedTuple):
    reason: str
    expected: bool  # This outage alone shows that the host should have a working GPU.
    out_of_reach: bool = False  # The host has a GPU, but we have no library for it, as in a plain container.


NO_GPU = Outage("the NVIDIA driver reports no GPU that this process may open", expected=False)


def outage_of(error: pynvml.NVMLError) -> Outage:
    match error.value:
        case pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            advice = "install one, or give the container the GPUs"
            return Outage(f"no NVIDIA driver was found (libnvidia-ml.so.1); {advice}", False, card_present())
        case pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
            # Clusters put one image, driver included, on their CPU nodes too.
            return Outage("the NVIDIA driver is not loaded; see what nvidia-smi says", card_present())
        case pynvml.NVML_ERROR_NO_PERMISSION:
            return Outage("this user may not open /dev/nvidiactl; check its owner and mode", expected=False)
        case pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            advice = "reboot to finish the driver's upgrade, or reload the driver and restart trainmon"
            return Outage(f"the NVIDIA library and the loaded driver differ in version; {advice}", True)
        case pynvml.NVML_ERROR_UNKNOWN:
            advice = "see dmesg; a container that has lost its GPUs must be restarted"
            return Outage(f"NVML fails with an unknown error; {advice}", expected=True)
    return Outage(f"no GPU can be read: {describe(error)}", expected=True)


def card_present() -> bool:
    """Return whether the PCI bus has a display or 3D controller from NVIDIA."""
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith("0x10de") and kind.startswith("0x03"):
                return True
    return False


log = logging.getLogger(__name__)

MAX_POLLS_SKIPPED = 20
MAX_SECONDS_SKIPPED = 60.0
# The slow calls are made once in so many polls, and at least as often as dcgm-exporter makes them.
SLOW_POLLS, SLOW_SECONDS = 8, 30.0


class Session(NamedTuple):
    """One opening of NVML, and the GPUs found in it."""

    began: float
    gpus: tuple[Gpu, ...]


class GpuSource:
    """The GPU poller. It opens NVML at the first poll and after each outage, so it notices a recovery."""

    def __init__(
        self,
        quantities: Collection[str] = (),
        interval: float = SLOW_SECONDS,
        contested: Callable[[], Collection[str]] = tuple,
    ) -> None:
        """`contested` gives the UUIDs of the cards on which it matters now which process works."""
        self._contested, self._polls = contested, 0
        self._slow_polls = max(1, min(SLOW_POLLS, int(SLOW_SECONDS / interval)))
        self.session: Session | None = None  # The XID thread reads it, so it is replaced and never mutated.
        self._wanted = ALWAYS_READ.union(quantities)
        self._devices: dict[int, Device] = {}
        self._known: dict[str, Gpu] = {}  # This holds every GPU that was ever opened, by UUID.
        self._lost: dict[Gpu, GpuFailure] = {}
        self._outage: Outage | None = None
        self._driver = ""  # The version is a label, so it is kept during an outage.
        self._tried_at = 0.0
        self._backoff = self._skipped = 0  # Both count polls.

    def poll(self) -> Iterator[GpuSnapshot]:
        if self._outage and self._backing_off():
            raise SourceError(self._outage.reason)
        self._tried_at, self._skipped = time.monotonic(), 0
        before, lost_before = self._outage, self._lost
        snapshot, self._outage = self._read()
        self._lost = snapshot.lost
        if not self._outage:
            self._backoff = 0
            for gpu in self._lost.keys() - lost_before.keys():
                log.warning("GPU %d cannot be read: %s", gpu.index, self._lost[gpu].reason)
            yield snapshot
            return
        self._backoff = min(2 * self._backoff + 1, MAX_POLLS_SKIPPED)
        # Yielding the same outage again would keep the source looking fresh.
        if (self._outage, self._lost) != (before, lost_before):
            yield snapshot
        self._close()
        raise SourceError(self._outage.reason)

    def read_all_next(self) -> None:
        """After an XID, the recovery action and the error counts cannot wait for their turn."""
        self._polls = 0

    def _backing_off(self) -> bool:
        self._skipped += 1
        return self._skipped <= self._backoff and time.monotonic() - self._tried_at < MAX_SECONDS_SKIPPED

    def _read(self) -> tuple[GpuSnapshot, Outage | None]:
        try:
            if self.session is None:
                pynvml.nvmlInit()
                self.session = Session(time.monotonic(), ())
            self._driver = pynvml.nvmlSystemGetDriverVersion()
            snapshot = GpuSnapshot(self._driver, {})
            faults = self._read_devices(snapshot)
            self.session = self.session._replace(gpus=tuple(each.gpu for each in self._devices.values()))
        except pynvml.NVMLError as error:
            return self._outage_snapshot(outage_of(error), {})
        lost = self._lost_gpus(snapshot.readings, faults)
        if not (snapshot.readings or any(each.values for each in lost.values())):
            reason = next((f"no GPU can be read: {fault.reason}" for fault in faults.values()), None)
            return self._outage_snapshot(Outage(reason, expected=True) if reason else NO_GPU, lost)
        snapshot.lost.update(lost)
        return snapshot, None

    def _read_devices(self, snapshot: GpuSnapshot) -> dict[int, GpuFailure]:
        faults, contested = {}, self._contested()
        self._polls += 1
        # A rate needs a second reading.
        whole = self._polls == 1 or (self._polls - 2) % self._slow_polls == 0
        for index in range(pynvml.nvmlDeviceGetCount()):
            device = self._devices.get(index)
            try:
                device = self._devices[index] = device or Device(index, self._wanted)
                self._known[device.gpu.uuid] = device.gpu
                state = device.read(whole=whole, contested=device.gpu.uuid in contested)
            except pynvml.NVMLError as error:
                # The count includes GPUs that a scheduler keeps for other people.
                if device or error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                    action = device.recovery_action() if device else None
                    action = action or (RESET if error.value == NEEDS_RESET else action)
                    faults[index] = GpuFailure(describe(error), action, is_gone=error.value in GONE)
                continue
            if state.failure:
                faults[index] = state.failure
            else:
                snapshot.readings[device.gpu] = state.reading
            if state.instances:
                snapshot.instances[device.gpu] = state.instances
            if state.holders is not None:
                snapshot.holders[device.gpu.uuid] = state.holders
        return faults

    def _lost_gpus(self, answered: Collection[Gpu], faults: dict[int, GpuFailure]) -> dict[Gpu, GpuFailure]:
        unlisted = GpuFailure(
            "the driver no longer lists it; see dmesg, or restart trainmon if it was removed"
        )
        lost = {gpu: faults.get(gpu.index, unlisted) for gpu in self._known.values() if gpu not in answered}
        named = {gpu.index for gpu in lost}
        return lost | {Gpu(index, "", None, None): faults[index] for index in faults if index not in named}

    def _outage_snapshot(self, outage: Outage, lost: dict[Gpu, GpuFailure]) -> tuple[GpuSnapshot, Outage]:
        lost = lost or dict.fromkeys(self._known.values(), GpuFailure(outage.reason))
        return GpuSnapshot(
            self._driver,
            {},
            lost=lost,
            expected=outage.expected or bool(lost),
            out_of_reach=outage.out_of_reach,
            outage=outage.reason,
        ), outage

    def _close(self) -> None:
        session, self.session = self.session, None
        with contextlib.suppress(pynvml.NVMLError):
            for device in self._devices.values():
                device.close()
        self._devices.clear()
        if session:  # NVML is reference-counted, and the XID thread holds its own reference.
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
