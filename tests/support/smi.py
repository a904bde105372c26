"""Compares an exporter's GPU gauges with what nvidia-smi says."""

import subprocess
import time
from collections import defaultdict

from support.gpus import parse

ATTEMPTS = 5  # the two are not read at one instant, so a moving value gets several
# Each gauge's field in --query-gpu, and how far apart the two may be.
QUERIED = {
    "GPU_UTIL": ("utilization.gpu", 5),
    "MEM_COPY_UTIL": ("utilization.memory", 5),
    "ENC_UTIL": ("utilization.encoder", 1),
    "DEC_UTIL": ("utilization.decoder", 1),
    "SM_CLOCK": ("clocks.sm", 45),
    "MEM_CLOCK": ("clocks.mem", 1),
    "CLOCKS_EVENT_REASONS": ("clocks_throttle_reasons.active", 0),
    "PSTATE": ("pstate", 0),
    "FB_USED": ("memory.used", 2),
    "FB_FREE": ("memory.free", 2),
    "FB_RESERVED": ("memory.reserved", 2),
    "FB_TOTAL": ("memory.total", 1),
    "GPU_TEMP": ("temperature.gpu", 1),
    "MEMORY_TEMP": ("temperature.memory", 1),
    "GPU_TEMP_LIMIT": ("temperature.gpu.tlimit", 1),
    "FAN_SPEED": ("fan.speed", 2),
    "POWER_USAGE": ("power.draw", 10),
    "POWER_MGMT_LIMIT": ("power.limit", 1),
    "ENFORCED_POWER_LIMIT": ("enforced.power.limit", 1),
    "ECC_SBE_VOL_TOTAL": ("ecc.errors.corrected.volatile.total", 0),
    "ECC_DBE_VOL_TOTAL": ("ecc.errors.uncorrected.volatile.total", 0),
    "ECC_SBE_AGG_TOTAL": ("ecc.errors.corrected.aggregate.total", 0),
    "ECC_DBE_AGG_TOTAL": ("ecc.errors.uncorrected.aggregate.total", 0),
    "CORRECTABLE_REMAPPED_ROWS": ("remapped_rows.correctable", 0),
    "UNCORRECTABLE_REMAPPED_ROWS": ("remapped_rows.uncorrectable", 0),
    "ROW_REMAP_PENDING": ("remapped_rows.pending", 0),
    "ROW_REMAP_FAILURE": ("remapped_rows.failure", 0),
    "RETIRED_PENDING": ("retired_pages.pending", 0),
    "PCIE_LINK_GEN": ("pcie.link.gen.current", 0),
    "PCIE_LINK_WIDTH": ("pcie.link.width.current", 0),
}
# Each one's number in `dmon --gpm-metrics`, the size of dmon's unit, and how many of those they may be apart.
PROFILED = {
    "PROF_GR_ENGINE_ACTIVE": (1, 0.01, 5),
    "PROF_SM_ACTIVE": (2, 0.01, 5),
    "PROF_SM_OCCUPANCY": (3, 0.01, 5),
    "PROF_PIPE_TENSOR_ACTIVE": (5, 0.01, 5),
    "PROF_DRAM_ACTIVE": (10, 0.01, 5),
    "PROF_PCIE_TX_BYTES": (20, 2**20, 20),
    "PROF_PCIE_RX_BYTES": (21, 2**20, 20),
    "PROF_NVLINK_RX_BYTES": (60, 2**20, 20),
    "PROF_NVLINK_TX_BYTES": (61, 2**20, 20),
}
NOT_IN_SMI = {"XID_ERRORS", "VGPU_LICENSE_STATUS"}


class Smi:
    def __init__(self, command, env=None):
        self._command, self._env = command, env
        known = self._run("--help-query-gpu")
        self._fields = {name: field for name, (field, _) in QUERIED.items() if f'"{field}"' in known}

    def _run(self, *arguments, check=True):
        command = [*self._command, *arguments]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, check=check).stdout

    def read(self):
        """By GPU index and gauge. A field that this nvidia-smi lacks is left out; an unsupported one is None."""
        values = {}
        fields = ",".join(["index", *self._fields.values()])
        for line in self._run(f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines():
            gpu, *cells = line.split(", ")
            values |= {(gpu, name): number(cell) for name, cell in zip(self._fields, cells, strict=True)}
        metrics = ",".join(str(metric) for metric, _, _ in PROFILED.values())
        # The first rounds have nothing to take a difference from. Older drivers lack the option.
        for line in self._run("dmon", "-c", "3", "--gpm-metrics", metrics, check=False).splitlines():
            cells = line.split()
            if len(cells) > len(PROFILED) and cells[0].isdigit():
                for (name, (_, unit, _)), cell in zip(PROFILED.items(), cells[-len(PROFILED) :], strict=True):
                    values[cells[0], name] = None if number(cell) is None else number(cell) * unit
        return values


def number(cell):
    if cell.startswith("0x"):
        return int(cell, 16)
    try:
        return float({"Yes": "1", "No": "0"}.get(cell, cell).removeprefix("P"))
    except ValueError:  # N/A, in one of its spellings
        return None


def exported(exporter):
    return {
        (sample.labels["gpu"], sample.name.removeprefix("DCGM_FI_").removeprefix("DEV_")): sample.value
        for sample in parse(exporter.scrape())
        if sample.name.startswith("DCGM_")
    }


def agrees(name, ours, *theirs):
    if ours is None and name in PROFILED:
        return not any(theirs)  # on a card with no GPM, dmon may print 0
    if ours is None or None in theirs:
        return ours in theirs
    slack = QUERIED[name][1] if name in QUERIED else PROFILED[name][1] * PROFILED[name][2]
    return min(theirs) - slack <= ours <= max(theirs) + slack


def compare(exporter, smi, pause):
    """The values that agreed, and for the rest each attempt's (nvidia-smi's, ours, nvidia-smi's)."""
    agreed, differences, before = {}, defaultdict(list), smi.read()
    for _ in range(ATTEMPTS):
        time.sleep(pause)  # for a poll to fall between the two readings
        ours, after = exported(exporter), smi.read()
        for key in (before.keys() & after.keys()) - agreed.keys():
            differences[key].append((before[key], ours.get(key), after[key]))
            if agrees(key[1], ours.get(key), before[key], after[key]):
                agreed[key] = differences.pop(key)[-1][1]
        if not differences:
            break
        before = after
    return agreed, dict(differences)
