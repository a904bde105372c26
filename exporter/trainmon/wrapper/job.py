"""One launch of a training command. It stays in our process group, so the terminal treats it as ours."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

import psutil

from trainmon.sources.host.jobs import command_of
from trainmon.wrapper.front import Front, pass_signal
from trainmon.wrapper.output import Output, is_forwarder
from trainmon.wrapper.reader import Reader

GRACE_SECONDS = 10.0
SAVING_SECONDS = 120.0
POLL_SECONDS = 0.05


class Job:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], reader: Reader, front: Front) -> None:
        """If the front has taken over, the job runs already, and has become our child."""
        self.reader, self._front, pid = reader, front, front.orphan and front.orphan.pid
        self.statuses: dict[int, int] = {}  # We have collected these children, as we adopt the job's orphans.
        self.output = output = Output(reader, is_running=pid is not None)
        try:
            # Descriptors that we inherited, such as MPI's, are the job's; Python's own are never inherited.
            self._process = (
                None
                if pid
                else subprocess.Popen(
                    command, env=env, stdout=output.stdout, stderr=output.stderr, close_fds=False
                )
            )
        finally:
            output.close_inlets()
        self.pid = self._process.pid if self._process else pid or 0

    @property
    def blocked(self) -> bool:
        """Whether its output waits for our reader, so that its silence is no fault of its own."""
        return self.output.blocked

    def poll(self) -> int | None:
        """Return the command's exit status, which is negative for a signal, or None while it runs."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
                if ended[0] == self.pid:  # Only we know its status now, and we may yet be killed.
                    self._front.ended(self.statuses[self.pid])
        if self._process:
            self._process.returncode = self.statuses.get(self.pid)
        return self.statuses.get(self.pid)

    def drain(self) -> None:
        """Wait until what it has printed is passed on and analysed."""
        self.output.drain()
        self.reader.catch_up()

    def pass_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self.output.resize()
        if self.pid not in self.statuses:
            pass_signal(self.pid, number)

    def processes(self) -> list[psutil.Process]:
        children = psutil.Process().children(recursive=True)
        return [each for each in children if not is_forwarder(command_of(each.pid))]

    def end_gently(self) -> None:
        """Ask the command alone first, since a trainer that saves on SIGTERM needs its workers for that."""
        deadline = time.monotonic() + SAVING_SECONDS
        if self.pid not in self.statuses:
            os.kill(self.pid, signal.SIGTERM)
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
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
            self.poll()
