"""One launch of a training command. It stays in our process group, so the terminal treats it as ours."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from trainmon.wrapper.front import pass_signal
from trainmon.wrapper.output import Output
from trainmon.wrapper.reader import Reader

GRACE_SECONDS = 10.0
SAVING_SECONDS = 120.0
POLL_SECONDS = 0.05


class Exit(NamedTuple):
    status: int  # It is negative for a signal.
    cpu_seconds: float  # This includes the children that the process waited for.


class Job:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], reader: Reader) -> None:
        self.reader = reader
        self.exit: Exit | None = None
        self._output = output = Output(reader)
        try:
            # Descriptors that we inherited, such as MPI's, are the job's; Python's own are never inherited.
            self._process = subprocess.Popen(
                command, env=env, stdout=output.stdout, stderr=output.stderr, close_fds=False
            )
        finally:
            output.close_inlets()
        self.pid, self.output_files = self._process.pid, output.files

    @property
    def blocked(self) -> bool:
        """Whether its output waits for our reader, so that its silence is no fault of its own."""
        return self._output.blocked

    def wait(self, seconds: float) -> int | None:
        """Return the command's exit status, which is negative for a signal, or None while it runs."""
        deadline = time.monotonic() + seconds
        while not self.exit:
            if ended := _reap(self.pid):
                self._ended(ended[1])
            elif time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            else:
                self.reap()
                break
        return self._process.returncode

    def reap(self) -> dict[int, Exit]:
        """Return the exits of our children since the last call, by pid. We adopt the job's orphans."""
        exits = dict(iter(lambda: _reap(-1), None))
        if self.pid in exits and not self.exit:
            self._ended(exits.pop(self.pid))
        return exits

    def drain(self) -> None:
        """Wait until what it has printed is passed on and analysed."""
        self._output.drain()
        self.reader.catch_up()

    def pass_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._output.resize()
        if not self.exit:
            pass_signal(self.pid, number)

    def processes(self) -> list[psutil.Process]:
        forwarders = self._output.forwarders()
        return [each for each in psutil.Process().children(recursive=True) if each.pid not in forwarders]

    def end_gently(self) -> None:
        """Ask the command alone first, since a trainer that saves on SIGTERM needs its workers for that."""
        deadline = time.monotonic() + SAVING_SECONDS
        if not self.exit:
            os.kill(self.pid, signal.SIGTERM)
            self.wait(SAVING_SECONDS)
        # A shell script dies at once, and passes nothing on to its trainer.
        self.end_all(max(GRACE_SECONDS, deadline - time.monotonic()))

    def end_all(self, grace: float = GRACE_SECONDS) -> None:
        """Send SIGTERM, and SIGKILL for what is left after the grace."""
        deadline, terminated = time.monotonic() + grace, set()
        while (left := self.processes()) and time.monotonic() < deadline + GRACE_SECONDS:
            for process in left:
                with contextlib.suppress(psutil.Error):
                    if time.monotonic() > deadline:
                        process.kill()
                    elif process not in terminated:
                        terminated.add(process)
                        process.terminate()
                        process.resume()
            time.sleep(POLL_SECONDS)
            self.reap()

    def _ended(self, how: Exit) -> None:
        self.exit, self._process.returncode = how, how.status


def _reap(pid: int) -> tuple[int, Exit] | None:
    with contextlib.suppress(ChildProcessError):
        ended, status, used = os.wait4(pid, os.WNOHANG)
        if ended:
            return ended, Exit(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime)
    return None
