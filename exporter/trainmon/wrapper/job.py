"""One launch of a training command. It stays in our process group, so the terminal treats it as ours."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from trainmon.wrapper.output import channels

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 10.0
DRAIN_SECONDS = 1.0
FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)


class Job:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], listen: Callable[[bytes], None]
    ) -> None:
        if sys.platform == "linux":  # torchrun's workers have their own sessions, so we adopt their orphans.
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._channels = channels(listen)
        stdout, stderr = self._channels[0].inlet, self._channels[-1].inlet
        # Descriptors that we inherited, such as MPI's, are the job's; Python's own are never inherited.
        self._process = subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr, close_fds=False)
        self.pid = self._process.pid
        for channel in self._channels:
            channel.start()

    def wait(self, seconds: float) -> int | None:
        """Return the exit status, which is negative for a signal, or None while it runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._reap_orphans()
        return self._process.returncode

    def drain(self) -> None:
        for channel in self._channels:
            channel.drain(DRAIN_SECONDS)

    def pass_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            for channel in self._channels:
                channel.fit()
        if not (number in FROM_KEYS and _in_foreground()):  # The terminal has sent those to the job too.
            self._process.send_signal(number)

    def processes(self) -> list[psutil.Process]:
        return psutil.Process().children(recursive=True)

    def end_all(self) -> None:
        """Send SIGTERM, and SIGKILL for what is left after the grace."""
        deadline, terminated = time.monotonic() + GRACE_SECONDS, set()
        while (left := self.processes()) and time.monotonic() < deadline + GRACE_SECONDS:
            for process in left:
                with contextlib.suppress(psutil.Error):
                    if time.monotonic() > deadline:
                        process.kill()
                    elif process not in terminated:
                        terminated.add(process)
                        process.terminate()
                        process.resume()
            time.sleep(0.05)
            self.wait(0)

    def _reap_orphans(self) -> None:
        with contextlib.suppress(ChildProcessError, AttributeError):  # Only Linux gives us orphans.
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
                if ended.si_pid == self.pid:
                    self._process.poll()
                else:
                    os.waitpid(ended.si_pid, 0)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
