"""What the operating system knows of a job: its processes, the files that they write, and their ends.

It only reads /proc and holds process descriptors. Nothing here traces a process or reads from its pipes.
"""

import contextlib
import fcntl
import os
import re
import signal
import struct
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from trainmon.model.host import ProcessRef, Writers
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.host.users import user_name

# Linux 6.15 and later give the exit status of any process to whoever holds its descriptor. See pidfd.h.
PIDFD_GET_INFO, PIDFD_INFO_EXIT, PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")
HAS_CHILD_LISTS = os.path.exists("/proc/thread-self/children")
REFRESH_SECONDS = 0.05
REFRESH_SHARE = 0.005  # On a host with many processes, listing them takes no more than this share of a core.

FRAMEWORKS = (b"libtorch", b"libtensorflow", b"libpaddle", b"jaxlib")

# A shell starts programs, a filter passes their output on, and a helper is known to train nothing.
Role = Literal["shell", "filter", "helper", "program"]
_ROLES: dict[Role, str] = {
    "shell": r"-?(ba|da|z|k|a)?sh|env|nohup|setsid|stdbuf|nice|time|timeout|xargs|make",
    "filter": r"tee|cat|[ef]?grep|sed|[gm]?awk|tr|cut|ts|head|tail|forwarder\.py",
    "helper": r"tensorboard(\.main)?|wandb(-core|-service.*)?|mlflow|jupyter(-\w+)?|http\.server|trainmon|py-spy"
    r"|raylet|gcs_server|ray::.*|.*/ray/.*\.py|from multiprocessing\.(resource_tracker|forkserver) .*"
    r"|from multiprocessing\.spawn .*|.*/compile_worker/__main__\.py"
    r"|sleep|watch|nvidia-smi|(ssh|gpg)-agent|sshd|torch_shm_manager|date|ls|rm|mv|cp|ln|mkdir|touch|seq|p?kill|pgrep",
}


def script_of(command: Sequence[str]) -> str:
    """Return `train.py` for `python -u train.py --lr 1`, and for any other program its first word."""
    words = [word for word in command if word and not word.startswith("-")] or [*command[:1], ""]
    return words[1] if words[1:] and "python" in os.path.basename(words[0]) else words[0]


def program_of(command: Sequence[str]) -> str:
    """Return what a launcher runs: `train.py` for `torchrun --nproc 2 train.py`, and `swift sft` for `swift sft --lr 1`."""
    if python_file := next((word for word in command if word.endswith(".py") and "=" not in word), None):
        return python_file
    script = script_of(command)
    return (
        " ".join([script, *filter(str.isalpha, command[command.index(script) + 1 :][:1])]) if script else ""
    )


def role_of(command: Sequence[str]) -> Role:
    names = (script := script_of(command), os.path.basename(script))
    found = (role for role, pattern in _ROLES.items() if any(re.fullmatch(pattern, each) for each in names))
    return next(found, "program")


class Process:
    """A process, known by its PID and start time, whose end is seen though it may be another's child."""

    def __init__(self, pid: int) -> None:
        """Raises psutil.Error if there is none."""
        self.pid, self.info = pid, psutil.Process(pid)
        self.started, self.parent = self.info.create_time(), self.info.ppid()
        self.user = user_name(self.info.uids().real)
        # The input is read now, since the process may be gone when it matters.
        self._source = _target(pid, 0)
        self.error_files: list[str] = []  # Its standard error goes into these, if someone has looked.
        self.status: int | None = None  # It is negative for a signal, and stays None where nobody tells us.
        self.descriptor: int | None = None  # This pidfd becomes readable when the process exits.
        with contextlib.suppress(OSError, AttributeError):  # Older kernels and other systems have none.
            self.descriptor = os.pidfd_open(pid)
            self._close = weakref.finalize(self, os.close, self.descriptor)

    @property
    def ref(self) -> ProcessRef:
        return ProcessRef(self.pid, pid_space())

    def has_exited(self) -> bool:
        with contextlib.suppress(psutil.Error):
            if self.info.is_running() and self.info.status() != psutil.STATUS_ZOMBIE:
                return False
        if self.status is None and (code := self._wait_status()) is not None:
            self.status = os.waitstatus_to_exitcode(code)
        return True

    def close(self) -> None:
        if self.descriptor is not None:
            self.descriptor = self._close()

    def other_programs(self) -> list[int]:
        """Return the programs of another script that it has started, without what those have started in turn."""
        own, parents = program_of(command_of(self.pid)), {}
        with contextlib.suppress(psutil.Error):
            for each in self.info.children(recursive=True):
                if (
                    (words := command_of(each.pid))
                    and role_of(words) == "program"
                    and program_of(words) != own
                ):
                    parents[each.pid] = each.ppid()
        return [pid for pid, parent in parents.items() if parent not in parents]

    def may_delegate(self, *, had_children: bool) -> bool:
        """Whether the output may be another program's: one that it has started, or that writes into its input.

        If the process is gone already, all that is known is whether it was ever seen with a child.
        """
        is_fed = self._source.startswith("pipe:") and self._source != _target(os.getpid(), 0)
        if is_fed or self.other_programs():
            return True
        # The CPU time of children that have exited is added to the parent's.
        with contextlib.suppress(psutil.Error):
            used = self.info.cpu_times()
            return used.children_user + used.children_system > (used.user + used.system) / 2
        return had_children

    def bytes_written(self) -> int | None:
        with contextlib.suppress(psutil.Error, AttributeError):
            return int(self.info.io_counters().write_chars)
        return None

    def _wait_status(self) -> int | None:
        # Until its parent collects it, /proc has the status. It shows 0 to those who may not see it.
        with contextlib.suppress(OSError, IndexError, psutil.Error):
            code = int(Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[49])
            if (code or self.info.uids().real == os.geteuid()) and self.info.is_running():
                return code
        with contextlib.suppress(OSError, ValueError):
            asked = PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0)
            told, code = PIDFD_INFO.unpack(fcntl.ioctl(self.descriptor or -1, PIDFD_GET_INFO, asked))
            return int(code) if told & PIDFD_INFO_EXIT else None
        return None


def is_scheduled() -> bool:
    return any(name in os.environ for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"))


def command_of(pid: int) -> list[str]:
    """It is empty for a process that has exited."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).cmdline()
    return []


def is_own(pid: int) -> bool:
    """Even root reads neither the files nor the command lines of other users' jobs."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).uids().real == os.geteuid()
    return False


def children_of(pid: int) -> list[int]:
    """psutil reads every process of the host for this, so it is asked only where the kernel keeps no list."""
    if HAS_CHILD_LISTS:
        found = []
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with (
                    contextlib.suppress(OSError),
                    open(f"/proc/{pid}/task/{thread}/children", "rb") as listed,
                ):
                    found += listed.read().split()
        return [*map(int, found)]
    with contextlib.suppress(psutil.Error):
        return [each.pid for each in psutil.Process(pid).children()]
    return []


def family_of(roots: Iterable[int]) -> list[int]:
    """Return the processes and all their descendants, with parents before their children."""
    family = [*roots]
    for pid in family:
        family += children_of(pid)
    return [*dict.fromkeys(family)]


def output_files(pid: int, numbers: Collection[int] = (1, 2)) -> list[str]:
    """Return the files that one of our processes is redirected to. A `tee` is its child, or a shell's above it."""
    filters: list[int] = []
    with contextlib.suppress(psutil.Error):
        if any(_target(pid, each).startswith("pipe:") for each in numbers):
            near = (
                each
                for one in (pid, *(up.pid for up in psutil.Process(pid).parents()))
                for each in children_of(one)
            )
            filters = [each for each in near if _target(each, 0).startswith("pipe:") and is_own(each)]
            filters = [each for each in filters if role_of(command_of(each)) == "filter"]
    paths = (path for each in numbers for path in destinations(pid, each, filters)) if is_own(pid) else ()
    return [path for path in dict.fromkeys(paths) if path.startswith("/") and os.path.isfile(path)]


def holder_of(file: str) -> ProcessRef | None:
    """Return the one Python process of ours that holds the file open for writing, apart from its forks."""
    path, found = os.path.realpath(file), {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if (
                is_own(process.pid)
                and process.pid != os.getpid()
                and "python" in process.exe()
                and path in written_by(process.pid)
            ):
                found[process.pid] = process.ppid(), process.create_time()
    first = [
        ProcessRef(pid, pid_space(), began) for pid, (parent, began) in found.items() if parent not in found
    ]
    return first[0] if len(first) == 1 else None


def written_by(pid: int) -> list[str]:
    """Return the regular files that a process holds open for writing."""
    with contextlib.suppress(psutil.Error):
        return [each.path for each in psutil.Process(pid).open_files() if getattr(each, "mode", "") != "r"]
    return []


def open_devices(pid: int) -> set[str]:
    with contextlib.suppress(OSError):
        paths = (_target(pid, number) for number in os.listdir(f"/proc/{pid}/fd"))
        return {path for path in paths if path.startswith("/dev/")}
    return set()


def is_in_background(pid: int) -> bool:
    """A script's shell has a program ignore Ctrl-C if it starts it with `&`."""
    with open(f"/proc/{pid}/status", "rb") as lines:
        masks = (int(line.split()[1], 16) for line in lines if line.startswith(b"SigIgn:"))
        return any(mask >> (signal.SIGINT - 1) & 1 for mask in masks)


def is_appended_to(link: str) -> bool:
    """`link` is a descriptor's path in /proc."""
    with open(link.replace("/fd/", "/fdinfo/")) as lines:
        return any(int(line.split()[1], 8) & os.O_APPEND for line in lines if line.startswith("flags:"))


def may_train_in(file: Path, directory: Path, but: Collection[int]) -> bool:
    """Whether a process with PyTorch loaded works in the directory, or in a folder of the file below that."""
    for process in (each for each in psutil.process_iter() if each.pid not in but):
        with contextlib.suppress(psutil.Error, OSError):
            own = Path(process.cwd())
            if own == directory or (directory in own.parents and own in file.parents):
                maps = Path(f"/proc/{process.pid}/maps")
                if b"libtorch" in maps.read_bytes() if maps.exists() else "python" in process.name().lower():
                    return True
    return False


def may_train_too(pid: int, script: str) -> bool:
    """Whether the process runs that script as well, or has loaded a framework."""
    command = command_of(pid)
    with contextlib.suppress(OSError):
        if command and role_of(command) == "program":
            libraries = Path(f"/proc/{pid}/maps").read_bytes()
            return program_of(command) == script or any(each in libraries for each in FRAMEWORKS)
    return False


class Streams(NamedTuple):
    """A process's standard streams as /proc names them: a path, or such as `pipe:[123]`."""

    source: str
    # Each target maps to its descriptor's path in /proc. `tee` also has its files here.
    outputs: dict[str, str]


def streams_of(pid: int) -> Streams:
    source, numbers = _target(pid, 0), ["1", "2"]
    if source.startswith("pipe:") and role_of(command := command_of(pid)) == "filter":
        numbers = ["1"]  # What a filter reads does not go to its standard error.
        with contextlib.suppress(OSError):
            if os.path.basename(script_of(command)) == "tee":
                numbers += set(os.listdir(f"/proc/{pid}/fd")) - {"0", "1", "2"}
    return Streams(
        source, {name: f"/proc/{pid}/fd/{each}" for each in numbers if (name := _target(pid, each))}
    )


def destinations(pid: int, number: int, filters: Collection[int]) -> dict[str, str]:
    """Return where one of a process's outputs ends up, after any of these filters, as `Streams.outputs` does."""
    readers = {streams.source: streams for streams in map(streams_of, filters) if ":[" in streams.source}
    found = {_target(pid, number): f"/proc/{pid}/fd/{number}"}
    while pipe := next(filter(readers.__contains__, found), None):
        del found[pipe]
        found |= readers.pop(pipe).outputs
    return found


def _target(pid: int, number: int | str) -> str:
    with contextlib.suppress(OSError):  # It is closed, or the process is gone or another user's.
        return os.readlink(f"/proc/{pid}/fd/{number}")
    return ""


def wait_until_idle(filters: Collection[int], seconds: float) -> None:
    """Wait until the filters have passed on all their input.

    A filter sleeps only when its input is empty. One may wake another, so all must be asleep twice in a row.
    """
    deadline, calm_looks = time.monotonic() + seconds, 0
    while calm_looks < 2 and time.monotonic() < deadline:
        calm_looks += 1
        for pid in filters:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                    calm_looks = 0
                    time.sleep(0.001)


def has_other_writers(file: str | int) -> bool:
    """Whether the file is the output of a process that is neither ours nor one that we run under."""
    we, writers = psutil.Process(), OutputWriters().of(file)
    family = {each.pid for each in (we, *we.parents(), *we.children(recursive=True))}
    return bool(writers and writers.pids - family)


class NewProcesses:
    """Tells which processes have appeared. The kernel does not announce that to an ordinary user."""

    def __init__(self) -> None:
        self.pids: set[int] = set()
        self.pause = REFRESH_SECONDS  # Looking more often would cost too much.

    def look(self) -> list[int]:
        """Return the new ones, with parents before their children unless the numbers have wrapped."""
        start, before, self.pids = time.thread_time(), self.pids, set(psutil.pids())
        self.pause = max(REFRESH_SECONDS, (time.thread_time() - start) / REFRESH_SHARE)
        return sorted(self.pids - before)


class OutputWriters:
    """Finds the processes whose output goes into a file, directly or through filters such as `tee`."""

    def __init__(self) -> None:
        self._new, self._space = NewProcesses(), pid_space()
        self._streams: dict[int, Streams] = {}
        self._by_output: dict[str, list[int]] = {}
        self._young: list[int] = []  # A shell redirects a child just after making it, so each is read twice.
        self._due = 0.0

    def of(self, file: str | int) -> Writers | None:
        """Return None if no such process can be seen. The file may be given as a descriptor."""
        programs: dict[int, psutil.Process] = {}
        pids = frozenset(self._writing(file))
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                if (command := command_of(pid)) and role_of(command) == "program":
                    programs[pid] = psutil.Process(pid)
        refs = []
        for pid, process in sorted(programs.items()):
            with contextlib.suppress(psutil.Error):
                if not _descends(process, programs.keys(), pids):
                    refs.append(ProcessRef(pid, self._space, process.create_time()))
        return Writers(tuple(refs), pids) if pids else None

    def _writing(self, file: str | int) -> Iterator[int]:
        self._refresh()
        with contextlib.suppress(OSError):
            path = os.path.realpath(f"/proc/self/fd/{file}" if isinstance(file, int) else file)
            # A container may have another file under the same path.
            found = [
                pid
                for pid in self._by_output.get(path, ())
                if _is_same(self._streams[pid].outputs[path], os.stat(file))
            ]
            for pid in found:  # The loop appends the processes that write into each filter that it finds.
                yield pid
                if (source := self._streams[pid].source).startswith("pipe:") and (
                    role_of(command_of(pid)) == "filter"
                ):
                    found += [each for each in self._by_output.get(source, ()) if each not in found]

    def _refresh(self) -> None:
        if time.monotonic() < self._due:
            return
        new = self._new.look()
        unread, self._young, self._due = [*self._young, *new], new, time.monotonic() + self._new.pause
        if unread or self._streams.keys() - self._new.pids:
            streams = self._streams | {pid: streams_of(pid) for pid in unread}
            self._streams = {pid: each for pid, each in streams.items() if pid in self._new.pids}
            self._by_output = defaultdict(list)
            for pid, each in self._streams.items():
                for output in each.outputs:
                    self._by_output[output].append(pid)


def _is_same(link: str, file: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.stat(link), file)
    return False


def _descends(process: psutil.Process, programs: Collection[int], writers: Collection[int]) -> bool:
    """Whether one of the programs has started it, as torchrun starts its ranks."""
    while (parent := process.ppid()) in writers and parent not in programs:
        process = psutil.Process(parent)
    return parent in programs
