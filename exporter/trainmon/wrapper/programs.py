"""The programs that a command starts through its shells, and where the output of each goes."""

import contextlib
import os
import select
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import psutil

from trainmon.client.clock import steady_time
from trainmon.model.diagnosis import Diagnosis
from trainmon.sources.host import jobs
from trainmon.wrapper.console import Console
from trainmon.wrapper.job import POLL_SECONDS, Job
from trainmon.wrapper.output import is_forwarder
from trainmon.wrapper.reader import OutputFile, identity

QUICKEST_LOOK = 0.005
PIPE_SECONDS = 0.25  # A shell starts `tee` just after the program that writes into it.
PASSING_SECONDS = 1.0  # A program's last lines get so long to pass through `tee` and the like.
MAX_FILES = 64


@dataclass(eq=False)
class Program:
    process: jobs.Process
    command: Sequence[str]
    console: Console  # It gets the program's standard output.
    files: list[str]  # Its output goes into these too, and no other job's does.
    seen: float = field(default_factory=time.monotonic)
    began: float = field(default_factory=steady_time)  # This is the same moment, as a time of day.
    ended: float | None = None
    error: Diagnosis | None = None  # Its output ended in this.
    indirect: bool = False  # Another program may have done its training.
    work: tuple[bool, float] = (False, 0.0)  # It has written something, and used so many CPU seconds.

    @property
    def script(self) -> str:
        return jobs.program_of(self.command)

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.seen

    def pids(self) -> list[int]:
        with contextlib.suppress(psutil.Error):
            return [self.process.pid, *(each.pid for each in self.process.info.children(recursive=True))]
        return [self.process.pid]

    def measure(self) -> None:
        with contextlib.suppress(psutil.Error, AttributeError):
            tree = [*map(psutil.Process, self.pids())]
            cpu = sum(sum(each.cpu_times()[:4]) for each in tree)
            self.work = any(each.io_counters().write_chars for each in tree), cpu


class Programs:
    def __init__(self, job: Job, command: Sequence[str]) -> None:
        self.live: list[Program] = []
        self.shells = {job.pid}  # A shell's child is a shell too, until it has become its program.
        self._job, self._command = job, command
        self._new, self._filters = jobs.NewProcesses(), set[int]()
        self._forwarders = {
            each.pid for each in psutil.Process().children() if is_forwarder(jobs.command_of(each.pid))
        }
        self._consoles: dict[tuple[int, int], Console] = {}  # Keyed by the identity of a file.
        self._changed_at = time.monotonic()

    def wait(self, seconds: float) -> None:
        """Return early at a program's exit. A shell is looked at most often just after one, when it starts the next."""
        descriptors = [each.process.descriptor for each in self.live]
        if self.shells:
            calm = time.monotonic() - self._changed_at
            seconds = min(seconds, max(QUICKEST_LOOK, calm / 10, min(calm, self._new.pause)))
        poll = select.poll()
        for descriptor in filter(None, descriptors):
            poll.register(descriptor, select.POLLIN)
        poll.poll(1000 * (seconds if all(descriptors) else min(seconds, POLL_SECONDS)))

    def exited(self) -> list[Program]:
        """Return those that have exited since the last call."""
        found = [each for each in self.live if each.process.has_exited()]
        self._job.poll()
        if found:
            jobs.wait_until_idle({*self._filters, *self._forwarders}, PASSING_SECONDS)
        for program in found:
            program.process.status = self._job.statuses.get(program.process.pid, program.process.status)
            program.ended = self._changed_at = time.monotonic()
            program.process.close()
            self.live.remove(program)
        return found

    def started(self, *, orphans: bool = False) -> list[Program]:
        """Return the new ones. With `orphans`, those count too that a program has left to us."""
        if orphans:
            known = {each.process.pid for each in self.live}
            self.shells |= {each.pid for each in psutil.Process().children()} - known
        found = [*self._among_the_shells()]
        deadline = time.monotonic() + PIPE_SECONDS
        while any(self._awaits_a_filter(each.pid) for each, _ in found) and time.monotonic() < deadline:
            time.sleep(QUICKEST_LOOK)
            found += self._among_the_shells()
        new = [Program(process, command, *self._output_of(process.pid)) for process, command in found]
        self.live += new
        return new

    def _awaits_a_filter(self, pid: int) -> bool:
        """Whether its output ends in a pipe whose reader we have yet to find."""
        jobs.wait_until_idle(self._filters, PIPE_SECONDS)  # By then `tee` has opened its files.
        with contextlib.suppress(OSError):
            pipes = (link for name, link in jobs.destinations(pid, 1, self._filters).items() if ":[" in name)
            return any(identity(os.stat(link)) not in self._job.output.files for link in pipes)
        return False

    def _among_the_shells(self) -> Iterator[tuple[jobs.Process, Sequence[str]]]:
        parents = {*self.shells, os.getpid()}
        for pid in dict.fromkeys([*sorted(self.shells), *(self._new.look() if self.shells else ())]):
            try:
                if pid not in self.shells and psutil.Process(pid).ppid() not in parents:
                    continue
                command = jobs.command_of(pid) or (self._command if pid == self._job.pid else ())
                role = jobs.role_of(command) if command else "shell"
                if role == "shell" and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    self.shells.add(pid)
                    parents.add(pid)
                    continue
                if role == "filter" and pid not in self._forwarders:
                    self._filters = {pid, *filter(psutil.pid_exists, self._filters)}
                elif role == "program":
                    yield jobs.Process(pid), command
                parents.discard(pid)
            except psutil.Error:
                pass
            self.shells.discard(pid)

    def _output_of(self, pid: int) -> tuple[Console, list[str]]:
        """Read the files that a program is redirected to. Those that one script uses again keep their console."""
        reader, files = self._job.reader, []
        console = reader.console
        for number in (1, 2):
            with contextlib.suppress(OSError):
                links = jobs.destinations(pid, number, self._filters)
                found = {path: (link, os.stat(link)) for path, link in links.items()}
                is_read = any(identity(file) in self._job.output.files for _, file in found.values())
                for path, (link, file) in found.items():
                    key = identity(file)
                    if not stat.S_ISREG(file.st_mode) or key in self._job.output.files:
                        continue
                    if key not in self._consoles and jobs.has_other_writers(link):
                        continue
                    files.append(path)
                    if not is_read and key not in self._consoles:
                        self._consoles[key] = Console() if number == 1 else console
                        start = file.st_size if jobs.is_appended_to(link) else 0
                        reader.add(OutputFile(link), start, self._consoles[key])
                    if not is_read and number == 1:
                        console = self._consoles[key]
                    is_read = True
        self._close_unused(console)
        return console, [*dict.fromkeys(files)]

    def _close_unused(self, newest: Console) -> None:
        used = {newest, self._job.reader.console, *(each.console for each in self.live)}
        for key, console in [*self._consoles.items()][:-MAX_FILES]:
            if console not in used:
                self._job.reader.remove(self._consoles.pop(key))
