"""Tells a trainer from a service among the processes that a command leaves, and follows it to its end."""

import contextlib
import os
import re
import stat
import time

import psutil

from trainmon.wrapper.console import Console
from trainmon.wrapper.job import POLL_SECONDS, Exit, Job
from trainmon.wrapper.reader import OutputFile, has_other_writers, identity, is_appended_to, output_paths

DECISION_SECONDS = 3.0
BUSY_CORE_SHARE = 0.2
TRAINED_CPU_SECONDS = 10.0  # A command that has used more may have trained without printing.
CPU_TICK_SECONDS = 0.01
SERVICE = re.compile(
    r"tensorboard(\.main)?|wandb(-core|-service.*)?|mlflow|jupyter(-\w+)?|http\.server"
    r"|raylet|gcs_server|ray::.*|.*/ray/.*\.py|from multiprocessing\.(resource_tracker|forkserver) .*"
    r"|sleep|tail|tee|cat|watch|nvidia-smi|(ssh|gpg)-agent|sshd?|torch_shm_manager"
)


class Background:
    """Make it once the command has exited."""

    def __init__(self, job: Job, console: Console) -> None:
        self._job, self._console = job, console
        self._done_cpu = job.exit.cpu_seconds if job.exit else 0.0  # What has ended well has used this.
        self._live: dict[int, float] = {}  # Each orphan that is no service has its tree's CPU seconds.
        self._exits: dict[int, Exit] = {}
        self._files = set(job.output_files)  # These are being read.
        self._written: dict[int, int] = {}  # Each process that shares the command's output has its bytes.

    def find_trainer(self) -> int | None:
        """Return the pid of an orphan that trains, if there is one. That may take a few seconds to tell."""
        self._done_cpu += sum(each.cpu_seconds for each in self._exits.values())
        self._exits.clear()
        if not self._job.processes():
            return None
        self._job.drain()  # The command's own last lines may still be on their way, and are no orphan's.
        printed, start = self._console.size, time.monotonic()
        trained = self._console.shows_progress() or self._done_cpu > TRAINED_CPU_SECONDS
        halfway: float | None = None
        while cpu := self._look():
            busiest, used = max(cpu, key=cpu.__getitem__), sum(cpu.values())
            self._job.reader.catch_up()
            # They have used far more CPU than the command, as when that only launched them.
            did_the_work = used + CPU_TICK_SECONDS > 2 * self._done_cpu
            printed_most = sum(self._written.values()) > printed / 2
            if (
                self._console.shows_progress(printed)
                or (did_the_work and (not trained or printed_most or self._failure()))
                or (not trained and self._console.size > printed)
            ):
                return busiest
            waited = time.monotonic() - start
            if halfway is None and waited > DECISION_SECONDS / 2:
                halfway = used  # A service is busy too while it starts.
            elif halfway is not None and waited > DECISION_SECONDS:
                return busiest if used - halfway > BUSY_CORE_SHARE * DECISION_SECONDS / 2 else None
            if not self._live:
                break
            time.sleep(2 * POLL_SECONDS)
        return None

    def wait(self, seconds: float) -> int | None:
        """Return the first failure's status, or 0 once the orphan that worked most has ended, or None."""
        if (status := self._status()) is None:
            time.sleep(seconds)
            self._look()
            status = self._status()
        return status

    def _status(self) -> int | None:
        ended = max((each.cpu_seconds for each in self._exits.values()), default=-1.0)
        return self._failure() or (0 if all(cpu <= ended for cpu in self._live.values()) else None)

    def _failure(self) -> int | None:
        return next((each.status for each in self._exits.values() if each.status), None)

    def _look(self) -> dict[int, float]:
        """Return the CPU seconds of the orphans, ended ones too."""
        before, self._live, self._written = self._live, {}, {}
        for process in self._job.processes():
            with contextlib.suppress(psutil.Error):
                if process.ppid() != os.getpid():
                    continue
                if process.status() == psutil.STATUS_ZOMBIE:  # Its command line is gone.
                    if process.pid in before or not (before or SERVICE.fullmatch(process.name())):
                        self._live[process.pid] = 0.0
                elif not _is_service(process):
                    self._live[process.pid] = 0.0
                    for each in (process, *process.children(recursive=True)):
                        self._live[process.pid] += sum(each.cpu_times()[:4])
                        self._read_output_of(each)
        for pid, how in self._job.reap().items():
            if self._live.pop(pid, before.get(pid)) is not None:
                self._exits[pid] = how
        return self._live | {pid: how.cpu_seconds for pid, how in self._exits.items()}

    def _read_output_of(self, process: psutil.Process) -> None:
        for path in output_paths(process.pid):
            with contextlib.suppress(OSError):
                file = os.stat(path)
                if identity(file) in self._job.output_files:
                    self._written[process.pid] = process.io_counters().write_chars
                elif stat.S_ISREG(file.st_mode) and identity(file) not in self._files:
                    self._files.add(identity(file))
                    if not has_other_writers(file):
                        self._job.reader.add(OutputFile(path), file.st_size if is_appended_to(path) else 0)


def _is_service(process: psutil.Process) -> bool:
    """The program is the first word, or for Python the first that is no option."""
    words = [word for word in process.cmdline() if not word.startswith("-")] or [process.name()]
    program = words[1] if words[1:] and "python" in os.path.basename(words[0]) else words[0]
    return any(map(SERVICE.fullmatch, (program, os.path.basename(program))))
