"""The programs that a command starts through its shells, and where the output of each goes."""

import contextlib
import os
import select
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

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
    had_children: bool = False
    work: tuple[bool, float] = (False, 0.0)  # It has written something, and used so many CPU seconds.
    written: list[int | None] = field(default_factory=list)  # It had written so many bytes at the last looks.

    @property
    def script(self) -> str:
        return jobs.program_of(self.command)

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.seen

    @property
    def details(self) -> dict[str, object]:
        """A sender that speaks for this program has these fields."""
        return {"process": self.process.ref, "trainer_pid": self.process.pid, "trainer_exited": False}

    def pids(self) -> list[int]:
        with contextlib.suppress(psutil.Error):
            return [self.process.pid, *(each.pid for each in self.process.info.children(recursive=True))]
        return [self.process.pid]

    def is_silent(self) -> bool:
        """Call it at each look. Return whether the process itself has written nothing for the last two."""
        self.written = [*self.written[-2:], self.process.bytes_written()]
        return None not in self.written and self.written == self.written[:1] * 3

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
        self._launchers: set[int] = set()
        self._waiting: list[Program] = []  # `started` has found these, and has yet to return them.

    def look_behind(self, launcher: Program) -> Program | None:
        """`python sweep.py` and `conda run` start trainers as a shell does. Return the one that runs now."""
        pids = launcher.process.other_programs()
        with contextlib.suppress(psutil.Error):
            if len(pids) == 1 and (command := jobs.command_of(pids[0])):
                trainer = Program(jobs.Process(pids[0]), command, launcher.console, launcher.files)
                between = takewhile(
                    lambda each: each.pid != launcher.process.pid, trainer.process.info.parents()
                )
                self.shells |= {launcher.process.pid, *(each.pid for each in between)}
                self._launchers.add(launcher.process.pid)
                self.live[self.live.index(launcher)] = trainer
                self._new = jobs.NewProcesses()  # Filters such as `tee` have yet to be found.
                return trainer
        return None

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
        for each in self.live if jobs.HAS_CHILD_LISTS else ():
            each.had_children = each.had_children or bool(jobs.children_of(each.process.pid))
        if found:
            jobs.wait_until_idle({*self._filters, *self._forwarders}, PASSING_SECONDS)
        for program in found:
            program.process.status = self._job.statuses.get(program.process.pid, program.process.status)
            program.ended = self._changed_at = time.monotonic()
            program.process.close()
            self.live.remove(program)
        return found

    def has_unseen(self) -> bool:
        """Whether a shell runs a program that `started` has yet to return."""
        children = {each for shell in self.shells for each in jobs.children_of(shell)}
        commands = map(jobs.command_of, children - {each.process.pid for each in self.live})
        return "program" in map(self._role_of, commands)

    def _role_of(self, command: Sequence[str]) -> jobs.Role:
        """A launcher's child has the launcher's command until it has become its program, just as a shell's."""
        is_a_copy = any(command == jobs.command_of(each) for each in self._launchers & self.shells)
        return "shell" if is_a_copy or not command else jobs.role_of(command)

    def started(self, *, orphans: bool = False) -> list[Program]:
        """Return the new ones. With `orphans`, those count too that a program has left to us."""
        if orphans:
            known = {each.process.pid for each in (*self.live, *self._waiting)}
            self.shells |= {each.pid for each in psutil.Process().children()} - known
        found = [*self._among_the_shells()]
        deadline = time.monotonic() + PIPE_SECONDS
        while any(self._awaits_a_filter(each.pid) for each, _ in found) and time.monotonic() < deadline:
            time.sleep(QUICKEST_LOOK)
            found += self._among_the_shells()
        self._waiting += [Program(each, command, *self._output_of(each.pid)) for each, command in found]
        # An exit comes first, or a script's next trainer would seem to run beside the last.
        if self._waiting and not orphans and any(each.process.has_exited() for each in self.live):
            return []
        new, self._waiting = self._waiting, []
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
        parents, known = {*self.shells, os.getpid()}, {each.process.pid for each in self.live}
        for pid in dict.fromkeys([*sorted(self.shells), *(self._new.look() if self.shells else ())]):
            try:
                if pid in known or (pid not in self.shells and psutil.Process(pid).ppid() not in parents):
                    continue
                command = jobs.command_of(pid) or (self._command if pid == self._job.pid else ())
                role = "shell" if pid in self._launchers else self._role_of(command)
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
        reader, files, ours = self._job.reader, [], self._job.output.files
        console = reader.console
        with contextlib.suppress(OSError):
            out, err = (self._destinations(pid, number) for number in (1, 2))
            # A Trainer's bar has the steps of its losses, so the two streams stay together if they can.
            # But with `&`, the command's output may have another trainer's lines too.
            is_teed, has_errors_here = (not each.keys().isdisjoint(ours) for each in (out, err))
            is_apart = jobs.is_in_background(pid) and (not is_teed or out.keys() == err.keys())
            for found in (out, err):
                is_read = not (found.keys().isdisjoint(ours) or (is_apart and found.keys() <= out.keys()))
                for key, (path, link, file) in found.items():
                    if not stat.S_ISREG(file.st_mode) or key in ours:
                        continue
                    if key not in self._consoles and jobs.has_other_writers(link):
                        continue
                    files.append(path)
                    if not is_read and key not in self._consoles:
                        is_own = found is out and (is_apart or not has_errors_here)
                        self._consoles[key] = Console() if is_own else console
                        start = file.st_size if jobs.is_appended_to(link) else 0
                        reader.add(OutputFile(link), start, self._consoles[key])
                    if not is_read and found is out:
                        console = self._consoles[key]
                    is_read = True
        self._close_unused(console)
        return console, [*dict.fromkeys(files)]

    def _destinations(self, pid: int, number: int) -> dict[tuple[int, int], tuple[str, str, os.stat_result]]:
        """Return the path, the link in /proc and the status of each end of an output, by the file's identity."""
        links = jobs.destinations(pid, number, self._filters)
        files = ((path, link, os.stat(link)) for path, link in links.items() if path)
        return {identity(each[2]): each for each in files}

    def _close_unused(self, newest: Console) -> None:
        used = {newest, self._job.reader.console, *(each.console for each in self.live)}
        for key, console in [*self._consoles.items()][:-MAX_FILES]:
            if console not in used:
                self._job.reader.remove(self._consoles.pop(key))
