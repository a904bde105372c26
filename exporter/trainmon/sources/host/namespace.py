"""The identity of our PID namespace. The client imports this, so it uses only the standard library."""

import os
from pathlib import Path


def pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:  # The system is not Linux.
        return f"unknown/{os.getpid()}"
