"""A program that copies a job's output to where it belongs, and into a ring buffer that the watcher reads.

It is a process of its own, so that the output depends on neither the watcher's speed nor its life.
It runs as a plain file, and imports the standard library only.
"""

import contextlib
import fcntl
import mmap
import os
import select
import signal
import stat
import sys
import termios

BLOCK_BYTES = 2**16
RING_BYTES = 2**21
HEADER_BYTES = 24
WRITTEN, BLOCKED, ERRNO = 0, 1, 2  # These are the header's fields.
SOURCE, OUTLET = 0, 1
IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Ring:
    """The last bytes of a stream, in a file that one process writes and another reads."""

    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, HEADER_BYTES + RING_BYTES))
        self.header, self._data = memory[:HEADER_BYTES].cast("q"), memory[HEADER_BYTES:]

    def append(self, data: memoryview) -> None:
        start = self.header[WRITTEN] % RING_BYTES
        first, rest = data[: RING_BYTES - start], data[RING_BYTES - start :]
        self._data[start : start + len(first)] = first
        self._data[: len(rest)] = rest
        self.header[WRITTEN] += len(data)

    def size(self) -> int:
        return self.header[WRITTEN]

    def read(self, position: int, count: int) -> bytes:
        """Return up to `count` bytes, or none if the writer has overtaken them."""
        start = position % RING_BYTES
        data = bytes(self._data[start : start + count])
        return data if self.size() + BLOCK_BYTES - position <= RING_BYTES else b""


def copy_size(terminal: int, copy: int) -> bool:
    """Give `copy` the window size of `terminal`, and return whether that has changed it."""
    size, old = (fcntl.ioctl(each, termios.TIOCGWINSZ, bytes(8)) for each in (terminal, copy))
    fcntl.ioctl(copy, termios.TIOCSWINSZ, size)
    return size != old


def _resize(group: int) -> None:
    with contextlib.suppress(OSError):
        if copy_size(OUTLET, SOURCE):
            os.killpg(group, signal.SIGWINCH)  # The job may have asked for the size too early.


def _write(data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(OUTLET, data) :]
        except BlockingIOError:
            select.select([], [OUTLET], [])


def _forward(ring: Ring) -> None:
    """Return at the end of the input, or once the reader has left. The job then gets the error of a closed pipe."""
    mode = os.fstat(OUTLET).st_mode
    # On Linux, a pipe's writing end is ready to read when its reader has left.
    watched = [SOURCE, OUTLET] if stat.S_ISFIFO(mode) and is_write_only(OUTLET) else [SOURCE]
    block = memoryview(bytearray(BLOCK_BYTES))
    while SOURCE in select.select(watched, [], [])[0] and (count := os.readv(SOURCE, [block])):
        ring.append(block[:count])
        ring.header[BLOCKED] = True
        try:
            _write(block[:count])
        except OSError as error:
            # A pipe cannot carry a file's error, and SIGPIPE would kill a job that survives a full disk.
            if not stat.S_ISREG(mode):
                return
            ring.header[ERRNO] = error.errno or 0
        finally:
            ring.header[BLOCKED] = False


def is_write_only(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY


def main(ring: int, group: int) -> None:
    for number in IGNORED:  # A job that is told to stop still has its last words to print.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGWINCH, lambda *_: _resize(group))
    _resize(group)
    with contextlib.suppress(OSError):  # A terminal's input ends with an error.
        _forward(Ring(ring))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
