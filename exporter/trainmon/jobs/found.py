"""Jobs that ran before trainmon looked: which process stands for each, and which files it writes.

Looking only reads /proc and those files. It sends no signal, traces nothing, and reads from no pipe.
"""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from trainmon.detect.same_points import LossSample
from trainmon.jobs.logs import JobLogs
from trainmon.jobs.output import OutputFile, identity_of
from trainmon.model.host import ProcessRef
from trainmon.model.logs import FoundJob, JobOutput
from trainmon.model.run import run_name
from trainmon.model.run_status import WatchRequest
from trainmon.model.tags import TagRules
from trainmon.sources.host import jobs
from trainmon.sources.host.jobs import OutputWriters
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.logs.formats import CONSOLE, format_of, is_log
from trainmon.sources.logs.tail import Tail
from trainmon.sources.logs.tree import SKIPPED

# Listing the jobs' open files takes no more than this share of a core, and so does searching.
LOOK_SHARE = 0.0004
MAX_LOOK_PAUSE, MAX_SEARCH_PAUSE = 15.0, 60.0  # A young job is looked at more often.
AUTOGRAD_THREAD = "pt_autograd_"  # PyTorch starts one for each GPU at its first backward pass.
MAX_TRAINERS = 16
FIRST_STRETCHES = 4  # If a file has a loss, it appears within this many reads.


def job_of(pid: int) -> psutil.Process:
    """Return the first process of the job that a rank or a loader's worker belongs to. Raises psutil.Error."""
    process = psutil.Process(pid)
    while (parent := process.parent()) and jobs.is_own(parent.pid) and _works_for(process, parent):
        process = parent
    return process


def _works_for(child: psutil.Process, parent: psutil.Process) -> bool:
    """Whether the child is a fork or a rank of the parent. A sweep's trial is neither, since it has no rank variable."""
    own, above = child.cmdline(), parent.cmdline()
    if own == above or any(word.startswith("from multiprocessing") for word in own[:6]):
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
    """One job, and the search for its files."""

    def __init__(self, job: FoundJob, reading: "Reading", *, is_training: bool = False) -> None:
        self.job, self.is_training, self.due = job, is_training, 0.0
        self.outputs: dict[tuple[int, int], OutputFile] = {}  # Keyed by each file's identity.
        self._reading, self._search_due = reading, 0.0
        self._held: set[str] = set()
        self._logs: JobLogs | None = None
        for run_path, part in job.outputs.items():
            with contextlib.suppress(OSError):
                output = OutputFile(part, run_path, reading.writers)
                self.outputs[output.identity] = output

    def ask_for(self, request: WatchRequest) -> None:
        name, self.due, self.is_training = run_name(request.name), 0.0, True
        self.job = replace(
            self.job, name=name or self.job.name, is_asked_for=True, is_named=self.job.is_named or bool(name)
        )
        for file in request.logs:
            self._add_console(file, is_whole=True)

    def look(self, jobs_count: int) -> None:
        """Its open files are cheap to list. Its directories are searched when those change, and otherwise seldom."""
        job, pid, start = self.job, self.job.process.pid, time.thread_time()
        pids = [each for each in jobs.family_of([pid]) if jobs.is_own(each)] if job.is_alive else []
        self.job = replace(job, pids=tuple(pids) or job.pids)
        # A launcher's ranks may have files of their own, but their workers only inherit those.
        trainers = [each for each in (pid, *jobs.children_of(pid)) if each in pids][:MAX_TRAINERS]
        held = {file for each in trainers for file in jobs.written_by(each) if _is_own_log(file)}
        consoles = {
            *(file for each in trainers for file in jobs.output_files(each)),
            *filter(_is_console, held),
        }
        self.is_training = self.is_training or any(map(_has_run_backward, trainers))
        now, held = time.monotonic(), held - consoles
        self.due = now + max(
            (time.thread_time() - start) * jobs_count / LOOK_SHARE, self._pause(MAX_LOOK_PAUSE)
        )
        for file in sorted(consoles):  # This costs time only once for each.
            self._add_console(file)
        if now >= self._search_due or not job.is_alive or not held <= self._held:
            start = time.thread_time()
            self._held |= held
            self._search(pids)
            cost = (time.thread_time() - start) * jobs_count
            self._search_due = now + max(cost / LOOK_SHARE, self._pause(MAX_SEARCH_PAUSE))
        is_read = self._reading.is_read
        self.job = replace(self.job, is_under_logdir=any(map(is_read, (*self.job.files, *self.job.consoles))))
        # A server has a log too, and may write event files.
        self.is_training = (
            self.is_training
            or bool(self.job.consoles)
            or any(_has_loss(file, self._reading.tags) for file in self.job.files)
        )

    def _pause(self, most: float) -> float:
        return min(most, (time.time() - self.job.process.alive_at) / 10)

    def _add_console(self, file: str, *, is_whole: bool = False) -> None:
        job = self.job
        if self._reading.is_read(file):
            self.job = replace(job, consoles=tuple(dict.fromkeys((*job.consoles, file))))
            return
        with contextlib.suppress(OSError):
            if known := self.outputs.get(identity_of(file)):
                known.part = replace(known.part, path=file)
                return
            output = OutputFile(JobOutput(file), f"{file} ({job.process.pid})", self._reading.writers)
            self.outputs[output.identity] = output
            if not is_whole:
                output.begin(job.process.alive_at, job.pids, self._reading.ends.pop(output.identity, 0))

    def _search(self, pids: list[int]) -> None:
        """Trainings that were over before we looked are left alone."""
        is_first = self._logs is None
        if self._logs is None:
            if not pids:
                return
            self._logs = JobLogs(LossSample(), process := psutil.Process(self.job.process.pid))
            self._logs.add_program(process.cmdline(), process.pid)
        *earlier, latest = self._logs.find(pids) or [[]]
        if len(earlier) > self.job.training and self.job.directories and not is_first:
            for output in self.outputs.values():  # The next training has a run of its own.
                output.cut(f"{output.part.path} ({self.job.process.pid}, {len(earlier) + 1})")
        past = tuple(f"{each}/" for training in earlier for each in training)
        present = tuple(f"{each}/" for each in latest)  # It may lie inside an earlier training's directory.
        files = {
            each
            for each in (*self._held, *self._logs.files)
            if not each.startswith(past) or each.startswith(present)
        }
        # A table with a name of its own is a run by itself, under that name without its ending.
        tables = sorted(os.path.splitext(file)[0] for file in files if not is_log(os.path.basename(file)))
        self.job = replace(
            self.job,
            training=max(len(earlier), self.job.training),
            directories=(*latest, *tables) or self.job.directories,
            files=tuple(sorted({*self.job.files, *files})),
        )

    def report(self, *, is_read: bool = False) -> FoundJob:
        outputs = {each.run_path: each.part for each in self.outputs.values()}
        return replace(self.job, outputs=outputs, is_read=is_read)


class Reading(NamedTuple):
    """What all the followed jobs share."""

    is_read: Callable[[str], bool]  # It says whether another source reads a file.
    tags: TagRules
    writers: OutputWriters
    ends: dict[tuple[int, int], int]  # Each file's offset at which the last job's output ended.


def _has_run_backward(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return any(
            each.read_text().startswith(AUTOGRAD_THREAD) for each in Path(f"/proc/{pid}/task").glob("*/comm")
        )
    return False


def _is_console(file: str) -> bool:
    return format_of(os.path.basename(file)) is CONSOLE


def _is_own_log(file: str) -> bool:
    """A tracker's and a library's own logs lie in folders such as `wandb/` and `.cache/`."""
    path = PurePosixPath(file)
    return format_of(path.name) is not None and not any(map(SKIPPED.fullmatch, path.parent.parts[-3:]))


def _has_loss(file: str, tags: TagRules) -> bool:
    """A server may write event files too."""
    with contextlib.suppress(OSError):
        names = (
            each.tag
            for stretch in islice(Tail(Path(file)).read(), FIRST_STRETCHES)
            for each in stretch.content.series
        )
        return any((found := tags.candidate(name)) and found.role in ("loss", "reward") for name in names)
    return False
