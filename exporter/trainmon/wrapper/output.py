"""Forwarding a job's output unchanged. The job gets a terminal if our output is one."""

import contextlib
import fcntl
import os
import select
import termios
import threading
from collections.abc import Callable

BLOCK_BYTES = 2**16


class Channel:
    """The job writes to `inlet`. Each piece goes on to `outlet`, and then to `listen`."""

    def __init__(self, outlet: int, listen: Callable[[bytes], None]) -> None:
        self._outlet, self._listen = outlet, listen
        self._terminal = os.isatty(outlet)
        self._source, self.inlet = os.openpty() if self._terminal else os.pipe()
        if self._terminal:
            modes = termios.tcgetattr(self.inlet)
            modes[1] &= ~termios.OPOST  # The real terminal does the output processing.
            termios.tcsetattr(self.inlet, termios.TCSANOW, modes)
        self.fit()
        self._writing = False
        self._thread = threading.Thread(target=self._forward, name="output", daemon=True)

    def start(self) -> None:
        """Start forwarding. Call this once the job holds the inlet."""
        os.close(self.inlet)
        self._thread.start()

    def fit(self) -> None:
        if self._terminal:
            with contextlib.suppress(OSError):
                size = fcntl.ioctl(self._outlet, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def drain(self, seconds: float) -> None:
        """Wait for the output: only `seconds` for a leftover process, but without limit for a slow reader."""
        self._thread.join(seconds)
        while self._writing and self._thread.is_alive():
            self._thread.join(seconds / 10)

    def _forward(self) -> None:
        # If our reader closes the pipe, we close ours, so the job gets the error that it would get unwrapped.
        with contextlib.suppress(OSError):
            while data := os.read(self._source, BLOCK_BYTES):
                self._write(memoryview(data))
                self._listen(data)
        self._terminal = False
        os.close(self._source)

    def _write(self, data: memoryview) -> None:
        self._writing = True
        while data:
            try:
                data = data[os.write(self._outlet, data) :]
            except BlockingIOError:
                select.select([], [self._outlet], [])
        self._writing = False


def channels(listen: Callable[[bytes], None]) -> list[Channel]:
    """Return channels for standard output and error. If ours are one file, one channel keeps their order."""
    return [Channel(outlet, listen) for outlet in ((1,) if os.path.sameopenfile(1, 2) else (1, 2))]
