"""Where a job's output goes, and how we get a copy of it.

The job writes straight to a device or to a file of its own, so that it gets their errors. All else is forwarded.
"""

import contextlib
import fcntl
import logging
import os
import select
import signal
import stat
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Sequence
from typing import IO

import psutil

from trainmon.sources.host.jobs import has_other_writers, script_of
from trainmon.wrapper import forwarder
from trainmon.wrapper.forwarder import BLOCK_BYTES, BLOCKED, ERRNO, HEADER_BYTES, RING_BYTES, Ring
from trainmon.wrapper.reader import OutputFile, Reader, identity

log = logging.getLogger(__name__)

STDOUT, STDERR = 1, 2
DRAIN_SECONDS = 1.0


class Channel:
    """The job writes to `inlet`, which is a terminal if `outlet` is one, and a forwarder passes it on."""

    def __init__(self, outlet: int) -> None:
        with _ring_file() as file:
            file.write(bytes(HEADER_BYTES + RING_BYTES))  # A full disk then fails here, and not in a store.
            file.flush()
            self.ring = Ring(file.fileno())
            source, self.inlet = _terminal_like(outlet) if os.isatty(outlet) else os.pipe()
            # The command leaves out our directory, so that `pkill -9 -f trainmon` spares the job's output.
            directory, program = os.path.split(forwarder.__file__)
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", program, str(file.fileno()), str(os.getpgrp())],
                cwd=directory,
                stdin=source,
                stdout=outlet,
                stderr=subprocess.DEVNULL,
                pass_fds=[file.fileno()],
                start_new_session=True,
            )
        os.close(source)

    @property
    def blocked(self) -> bool:
        return bool(self.ring.header[BLOCKED])

    def drain(self, deadline: float) -> None:
        """Wait until `deadline` for a process that keeps the inlet open, but without limit for a slow reader."""
        written_by_now = self.ring.size() + 2 * BLOCK_BYTES  # The inlet holds no more than a block.
        while self.process.poll() is None and (
            time.monotonic() < deadline or (self.blocked and self.ring.size() <= written_by_now)
        ):
            time.sleep(0.01)
        if number := self.ring.header[ERRNO]:
            self.ring.header[ERRNO] = 0
            log.warning("some of the job's output could not be written: %s", os.strerror(number))


class Output:
    def __init__(self, reader: Reader, *, is_running: bool = False) -> None:
        """If the job `is_running`, an earlier watcher has given it its outputs."""
        self._channels: list[Channel] = []
        self._is_running = is_running
        self.own_files: list[str] = []  # The job's output goes into these, and no other's does.
        for forwarding in psutil.Process().children() if is_running else ():
            with contextlib.suppress(OSError, psutil.Error):
                if is_forwarder(command := forwarding.cmdline()):
                    with open(f"/proc/{forwarding.pid}/fd/{command[-2]}", "r+b") as file:
                        reader.add(ring := Ring(file.fileno()), ring.size())
        self.stdout = self._inlet(STDOUT, reader)
        # If the two are one file, one channel keeps their order.
        self.stderr = self.stdout if os.path.sameopenfile(STDOUT, STDERR) else self._inlet(STDERR, reader)
        # What is written to these reaches the reader.
        self.files = {identity(os.fstat(each)) for each in (self.stdout or STDOUT, self.stderr or STDERR)}

    @property
    def blocked(self) -> bool:
        return any(channel.blocked for channel in self._channels)

    def close_inlets(self) -> None:
        for channel in self._channels:
            os.close(channel.inlet)

    def resize(self) -> None:
        for channel in self._channels:
            channel.process.send_signal(signal.SIGWINCH)

    def drain(self) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        time.sleep(DRAIN_SECONDS if self._is_running else 0)  # We cannot tell when those forwarders are done.
        for channel in self._channels:
            channel.drain(deadline)

    def _inlet(self, outlet: int, reader: Reader) -> int | None:
        """Return the descriptor that the job gets in place of `outlet`, or None if it gets that itself."""
        if _may_refuse_writes(outlet):
            return None
        with contextlib.suppress(OSError):
            if _is_own_file(outlet):
                reader.add(OutputFile(f"/proc/self/fd/{outlet}"), os.lseek(outlet, 0, os.SEEK_CUR))
                self.own_files.append(os.path.realpath(f"/proc/self/fd/{outlet}"))
                return None
        if self._is_running:
            return None
        with contextlib.suppress(OSError):  # It is better to see no output than to keep the job from running.
            channel = Channel(outlet)
            self._channels.append(channel)
            reader.add(channel.ring, 0, forwarder=channel.process.pid)
            return channel.inlet
        return None


def is_forwarder(command: Sequence[str]) -> bool:
    return script_of(command) == os.path.basename(forwarder.__file__)


def _may_refuse_writes(outlet: int) -> bool:
    """Whether it was closed at our start, is a pipe with no reader, or is a device such as /dev/full."""
    status = os.fstat(outlet)
    if stat.S_ISFIFO(status.st_mode):
        return forwarder.is_write_only(outlet) and bool(select.select([outlet], [], [], 0)[0])
    is_device = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
    takes_all = os.isatty(outlet) or os.path.samestat(status, os.stat(os.devnull))
    return not os.get_inheritable(outlet) or (is_device and not takes_all)


def _is_own_file(outlet: int) -> bool:
    """A file that is appended to, as nohup.out is, may get another job's lines at any time."""
    status, appends = os.fstat(outlet), fcntl.fcntl(outlet, fcntl.F_GETFL) & os.O_APPEND
    return stat.S_ISREG(status.st_mode) and not appends and not has_other_writers(outlet)


def _ring_file() -> IO[bytes]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("output"), "r+b")
    return tempfile.TemporaryFile()


def _terminal_like(outlet: int) -> tuple[int, int]:
    source, inlet = os.openpty()
    modes = termios.tcgetattr(inlet)
    modes[1] &= ~termios.OPOST  # The real terminal does the output processing.
    termios.tcsetattr(inlet, termios.TCSANOW, modes)
    forwarder.copy_size(outlet, inlet)
    return source, inlet
