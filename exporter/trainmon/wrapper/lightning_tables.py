"""Whether a table of Lightning's `CSVLogger` is a job's.

The logger holds no file open and names no process, and its default bar prints nothing until the end. So a table is
the job's if it was begun during the job, and no other trainer could have begun it.
"""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

import psutil

from trainmon.wrapper.outcome import SCHEDULER_VARIABLES

_TABLE = re.compile(r".*/version_\d+/metrics\.csv")


def is_own_table(file: str, since: float, pids: Collection[int]) -> bool:
    """`pids` are the job's processes. A scheduler's other jobs may write here from hosts that we cannot see."""
    if not _TABLE.fullmatch(file) or any(name in os.environ for name in SCHEDULER_VARIABLES):
        return False
    with contextlib.suppress(OSError):
        if Path(file).with_name("hparams.yaml").stat().st_mtime < since:
            return False
    known = {*pids, *(each.pid for each in psutil.Process().parents())}
    return not any(_may_write(each, Path(file)) for each in psutil.process_iter() if each.pid not in known)


def _may_write(process: psutil.Process, file: Path) -> bool:
    """Whether it has loaded PyTorch, and works where the job does or in a folder of the file below that."""
    with contextlib.suppress(psutil.Error, OSError):
        own, directory = Path.cwd(), Path(process.cwd())
        if directory == own or (own in directory.parents and directory in file.parents):
            maps = Path(f"/proc/{process.pid}/maps")
            return b"libtorch" in maps.read_bytes() if maps.exists() else "python" in process.name().lower()
    return False
