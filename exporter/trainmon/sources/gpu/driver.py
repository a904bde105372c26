"""Why the driver gives no GPU, and whether that is a fault."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import pynvml

from trainmon.sources.gpu.answers import describe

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
