"""Each rank's stack, by py-spy if it is installed."""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable

import psutil

from trainmon.model.secrets import mask

MAX_RANKS = 16
MAX_FRAMES = 8
TIMEOUT = 10


def stacks_of(processes: Iterable[psutil.Process]) -> str:
    program = shutil.which("py-spy") or shutil.which("py-spy", path=sysconfig.get_path("scripts"))
    if program is None:
        return ""
    by_stack: dict[str, list[str]] = {}  # Ranks with the same stack are shown together.
    for name, pid in _ranks(processes)[:MAX_RANKS]:
        by_stack.setdefault(_stack(program, pid), []).append(name)
    rare_first = sorted(by_stack.items(), key=lambda each: len(each[1]))
    return mask("\n".join(f"{', '.join(names)}:\n{stack}" for stack, names in rare_first))


def _ranks(processes: Iterable[psutil.Process]) -> list[tuple[str, int]]:
    """Find each rank's process. Parents come first, so a rank is seen before its DataLoader's workers."""
    ranks: dict[str, int] = {}
    others = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "python" in os.path.basename(process.exe()):
                if rank := process.environ().get("RANK"):
                    ranks.setdefault(f"rank {rank}", process.pid)
                others.append((f"process {process.pid}", process.pid))
    return list(ranks.items()) or others


def _stack(program: str, pid: int) -> str:
    # Do not pause the process: if py-spy were killed, it would stay paused.
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT
        )
        if done.returncode:
            return f"  py-spy: {done.stderr.strip().partition(chr(10))[0]}"
        main = min(json.loads(done.stdout), key=lambda thread: thread["thread_name"] != "MainThread")
    except (OSError, subprocess.TimeoutExpired, ValueError) as error:
        return f"  py-spy: {error}"
    return "\n".join(
        f"  {each['name']} ({each['short_filename']}:{each['line']})" for each in main["frames"][:MAX_FRAMES]
    )
