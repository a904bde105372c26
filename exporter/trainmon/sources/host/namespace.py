"""Which processes' PIDs mean the same as ours. The trainer's client uses this too: standard library only."""

import os
from pathlib import Path


def pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:  # not Linux
        return f"unknown/{os.getpid()}"
