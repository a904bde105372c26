"""The identity of our PID namespace. The client imports this, so it uses only the standard library."""

import os
from pathlib import Path

HOST_PID_NAMESPACE = 0xEFFFFFFC  # This is the kernel's PROC_PID_INIT_INO.


def pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:  # The system is not Linux.
        return f"unknown/{os.getpid()}"


def sees_host_pids() -> bool:
    """Detect the host's PID namespace. Outside it, drivers differ in which namespace's PIDs they give."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino == HOST_PID_NAMESPACE
    except OSError:
        return False
