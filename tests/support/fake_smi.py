"""A stand-in for nvidia-smi, which reads the files of the stand-in GPUs in $FAKE_NVML_DIR."""

import os
import sys
from pathlib import Path

FILES = {
    "utilization.gpu": "utilization",
    "clocks.sm": "sm_clock_mhz",
    "memory.used": "used_mib",
    "temperature.gpu": "temperature",
    "temperature.memory": "field82",
    "fan.speed": "fan",
    "power.draw": "power_watts",
    "pstate": "pstate",
    "clocks_throttle_reasons.active": "clock_event_reasons",
    "remapped_rows.pending": "field144",
}
SPELLINGS = {
    "pstate": "P{}".format,
    "clock_event_reasons": lambda bits: f"0x{int(bits):016X}",
    "field144": {"0": "No", "1": "Yes"}.get,
}


def cell(gpu, name, unsupported):
    path = gpu / name
    return SPELLINGS.get(name, str)(path.read_text()) if path.exists() else unsupported


def main(first, *rest):
    gpus = sorted(Path(os.environ["FAKE_NVML_DIR"]).glob("gpu*"))
    if first == "--help-query-gpu":
        print(*(f'"{field}"' for field in FILES), sep="\n")
    elif first == "dmon":
        print("# gpu pwr gtemp ...\n# Idx W C ...")
        for index, gpu in enumerate(gpus):
            print(index, 300, 60, *(cell(gpu, f"gpm{metric}", "-") for metric in rest[-1].split(",")))
    else:
        for index, gpu in enumerate(gpus):
            print(index, *(cell(gpu, FILES[field], "[N/A]") for field in first.split(",")[1:]), sep=", ")


if __name__ == "__main__":
    main(*sys.argv[1:])
