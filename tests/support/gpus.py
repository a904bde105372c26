"""Simulated GPUs, which a child process reads through the real pynvml."""

import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("fake_nvml.c")

# What `set` takes, and where each GPU starts. Free memory is total - reserved - used.
DEFAULTS = {
    "name": "Stand-in GPU",
    "utilization": 80,
    "memory_utilization": 35,
    "temperature": 60,
    "power_watts": 312.5,
    "sm_clock_mhz": 1980,
    "memory_clock_mhz": 2619,
    "total_mib": 81_920,
    "reserved_mib": 512,
    "used_mib": 20_000,
    "error": None,  # an NVML_ERROR_* code that every call for this GPU then returns
}


class StandInGpus:
    """Builds the stand-in library in `directory`. A process started with `env` added sees `count` GPUs."""

    def __init__(self, directory, count, *, old_driver=False):
        self.directory = Path(directory).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        library = self.directory / "libnvidia-ml.so.1"
        flags = ["-DOLD_DRIVER"] if old_driver else []
        subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", library, SOURCE], check=True)
        search_path = filter(None, [str(self.directory), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"LD_LIBRARY_PATH": os.pathsep.join(search_path), "FAKE_NVML_DIR": str(self.directory)}

        _write(self.directory, count=count, version="470.256.02" if old_driver else "580.95.05")
        for gpu in range(count):
            bus_id = f"00000000:{0x1A + gpu:02X}:00.0"
            _write(self.directory / f"gpu{gpu}", uuid=self.uuid(gpu), bus_id=bus_id, **DEFAULTS)

    @staticmethod
    def uuid(gpu):
        return f"GPU-00000000-0000-0000-0000-{gpu:012d}"

    def set(self, gpu, **values):
        """Change any of `DEFAULTS` for one GPU. `None` makes a value unsupported."""
        if unknown := values.keys() - DEFAULTS.keys():
            raise TypeError(f"{sorted(unknown)} not among {list(DEFAULTS)}")
        _write(self.directory / f"gpu{gpu}", **values)

    def fail_driver(self, error):
        """Make every call return this NVML_ERROR_* code, or work again with `None`."""
        _write(self.directory, error=error)


def _write(directory, **values):
    directory.mkdir(exist_ok=True)
    for name, value in values.items():
        if value is None:
            (directory / name).unlink(missing_ok=True)
        else:
            # Renamed into place, so that the library never reads half a value.
            draft = directory / f"{name}.new"
            draft.write_text(str(value))
            draft.replace(directory / name)
