"""Our PID namespace, and a process's ancestors in it. The client imports this, so it uses only the standard library."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from trainmon.model.push_protocol import MAX_LINEAGE

HOST_PID_NAMESPACE = 0xEFFFFFFC  # This is the kernel's PROC_PID_INIT_INO.


def pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:  # The system is not Linux.
        return f"unknown/{os.getpid()}"


def lineage(pid: int, watchers: Collection[str]) -> list[int]:
    """Return a PID and its ancestors', up to one of the watchers. It is empty if none is among them, as behind `srun`."""
    pids = [pid]
    with suppress(OSError):
        while watchers and len(pids) <= MAX_LINEAGE:
            parent = int(Path(f"/proc/{pids[-1]}/stat").read_bytes().rpartition(b")")[2].split()[1])
            if str(parent) in watchers:
                return pids
            pids.append(parent)
    return []


def sees_host_pids() -> bool:
    """Detect the host's PID namespace. Outside it, drivers differ in which namespace's PIDs they give."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino == HOST_PID_NAMESPACE
    except OSError:
        return False
