"""All live state."""

import math
import time
from collections import Counter
from collections.abc import Iterator

from trainmon.model.errors import PushError
from trainmon.model.gpu import GpuSnapshot
from trainmon.model.host import DiskReading, HostReading, Wanted
from trainmon.model.logs import CaughtUp, LogChunk, LogUpdate, Unreadable
from trainmon.model.push import Push
from trainmon.monitor.groups import PushedGroups
from trainmon.monitor.health import Health, SourceId
from trainmon.monitor.names import RunNames
from trainmon.monitor.options import Options
from trainmon.monitor.run import Run

GPU = SourceId("gpu")
HOST = SourceId("host")
DISK = SourceId("disk")
PUSH = SourceId("push")


class Monitor:
    def __init__(self, options: Options, now: float) -> None:
        self.options = options
        self.runs: dict[str, Run] = {}
        self.groups = PushedGroups()
        self.sources: dict[SourceId, Health] = {}
        self.dropped: Counter[tuple[SourceId, str]] = Counter()
        self.unreadable: dict[str, dict[str, str]] = {}  # by watched directory and path: the reason
        self.host: HostReading | None = None
        self.wanted: dict[str, Wanted] = {}  # other threads read it, so it is replaced and never changed
        self._started = now
        self._gpus: GpuSnapshot | None = None
        self._names = RunNames()

    @property
    def gpus(self) -> GpuSnapshot | None:
        return self._gpus if self.fresh(GPU) else None

    def fresh(self, source: SourceId) -> bool:
        """Whether a source's last reading may still be shown: a frozen number is a wrong one."""
        return source in self.sources and self.sources[source].fresh(time.monotonic())

    def exported_runs(self, now: float) -> Iterator[Run]:
        """Live runs first, so that a cap cuts the others."""
        keep = self.options.keep_ended
        for run in sorted(self.runs.values(), key=lambda run: -(run.ended or math.inf)):
            if run.ready and (run.ended is None or now - max(run.ended, self._started) < keep):
                yield run

    def live_runs(self) -> list[Run]:
        return [run for run in self.runs.values() if run.ready and not run.over]

    def gpus_of(self, run: Run) -> list[tuple[int | None, str]]:
        """Ranks and UUIDs: as the client names them, or else where the run's processes hold memory."""
        named = {(number, uuid) for number, rank in run.ranks.items() for uuid in rank.details.gpus}
        if named:
            return [*sorted(named)]
        pids = run.resources.tree.pids if run.resources.tree else frozenset()
        holders = self.gpus.holders if self.gpus and pids else {}
        return [(None, uuid) for uuid, found in holders.items() if any(each.pid in pids for each in found)]

    def runs_by_pid(self) -> dict[int, str]:
        trees = ((run.name, run.resources.tree) for run in self.live_runs())
        return {pid: name for name, tree in trees if tree for pid in tree.pids}

    def take_gpus(self, snapshot: GpuSnapshot) -> None:
        self._gpus = snapshot

    def take_host(self, reading: HostReading) -> None:
        self.host = reading
        for name, wanted in self.wanted.items():
            if run := self.runs.get(name):
                run.resources.update(name, wanted.processes, reading)

    def take_disks(self, reading: DiskReading) -> None:
        for name in self.wanted.keys() & self.runs.keys():
            self.runs[name].resources.disk = reading.by_run.get(name)

    def take_logs(self, update: LogUpdate, now: float) -> None:
        if isinstance(update, Unreadable):
            self.unreadable[update.source] = update.reasons
            return
        if self._names.meet(update.place):
            self._rename_files()
        name = self._names.of(update.place)
        if isinstance(update, LogChunk):
            source = SourceId("logdir", update.place.source)
            self._drop(source, "damaged", update.content.damaged)
            self._drop(source, "tag_cap", self._run(name).read(update, now))
        elif run := self.runs.get(name):
            if isinstance(update, CaughtUp):
                run.ready = True
                run.wait(0, now)
            elif run.ranks:
                run.files = None
            else:
                del self.runs[name]

    def take_push(self, push: Push, now: float) -> None:
        if push.run not in self.runs:
            live = sum(bool(run.ranks) and not run.over for run in self.runs.values())
            if live >= self.options.max_runs:
                raise PushError(f"{live} runs are pushing already, which is the limit")
        run = self._run(push.run)
        self._drop(PUSH, "tag_cap", run.take(push, now))
        for directory in push.log_dirs:
            if self._names.claim(directory, run.name):
                self._rename_files()

    def tick(self, seconds: float, now: float) -> None:
        """Let `seconds` of silence pass for each run that we could have heard from."""
        clock = time.monotonic()
        blind = {id.path for id, health in self.sources.items() if not health.fresh(clock)}
        for name, run in list(self.runs.items()):
            if run.ended is None:
                if run.ready and (run.ranks or not run.files or run.files.place.source not in blind):
                    run.wait(seconds, now)
            elif run.files is None and now - run.ended > self.options.keep_ended:
                del self.runs[name]
                self._names.release(name)
        self.wanted = {run.name: run.wanted for run in self.live_runs()}

    def _run(self, name: str) -> Run:
        if name not in self.runs:
            self.runs[name] = Run(name, self.options, self._started)
        return self.runs[name]

    def _drop(self, source: SourceId, reason: str, count: int) -> None:
        self.dropped[source, reason] += count

    def _rename_files(self) -> None:
        """Move each run's files to the run that they now belong to."""
        for run in list(self.runs.values()):
            name = self._names.of(run.files.place) if run.files else run.name
            if name == run.name:
                continue
            if not run.ranks:
                del self.runs[run.name]
                if name not in self.runs:
                    run.name, self.runs[name] = name, run
                    continue
            heir = self._run(name)
            heir.files, run.files = heir.files or run.files, None
