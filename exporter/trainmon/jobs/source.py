"""Finds the jobs that hold a GPU or were asked for, and reads their files."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from trainmon.jobs.command import name_of, settings_of
from trainmon.jobs.found import LOOK_SHARE, Followed, Reading, is_wrapped, job_of, ref_of
from trainmon.model.errors import SourceError
from trainmon.model.host import ProcessRef
from trainmon.model.logs import FOUND, FoundJob, Idle, LogUpdate, Unreadable
from trainmon.model.run import run_name
from trainmon.model.run_status import WatchRequest
from trainmon.model.tags import TagRules
from trainmon.sources.host import jobs
from trainmon.sources.host.jobs import OutputWriters
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.host.processes import is_running
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.logs.tree import ListedFiles

PUSH_SECONDS = 60.0  # A launcher that is alive pushes again within this time.


class JobSource:
    def __init__(
        self,
        holders: Callable[[], Collection[int]],
        is_read: Callable[[str], bool],
        known: Sequence[FoundJob],
        tags: TagRules,
        keep_ended: float,
    ) -> None:
        """The `known` jobs were followed before a restart."""
        self.requests: deque[WatchRequest | FoundJob] = deque(known)  # Any thread may add to it.
        self.named_files: deque[str] = deque()  # `trainmon run` names its job's files again with each push.
        self._holders, self._keep_ended = holders, keep_ended
        self._reading = Reading(is_read, tags, OutputWriters(), {})
        self._followed: dict[ProcessRef, Followed] = {}
        self._seen: set[int] = set()
        # Each file of a job is read until then, so that its run stays in sight.
        self._kept: dict[str, float] = {}
        self._files = ListedFiles()
        self._directory = LogDirectory(Path(FOUND), tree=self._files)

    def poll(self) -> Iterator[LogUpdate]:
        """A job is reported before its files are read, so that they go to its run, and again afterwards."""
        before, self._seen = self._seen, {*self._holders()}
        for each in [*self._followed.values()]:
            self._check(each)
        while self.requests:
            self._take(self.requests.popleft())
        for pid in self._seen - before:
            self._discover(pid)
        while self.named_files:
            self._kept[self.named_files.popleft()] = time.monotonic() + self._keep_ended + PUSH_SECONDS
        if not (self._followed or self._files.files or self._kept):
            return
        for each in (each for each in self._followed.values() if time.monotonic() >= each.due):
            with contextlib.suppress(psutil.Error):
                each.look(len(self._followed))
        self._judge_consoles()
        trainings, now = [each for each in self._followed.values() if each.is_training], time.monotonic()
        self._kept = {file: until for file, until in self._kept.items() if until > now}
        self._kept |= {file: now + self._keep_ended for each in trainings for file in each.job.files}
        self._files.listed = [file for file in self._kept if not self._reading.is_read(file)]
        yield from (each.report() for each in trainings)
        # If its files cannot be read, the job still shows as a GPU's holder.
        with contextlib.suppress(SourceError):
            yield from (each for each in self._directory.poll() if not isinstance(each, Idle | Unreadable))
        for each in trainings:
            for output in each.outputs.values():
                with contextlib.suppress(OSError):
                    yield from output.read()
            yield each.report(is_read=True)
        for each in [each for each in self._followed.values() if not each.job.is_alive]:
            for output in self._followed.pop(each.job.process).outputs.values():
                output.close()

    def _check(self, each: Followed) -> None:
        if each.job.process.space != pid_space() or not is_running(each.job.process):
            each.job, each.due = replace(each.job, is_alive=False), 0.0
            for output in (output for output in each.outputs.values() if output.part.end is None):
                output.end()
                self._reading.ends[output.identity] = output.part.end or 0

    def _discover(self, pid: int) -> None:
        """`trainmon run` watches its own job. A notebook's kernel rests for days, and that is no hang."""
        with contextlib.suppress(psutil.Error):
            if jobs.is_own(pid) and not is_wrapped(process := job_of(pid)):
                is_kernel = any("ipykernel" in word for word in process.cmdline())
                if not is_kernel and jobs.role_of(process.cmdline()) == "program":
                    self._follow(process)

    def _take(self, request: WatchRequest | FoundJob) -> None:
        if isinstance(request, FoundJob):
            # Another job may have overwritten the output of one that has ended.
            job = request if request.is_alive else replace(request, outputs={})
            self._followed[job.process] = Followed(job, self._reading, is_training=True)
            self._check(self._followed[job.process])
        elif is_running(request.process):
            with contextlib.suppress(psutil.Error):
                self._follow(psutil.Process(request.process.pid)).ask_for(request)

    def _follow(self, process: psutil.Process) -> Followed:
        if (ref := ref_of(process)) not in self._followed:
            command, directory = process.cmdline(), process.cwd()
            name = run_name(name_of(command, directory, process.environ()))
            self._followed[ref] = Followed(
                FoundJob(ref, name, settings_of(command, directory)), self._reading
            )
        return self._followed[ref]

    def _judge_consoles(self) -> None:
        """Stop reading a console log that two jobs append to: no curve is better than one of mixed lines."""
        writers = defaultdict(list)
        for each in self._followed.values():
            for output in each.outputs.values():
                writers[output.identity, each.job.is_alive].append((each, output))
        for sharers in writers.values():
            for each, output in sharers:
                # Whose loss it is does not matter if they all run one script.
                is_its = len({other.job.name.partition("-")[0] for other, _ in sharers}) == 1
                if is_its and not each.is_training and (len(sharers) > 1 or not output.part.is_mixed):
                    each.is_training = output.shows_training(LOOK_SHARE / len(self._followed))
                if output.part.is_mixed or not each.job.is_alive:
                    continue
                # The other job need not be one that we follow.
                if len(sharers) > 1 or (each.is_training and output.has_other_trainer(each.job.process.pid)):
                    output.part = replace(output.part, is_mixed=True)
                    output.end(at_once=True)
