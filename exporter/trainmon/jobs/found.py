"""Jobs that ran before trainmon looked: which process stands for each, and which files it writes.

Looking only reads /proc and those files. It sends no signal, traces nothing, and reads from no pipe.
"""

import contextlib
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath

import psutil

from trainmon.detect.same_points import LossSample
from trainmon.jobs.command import name_of, settings_of
from trainmon.jobs.logs import JobLogs
from trainmon.model.errors import SourceError
from trainmon.model.host import ProcessRef
from trainmon.model.logs import FOUND, FoundJob, Idle, LogUpdate, Unreadable
from trainmon.model.run import run_name
from trainmon.model.run_status import WatchRequest
from trainmon.model.tags import TagRules
from trainmon.sources.host import jobs
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.host.processes import is_running
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.logs.formats import CONSOLE, format_of, is_log
from trainmon.sources.logs.tables.columns import NotALogError
from trainmon.sources.logs.tail import Tail
from trainmon.sources.logs.tree import SKIPPED, ListedFiles
from trainmon.sources.printed.metrics import PrintedMetrics

LOOK_SHARE = (
    0.0004  # Listing the jobs' open files takes no more than this share of a core, and so does searching.
)
MAX_LOOK_PAUSE, MAX_SEARCH_PAUSE = 15.0, 60.0  # A young job is looked at more often.
PEEK_BYTES = 2**20
MAX_TRAINERS = 16
FIRST_STRETCHES = 4  # A file's first loss lies in so many stretches, if it has any.


def job_of(pid: int) -> psutil.Process:
    """Return the first process of the job that a rank or a loader's worker belongs to. Raises psutil.Error."""
    process = psutil.Process(pid)
    while (parent := process.parent()) and jobs.is_own(parent.pid) and _works_for(process, parent):
        process = parent
    return process


def _works_for(child: psutil.Process, parent: psutil.Process) -> bool:
    """A fork has its parent's command. A launcher gives each rank its number, but a sweep's script does not."""
    own, above = child.cmdline(), parent.cmdline()
    if own == above or any("multiprocessing" in word for word in own[:4]):
        return True
    is_rank = (
        not child.environ().keys().isdisjoint(("LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PADDLE_TRAINER_ID"))
    )
    return (
        is_rank and jobs.role_of(above) == "program" and ("python" in parent.exe() or "mpi" in parent.name())
    )


def is_wrapped(process: psutil.Process) -> bool:
    return "TRAINMON_PARENT" in process.environ()


def ref_of(process: psutil.Process) -> ProcessRef:
    return ProcessRef(process.pid, pid_space(), process.create_time())


class Followed:
    """One job, and the search for its files. That of a job which is gone is only remembered."""

    def __init__(self, job: FoundJob) -> None:
        self.job = job
        self.due, self.ended = 0.0, None if job.is_alive else time.monotonic()
        self._name, self._is_training, self._search_due = job.name, bool(job.files), 0.0
        self._consoles, self._others = set(job.consoles), set[str]()
        self._trainings: list[list[str]] = []  # Each has its run paths.
        self._peeks: dict[str, tuple[PrintedMetrics, int]] = {}
        self._logs: JobLogs | None = None

    @classmethod
    def of(cls, process: psutil.Process) -> "Followed":
        command, directory = process.cmdline(), process.cwd()
        return cls(
            FoundJob(ref_of(process), run_name(name_of(command, directory)), settings_of(command, directory))
        )

    def ask_for(self, request: WatchRequest) -> None:
        self._name, self.due = run_name(request.name) or self._name, 0.0
        self._consoles.update(request.logs)
        self.job = replace(self.job, is_asked_for=True, is_named=self.job.is_named or bool(request.name))

    def look(self, tags: TagRules, jobs_count: int) -> None:
        """Its open files are cheap to list. Its directories are searched when those change, and otherwise seldom."""
        job, pid, start = self.job, self.job.process.pid, time.thread_time()
        pids = [each for each in jobs.family_of([pid]) if jobs.is_own(each)] if job.is_alive else []
        # A launcher's ranks may have files of their own, but their workers only inherit those.
        trainers = [each for each in (pid, *jobs.children_of(pid)) if each in pids][:MAX_TRAINERS]
        held = {file for each in trainers for file in jobs.written_by(each) if _is_own_log(file)}
        self._consoles.update(
            (file for each in trainers for file in jobs.output_files(each)), filter(_is_console, held)
        )
        others, now = held - self._consoles, time.monotonic()
        self.due = now + max(
            (time.thread_time() - start) * jobs_count / LOOK_SHARE, self._pause(MAX_LOOK_PAUSE)
        )
        if now >= self._search_due or not job.is_alive or not others <= self._others:
            self._search(pids)
            cost = (time.thread_time() - start) * jobs_count
            self._search_due = now + max(cost / LOOK_SHARE, self._pause(MAX_SEARCH_PAUSE))
        self._others |= others
        self.job = job = replace(job, pids=tuple(pids) or job.pids)
        self._is_training = self._is_training or job.is_asked_for or self._shows_a_loss(tags)
        if self._is_training:
            # A table with a name of its own is a run by itself, under that name without its ending.
            tables = (
                os.path.splitext(file)[0] for file in self._others if not is_log(os.path.basename(file))
            )
            self.job = replace(
                job,
                name=self._name if len(self._trainings) < 2 else f"{self._name}-{len(self._trainings)}",
                consoles=tuple(sorted(self._consoles)),
                directories=(*(self._trainings[-1] if self._trainings else ()), *sorted(tables)),
                files=tuple(sorted({*job.files, *self._consoles, *self._others})),
            )

    def _pause(self, most: float) -> float:
        return min(most, (time.time() - self.job.process.alive_at) / 10)

    def _search(self, pids: list[int]) -> None:
        if self._logs is None:
            self._logs = JobLogs(LossSample(), process := psutil.Process(self.job.process.pid))
            self._logs.add_program(process.cmdline(), process.pid)
        self._trainings = self._logs.find(pids)
        self._others.update(self._logs.files)

    def _shows_a_loss(self, tags: TagRules) -> bool:
        """A server has a log too, and may write event files. A Trainer's bar counts, since its first loss comes late."""
        for file in self._consoles:
            with contextlib.suppress(OSError), open(file, "rb") as console:
                printed, offset = self._peeks.get(file) or (PrintedMetrics(), 0)
                console.seek(max(offset, os.fstat(console.fileno()).st_size - PEEK_BYTES))
                printed.feed(console.read(PEEK_BYTES))
                self._peeks[file] = printed, console.tell()
                if printed.take(time.time()).step is not None:
                    return True
        return any(_has_loss(file, tags) for file in self._others)


class JobSource:
    def __init__(
        self,
        holders: Callable[[], Collection[int]],
        is_read: Callable[[str], bool],
        known: Sequence[FoundJob],
        tags: TagRules,
        keep_ended: float,
    ) -> None:
        """`is_read` says whether another source reads a file. The `known` jobs were followed before a restart."""
        self.requests: deque[WatchRequest] = deque()  # Any thread may add to it.
        self._holders, self._is_read, self._tags, self._keep_ended = holders, is_read, tags, keep_ended
        self._followed = {each.process: Followed(each) for each in known}
        self._jobs_by_holder: dict[int, ProcessRef | None] = {}
        self._files = ListedFiles()
        self._directory = LogDirectory(Path(FOUND), tree=self._files)

    def poll(self) -> Iterator[LogUpdate]:
        """A job is told before its new files are read, so that they go to its run, and after, when it may have one."""
        asked = set()  # Such a job gets a run at once, which must not come before that of its files.
        self._take_holders()
        while self.requests:
            request = self.requests.popleft()
            with contextlib.suppress(psutil.Error):
                if is_running(request.process):
                    self._follow(psutil.Process(request.process.pid)).ask_for(request)
                    asked.add(request.process)
        if not (self._followed or self._files.files):
            return
        for each in [*self._followed.values()]:
            self._look_at(each)
        found = self._without_shared_consoles()
        self._files.listed = {file for each in found for file in each.files if not self._is_read(file)}
        yield from (each for each in found if each.process not in asked and self._files.listed)
        with contextlib.suppress(SourceError):  # A job is only a holder if its files cannot be read.
            yield from (each for each in self._directory.poll() if not isinstance(each, Idle | Unreadable))
        yield from found

    def _take_holders(self) -> None:
        self._jobs_by_holder = {
            pid: self._jobs_by_holder[pid] if pid in self._jobs_by_holder else self._discover(pid)
            for pid in self._holders()
        }

    def _discover(self, pid: int) -> ProcessRef | None:
        """`trainmon run` watches its own job. A notebook's kernel rests for days, and that is no hang."""
        with contextlib.suppress(psutil.Error):
            if jobs.is_own(pid) and not is_wrapped(process := job_of(pid)):
                is_kernel = any("ipykernel" in word for word in process.cmdline())
                if not is_kernel and jobs.role_of(process.cmdline()) == "program":
                    return self._follow(process).job.process
        return None

    def _follow(self, process: psutil.Process) -> Followed:
        if (ref := ref_of(process)) not in self._followed:
            self._followed[ref] = Followed.of(process)
        return self._followed[ref]

    def _look_at(self, each: Followed) -> None:
        now, process = time.monotonic(), each.job.process
        if each.ended is not None:
            if now - each.ended > self._keep_ended or not (each.job.files or each.job.is_asked_for):
                del self._followed[process]
            return
        if process.space != pid_space() or not is_running(process):
            each.job, each.ended, each.due = replace(each.job, is_alive=False), now, 0.0
        if now >= each.due:
            with contextlib.suppress(psutil.Error):
                each.look(self._tags, sum(other.ended is None for other in self._followed.values()))
            each.job = replace(each.job, is_under_logdir=any(map(self._is_read, each.job.files)))

    def _without_shared_consoles(self) -> list[FoundJob]:
        """Two jobs that append to one `nohup.out` have mixed their lines, and no curve is better than that."""
        found = [each.job for each in self._followed.values() if each.job.files or each.job.is_asked_for]
        writers = Counter(file for each in found if each.is_alive for file in each.consoles)
        shared = {file for file, count in writers.items() if count > 1}
        unread = {file for file in shared if file not in self._files.listed}
        return [
            replace(
                each,
                consoles=tuple(file for file in each.consoles if file not in shared),
                files=tuple(file for file in each.files if file not in unread),
            )
            if shared
            else each
            for each in found
        ]


def _is_console(file: str) -> bool:
    return format_of(os.path.basename(file)) is CONSOLE


def _is_own_log(file: str) -> bool:
    """A tracker's and a library's own logs lie in folders such as `wandb/` and `.cache/`."""
    path = PurePosixPath(file)
    return format_of(path.name) is not None and not any(map(SKIPPED.fullmatch, path.parent.parts[-3:]))


def _has_loss(file: str, tags: TagRules) -> bool:
    """A server may write event files too."""
    with contextlib.suppress(OSError, SourceError, NotALogError):
        names = (
            each.tag
            for stretch in islice(Tail(Path(file)).read(), FIRST_STRETCHES)
            for each in stretch.content.series
        )
        return any((found := tags.candidate(name)) and found.role in ("loss", "reward") for name in names)
    return False
