"""A regular file that a job writes its output to, and that we read behind it."""

import contextlib
import os
import weakref

import psutil


class OutputFile:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self._size = 0
        weakref.finalize(self, os.close, self._descriptor)

    def size(self) -> int:
        with contextlib.suppress(OSError):  # A network file system may fail at any time.
            self._size = os.fstat(self._descriptor).st_size
        return self._size

    def read(self, position: int, count: int) -> bytes:
        with contextlib.suppress(OSError):
            return os.pread(self._descriptor, count, position)
        return b""


def has_other_writers(file: os.stat_result) -> bool:
    """Whether the file is the output of a process that is neither ours nor one that we run under."""
    we = psutil.Process()
    family = {each.pid for each in (we, *we.parents(), *we.children(recursive=True))}
    for pid in set(psutil.pids()) - family:
        for path in output_paths(pid):
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(path), file):
                    return True
    return False


def identity(file: os.stat_result) -> tuple[int, int]:
    return file.st_dev, file.st_ino


def output_paths(pid: int) -> list[str]:
    return [f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"]


def is_appended_to(path: str) -> bool:
    """`path` is one of `output_paths`."""
    with open(path.replace("/fd/", "/fdinfo/")) as lines:
        return any(int(line.split()[1], 8) & os.O_APPEND for line in lines if line.startswith("flags:"))
