"""Simulated GPUs, which a child process reads through the real pynvml."""

import functools
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pynvml
from prometheus_client.parser import text_string_to_metric_families

SOURCE = Path(__file__).with_name("fake_nvml.c")
HANG = "hang"  # as an `error`
MIG_SLOTS = 7

# What `set` takes, and where each GPU starts. Names in capitals are those of pynvml's NVML_FI_DEV_* and
# NVML_GPM_METRIC_* constants, so that the product's own numbers are checked against the binding's.
EVERY_CARD = {
    "name": "Stand-in GPU",
    "utilization": 80,
    "memory_utilization": 35,
    "encoder": 3,
    "decoder": 4,
    "temperature": 60,
    "power_watts": 312.5,
    "power_limit_watts": 700,
    "enforced_limit_watts": 650,
    "energy_millijoules": 98_765_432_100,
    "sm_clock_mhz": 1980,
    "memory_clock_mhz": 2619,
    "clock_event_reasons": 0,
    "pstate": 0,
    "total_mib": 81_920,
    "reserved_mib": 512,
    "used_mib": 20_000,  # the rest is free
    "pcie_replays": 2,
    "pcie_generation": 5,
    "pcie_width": 16,
    "licensable": 0,
    "events": 1,
    "processes": [],  # of (pid, bytes), where -1 bytes are unknown
    "graphics_processes": [],
    "process_utilization": [],  # of (pid, SM percent, memory percent)
    "PERF_POLICY_POWER": 12_500_000_000,
    "PERF_POLICY_THERMAL": 250_000_000,
    "GET_GPU_RECOVERY_ACTION": 0,
    "error": None,  # an NVML_ERROR_* code that every call for this GPU then returns, or HANG
}
PROFILED = {
    "GRAPHICS_UTIL": 78.5,
    "SM_UTIL": 71,
    "SM_OCCUPANCY": 25,
    "ANY_TENSOR_UTIL": 43.75,
    "DRAM_BW_UTIL": 31.25,
    "FP64_UTIL": 1,
    "FP32_UTIL": 6.25,
    "FP16_UTIL": 12.5,
    "PCIE_TX_PER_SEC": 10,
    "PCIE_RX_PER_SEC": 200.5,
    "NVLINK_TOTAL_TX_PER_SEC": 3000,
    "NVLINK_TOTAL_RX_PER_SEC": 4000,
}
DATA_CENTRE = {  # offers what an H100 does
    **EVERY_CARD,
    **PROFILED,
    "gpm": 1,
    "mig_mode": 0,
    "margin": 27,
    "MEMORY_TEMP": 68,
    "ECC_SBE_VOL_TOTAL": 5,
    "ECC_DBE_VOL_TOTAL": 0,
    "ECC_SBE_AGG_TOTAL": 17,
    "ECC_DBE_AGG_TOTAL": 1,
    "REMAPPED_COR": 6,
    "REMAPPED_UNC": 1,
    "REMAPPED_PENDING": 0,
    "REMAPPED_FAILURE": 0,
    "NVLINK_THROUGHPUT_DATA_TX": 7_000_000_000,
    "NVLINK_THROUGHPUT_DATA_RX": 8_000_000_000,
}
GEFORCE = {  # offers what an RTX 4090 does
    **EVERY_CARD,
    "name": "Stand-in GeForce",
    "fan": 55,
    "slowdown_temperature": 94,
    "shutdown_temperature": 99,
    "power_limit_watts": 450,
    "enforced_limit_watts": 450,
    "total_mib": 24_564,
    "reserved_mib": 434,
    "pcie_generation": 4,
    "pstate": 2,
}
# With MIG on, the whole GPU stops giving these, and its memory and processes need privileges.
NOT_UNDER_MIG = (
    *("utilization", "encoder", "decoder", *PROFILED),
    *("REMAPPED_COR", "REMAPPED_UNC", "REMAPPED_PENDING", "REMAPPED_FAILURE"),
)


# These microseconds of CPU time were measured on an H100 with driver 580.
REAL_COSTS = {
    "energy_millijoules": 3700,
    "process_utilization": 2300,
    "profiling": 1700,
    "margin": 1300,
    "fields": 1000,
    "licensable": 400,
    "power_limit_watts": 400,
    "pcie_replays": 300,
    "mig_mode": 300,
    "fan": 200,
    "slowdown_temperature": 200,
    "shutdown_temperature": 200,
}


def failing(error):
    """A value whose reading fails with this NVML_ERROR_* code."""
    return f"!{error}"


def growing(per_second):
    return f"0 {per_second}"


class StandInGpus:
    """Builds the stand-in library in `directory`. A process started with `env` added sees `count` GPUs."""

    def __init__(self, directory, count, *, card=DATA_CENTRE, old_driver=False):
        self.directory = Path(directory).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "libnvidia-ml.so.1").write_bytes(_library(old_driver))
        search_path = filter(None, [str(self.directory), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"LD_LIBRARY_PATH": os.pathsep.join(search_path), "FAKE_NVML_DIR": str(self.directory)}
        self._loads = 0

        _write(self.directory, count=count, version="470.256.02" if old_driver else "580.95.05", xids="")
        for gpu in range(count):
            bus_id = f"00000000:{0x1A + gpu:02X}:00.0"
            _write(self.directory / f"gpu{gpu}", uuid=self.uuid(gpu), bus_id=bus_id, **card)

    @staticmethod
    def uuid(gpu):
        return f"GPU-00000000-0000-0000-0000-{gpu:012d}"

    def set(self, gpu, **values):
        """Change any of a card's values for one GPU. `None` makes a value unsupported."""
        if unknown := {name for name in values if name.islower()} - {"uuid", *DATA_CENTRE, *GEFORCE}:
            raise TypeError(f"no card has {sorted(unknown)}")
        _write(self.directory / f"gpu{gpu}", **values)

    def partition(self, gpu, *instances):
        """Turn MIG on. An instance has an `id`, a `profile` such as 1g.10gb, and any values of its own."""
        denied = failing(pynvml.NVML_ERROR_NO_PERMISSION)
        for slot in range(MIG_SLOTS):
            values = {"id": None}
            if slot < len(instances):
                own = dict(instances[slot])
                values = {"name": f"Stand-in GPU MIG {own.pop('profile')}", "processes": [], **PROFILED}
                values |= {"total_mib": 9984, "reserved_mib": 0, "used_mib": 13, **own}
                values["id"] = values.pop("id")  # last, since it makes the instance visible
            _write(self.directory / f"gpu{gpu}" / f"mig{slot}", **values)
        self.set(gpu, **dict.fromkeys(NOT_UNDER_MIG), total_mib=denied, processes=denied, mig_mode=1)

    def charge_real_costs(self):
        """From the next opening on, the slow calls cost what a real driver's do, and are counted."""
        _write(
            self.directory, costly=1, calls="", **{f"cost_{name}": cost for name, cost in REAL_COSTS.items()}
        )

    def calls(self):
        """How often each value has been asked for."""
        return Counter((self.directory / "calls").read_text().split())

    def xid(self, gpu, *codes):
        with (self.directory / "xids").open("a") as file:
            file.writelines(f"{gpu} {code}\n" for code in codes)

    def fail_driver(self, error):
        """Make every call return this NVML_ERROR_* code, or HANG, or work again with `None`."""
        _write(self.directory, error=error)

    def reload_driver(self, **changes):
        """Spoil what is open, as a reload does. It can bring another `version` or `count`."""
        self._loads += 1
        _write(self.directory, loads=self._loads, **changes)


@functools.cache
def _library(old_driver):
    with tempfile.TemporaryDirectory() as scratch:
        built, flags = Path(scratch, "library"), ["-DOLD_DRIVER"] if old_driver else []
        flags += ["-O1", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1"]
        subprocess.run(["cc", *flags, "-o", built, SOURCE], check=True)
        return built.read_bytes()


def _file_name(name):
    if name.islower():
        return name
    if name in PROFILED:
        return f"gpm{getattr(pynvml, 'NVML_GPM_METRIC_' + name)}"
    return f"field{getattr(pynvml, 'NVML_FI_DEV_' + name)}"


def _write(directory, **values):
    directory.mkdir(exist_ok=True)
    for name, value in values.items():
        path = directory / _file_name(name)
        if value is None:
            path.unlink(missing_ok=True)
            continue
        if isinstance(value, list):
            value = "\n".join(" ".join(map(str, row)) for row in value)
        # Renamed into place, so that the library never reads half a value.
        draft = path.with_suffix(".new")
        draft.write_text(str(value))
        draft.replace(path)


def dcgm_values(exporter, gpu, **labels):
    """One device's DCGM series in one scrape, by name without the prefix."""
    return {
        sample.name.removeprefix("DCGM_FI_").removeprefix("DEV_"): sample.value
        for sample in parse(exporter.scrape())
        if sample.name.startswith("DCGM_") and {"gpu": str(gpu), **labels}.items() <= sample.labels.items()
    }


def parse(scrape):
    """Without the TYPE lines, for which the parser would rename DCGM's counters."""
    text = "".join(line + "\n" for line in scrape.split("\n") if line.startswith(("DCGM_", "trainmon_gpu_")))
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
