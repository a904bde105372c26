"""Feeds copies of a job's output to its console, on a thread that the job never waits for."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from trainmon.sources.host.jobs import wait_until_idle
from trainmon.wrapper.console import Console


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


def identity(file: os.stat_result) -> tuple[int, int]:
    return file.st_dev, file.st_ino


POLL_SECONDS = 0.1
BLOCK_BYTES = 2**16
MAX_BACKLOG_BYTES = 2**20
END_BYTES = 2**18  # A skip lands this far before the end.
MAX_CORE_SHARE = 0.25
CATCH_UP_CPU_SECONDS = 1.0
FORWARDING_SECONDS = 0.25
OWN_MESSAGES = 16


class Stream(Protocol):
    def size(self) -> int: ...

    def read(self, position: int, count: int) -> bytes:
        """Return up to `count` bytes, or none if they are lost."""


@dataclass
class Cursor:
    stream: Stream
    position: int
    number: int
    console: Console
    forwarder: int | None = None  # This process copies the job's output into the stream.
    inside_a_line: bool = False  # A skip has landed here.

    def end(self) -> int:
        if (size := self.stream.size()) < self.position:  # The file was truncated.
            self.position = 0
        return size

    def take(self, count: int) -> bytes:
        if count <= 0:
            return b""
        data = self.stream.read(self.position, count)
        self.position += len(data) or count
        if not data:
            self.inside_a_line = True
        elif self.inside_a_line:
            data, self.inside_a_line = data[len(data.splitlines()[0]) + 1 :], False
        return data


class OwnMessages(logging.Filter):
    """Our own log lines may land in the job's file, where a warning of a hang would pass for progress."""

    def __init__(self, handler: logging.Handler) -> None:
        super().__init__()
        self.handler = handler
        self._texts: deque[bytes] = deque(maxlen=OWN_MESSAGES)

    def filter(self, record: logging.LogRecord) -> bool:
        self._texts.append(f"{self.handler.format(record)}\n".encode(errors="backslashreplace"))
        return True

    def remove_from(self, data: bytes) -> bytes:
        for text in self._texts.copy():
            data = data.replace(text, b"")
        return data


class Reader:
    def __init__(self, console: Console) -> None:
        self.console = console  # It gets the command's own output.
        self._cursors: list[Cursor] = []
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._own = [OwnMessages(handler) for handler in logging.getLogger().handlers]
        for own in self._own:
            own.handler.addFilter(own)
        threading.Thread(target=self._work, name="output", daemon=True).start()

    def add(
        self, stream: Stream, position: int, console: Console | None = None, forwarder: int | None = None
    ) -> None:
        self._cursors = [
            *self._cursors,
            Cursor(stream, position, len(self._cursors), console or self.console, forwarder),
        ]

    def remove(self, console: Console) -> None:
        self._cursors = [each for each in self._cursors if each.console is not console]

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Meanwhile, nothing is read but by `catch_up`."""
        return self._lock

    @contextlib.contextmanager
    def caught_up(self) -> Iterator[None]:
        """Read what has been written by now, and nothing more meanwhile."""
        with self._lock:
            self.catch_up()
            yield

    def catch_up(self) -> None:
        """Read what has been written by now. If that takes too long, read only its end."""
        deadline = time.thread_time() + CATCH_UP_CPU_SECONDS
        for cursor, end in self._unread():
            self._read(cursor, end, MAX_BACKLOG_BYTES if time.thread_time() < deadline else END_BYTES)

    def close(self) -> None:
        self._closed.set()
        for own in self._own:
            own.handler.removeFilter(own)

    def _work(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            has_news = any(each.position != each.stream.size() for each in self._cursors)
            for cursor, end in self._unread() if has_news else ():
                start = time.thread_time()
                self._read(cursor, end, MAX_BACKLOG_BYTES)
                if self._closed.wait((time.thread_time() - start) * (1 / MAX_CORE_SHARE - 1)):
                    return

    def _unread(self) -> Iterator[tuple[Cursor, int]]:
        """Yield each cursor with its stream's present size, until it has got there.

        Standard error is measured first and read last, since progress after an error would mean a recovery.
        """
        with self._lock:
            ends = []
            for cursor in reversed(self._cursors):
                # On a busy host one stream's forwarder may lag, and the other's later lines would come first.
                if cursor.forwarder and len(self._cursors) > 1:
                    wait_until_idle([cursor.forwarder], FORWARDING_SECONDS)
                ends.append((cursor, cursor.end()))
        for cursor, end in reversed(ends):
            while cursor.position < min(end, cursor.stream.size()):
                yield cursor, end

    def _read(self, cursor: Cursor, end: int, max_backlog: int) -> None:
        with self._lock:
            size = cursor.stream.size()
            if size - cursor.position > max_backlog:
                cursor.position, cursor.inside_a_line = size - END_BYTES, True
                cursor.console.skip(cursor.number)
            data = cursor.take(min(BLOCK_BYTES, end - cursor.position))
            for own in self._own:
                data = own.remove_from(data)
            if data:
                cursor.console.feed(data, cursor.number)
