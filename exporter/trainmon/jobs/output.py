"""The part of a console log that a found job has printed. People append job after job to one `nohup.out`."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from trainmon.model.logs import JobOutput, LogChunk
from trainmon.sources.host.jobs import (
    OutputWriters,
    command_of,
    family_of,
    may_train_too,
    program_of,
    role_of,
)
from trainmon.sources.logs.console import ConsoleTail
from trainmon.sources.printed.metrics import PrintedMetrics

PEEK_BYTES = 2**18
MAX_PEEK_PAUSE = 15.0
# A Trainer prints its first loss only at step 500, but a crash before that passes through its file.
TRAINERS_FRAME = b"transformers/trainer.py"


class OutputFile:
    """It holds the file open, so it follows one that is renamed or deleted, as the job does."""

    def __init__(self, part: JobOutput, run_path: str, writers: OutputWriters) -> None:
        """Raises OSError."""
        self.part, self.run_path, self._writers = part, run_path, writers
        self._descriptor = os.open(part.path, os.O_RDONLY | os.O_NONBLOCK)
        self.identity = identity_of(self._descriptor)
        self._console = self._new_console()
        self._printed, self._peeked, self._peek_due = PrintedMetrics(), 0, 0.0
        self._seen: object = None

    def _new_console(self) -> ConsoleTail:
        return ConsoleTail(
            Path(f"/dev/fd/{self._descriptor}"), self.run_path, Path(self.part.path).stem, self._writers
        )

    def cut(self, run_path: str) -> None:
        """Give what has not been read yet to the next training."""
        if self.part.end is None:
            self.part = replace(self.part, start=max(self._console.tail.offset, self.part.start))
            self.run_path, self._seen = run_path, None
            self._console = self._new_console()

    def begin(self, started: float, pids: Collection[int], not_before: int) -> None:
        """Find where the job's output begins. It is no longer than the bytes that the kernel counts for its processes."""
        status = os.fstat(self._descriptor)
        written = _bytes_written({*pids, *self._writing()}, "io")
        start = status.st_size - written if written else status.st_size * (status.st_mtime < started - 1)
        self.part = replace(self.part, start=max(0, start, not_before * (not_before <= status.st_size)))

    def end(self, *, at_once: bool = False) -> None:
        """Mark the end, before whatever a script's next job has printed. With `at_once`, nothing more is read."""
        size, offset = os.fstat(self._descriptor).st_size, max(self._console.tail.offset, self.part.start)
        before_next = size - _bytes_written(self._writing(), "task/{pid}/io")
        self.part = replace(
            self.part, end=offset if at_once else before_next if before_next >= offset else size
        )

    def _writing(self) -> list[int]:
        """Return the writers but for shells, whose byte counts include all the jobs that they have run."""
        found = self._writers.of(self._descriptor)
        return [pid for pid in (found.pids if found else ()) if role_of(command_of(pid)) != "shell"]

    def has_other_trainer(self, pid: int) -> bool:
        """Whether a trainer prints here that is neither part of that job nor its ancestor."""
        found = self._writers.of(self._descriptor)
        if not (others := found.pids - {*family_of([pid])} if found else None):
            return False
        with contextlib.suppress(psutil.Error):
            others -= {each.pid for each in psutil.Process(pid).parents()}
            script = program_of(command_of(pid))
            return any(may_train_too(each, script) for each in others)
        return False

    def shows_training(self, share: float) -> bool:
        """A server may print a lot, so the search takes no more than this share of a core."""
        if time.monotonic() < self._peek_due and self.part.end is None:
            return False
        began, size = time.thread_time(), os.fstat(self._descriptor).st_size
        start = max(self._peeked, self.part.start, size - PEEK_BYTES)
        text = os.pread(self._descriptor, PEEK_BYTES, start)
        self._printed.feed(text)
        has_loss = self._printed.take(time.time()).step is not None
        self._peeked = start + len(text)
        self._peek_due = time.monotonic() + min(MAX_PEEK_PAUSE, (time.thread_time() - began) / share)
        return has_loss or (b"Traceback" in text and TRAINERS_FRAME in text)

    def read(self) -> Iterator[LogChunk]:
        status = os.fstat(self._descriptor)
        if self._seen != (seen := (status.st_size, status.st_mtime, self.part.end)):
            self._seen, self._console.tail.only = seen, self.part
            for chunk in self._console.read(status.st_mtime):
                if chunk.content.rewritten and chunk.offset < self.part.start:  # The file was emptied.
                    self.part = replace(self.part, start=0)
                yield replace(chunk, path=self.run_path, file=self.part.path, writers=None)

    def close(self) -> None:
        os.close(self._descriptor)


def identity_of(file: str | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _bytes_written(pids: Collection[int], counter: str) -> int:
    """Sum the bytes written. `io` includes a process's threads and exited children, and `task/PID/io` does not."""
    written = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            written += int(
                Path(f"/proc/{pid}", counter.format(pid=pid)).read_text().partition("wchar:")[2].split()[0]
            )
    return written
