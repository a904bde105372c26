"""One run: its files, its pushers and its consoles, and what they add up to."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal

from trainmon.detect.console.advice import failure_finding
from trainmon.detect.timeout import PHASE_TIMEOUT_FACTOR
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized, join
from trainmon.model.host import ProbeTargets
from trainmon.model.push_protocol import RunMetadata
from trainmon.model.run import Plan
from trainmon.monitor.options import Options
from trainmon.monitor.run.consoles import Consoles
from trainmon.monitor.run.detectors import Detectors
from trainmon.monitor.run.file_log import FileLog
from trainmon.monitor.run.lifecycle import RunLifecycle
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.resources import Resources
from trainmon.monitor.run.writer import WriterMetrics

# Some writers flush every 120 s, so files get five minutes by default where pushes get two.
FILE_TIMEOUT_FACTOR = 2.5


class Run:
    def __init__(self, name: str, options: Options, watching_since: float) -> None:
        self.name = name
        self.options = options
        self.caught_up = False  # until its files have been read to their end, its last point is an old one
        self.lifecycle = RunLifecycle(watching_since)
        self.resources = Resources()
        self.consoles = Consoles()
        self.files: FileLog | None = None
        self.files_read_until = 0.0  # on the writer's clock
        self.files_known_until = 0.0  # what an earlier exporter had read, and has drawn its conclusions from
        self.ranks: dict[int, Rank] = {}
        self.launcher: Pusher | None = None
        self.earlier_ranks: dict[int, Rank] = {}  # their counters go on
        self.retired_clients: deque[str] = deque(maxlen=4096)

    @cached_property
    def detectors(self) -> Detectors:
        return Detectors(self.options.stall_after)

    def free_detectors(self, now: float) -> None:
        """A directory may hold thousands of old runs, and most of what each takes is its detectors."""
        if self.lifecycle.ended is not None and now - self.lifecycle.ended > self.options.keep_ended:
            vars(self).pop("detectors", None)

    @property
    def pushers(self) -> list[Pusher]:
        return [*self.ranks.values(), *([self.launcher] if self.launcher else [])]

    @property
    def progress_source(self) -> Literal["pushes", "files", "console"]:
        """What its progress is judged on: the best that there is."""
        return "pushes" if self.ranks else "files" if self.files else "console"

    @property
    def primary(self) -> WriterMetrics | None:
        """The track that speaks for the whole run."""
        if self.ranks:
            return self.ranks[min(self.ranks)].writer
        return self.files.writer if self.files else None

    @property
    def writers(self) -> list[WriterMetrics]:
        """In the order in which they are believed."""
        return [
            *(rank.writer for _, rank in sorted(self.ranks.items())),
            *([self.files.writer] if self.files else []),
        ]

    @property
    def step(self) -> int | None:
        return self.primary.step if self.primary else None

    @property
    def phase(self) -> str:
        """While one rank saves, the others wait in no phase of their own."""
        return next((rank.details.phase for rank in self.ranks.values() if rank.details.phase), "")

    @property
    def plan(self) -> Plan:
        from_files = self.files.plan if self.files else Plan()
        pushed_total = self.ranks[min(self.ranks)].details.total_steps if self.ranks else None
        config = from_files.config | self.about.config
        if self.ranks:
            return Plan(pushed_total or from_files.total_steps, config=config)
        return replace(from_files, config=config) if self.launcher else from_files

    @property
    def about(self) -> RunMetadata:
        """The job's own word beats its launcher's."""
        pushers = (self.launcher, self.ranks[min(self.ranks)] if self.ranks else None)
        outer, inner = (each.details.about or RunMetadata() if each else RunMetadata() for each in pushers)
        if not self.launcher:
            return inner
        return RunMetadata(
            outer.config | inner.config, inner.tags or outer.tags, inner.description or outer.description
        )

    @property
    def total_steps(self) -> int | None:
        return self.primary.total_steps(self.plan) if self.primary else None

    @property
    def deadline(self) -> float:
        factor = PHASE_TIMEOUT_FACTOR if self.phase else 1 if self.ranks else FILE_TIMEOUT_FACTOR
        return self.lifecycle.timeout(self.phase).deadline(
            max(factor * self.options.stall_after, 0 if self.ranks else 2 * self.options.interval),
            start_up=not self.phase,
        )

    @property
    def quiet(self) -> bool:
        return self.lifecycle.silence > self.deadline / 4

    @property
    def probe_targets(self) -> ProbeTargets:
        directories = [self.files.directory] if self.files and self.files.directory else []
        processes = [pusher.details.process for pusher in self.pushers if pusher.details.process]
        for pusher in self.pushers:
            # A pushed path means something here only if the process that it comes from is here.
            if (process := pusher.details.process) and process in self.resources.processes:
                directories += pusher.details.log_dirs or [f"/proc/{process.pid}/cwd"]
                break
        if not self.pushers and self.files and self.files.process:
            processes.append(self.files.process)
        return ProbeTargets(tuple(processes), tuple(directories), self.quiet)

    def measurements(self) -> Iterator[tuple[int | None, dict[str, float], dict[str, float]]]:
        """Each writer's rank, canonical metrics and scalars. Files supply only what no rank pushes."""
        plan, moving = self.plan, self.lifecycle.state == "running"
        pushed: set[str] = set()
        pushed_tags: set[str] = set()
        for number, rank in sorted(self.ranks.items()):
            values = rank.writer.values(plan, moving=moving and rank.end is None)
            scalars = rank.writer.scalars.exported()
            pushed.update(values)
            pushed_tags.update(scalars)
            yield number, values, scalars
        if self.files:
            values, scalars = self.files.values(plan, moving=moving), self.files.writer.scalars.exported()
            yield None, _without(values, pushed), _without(scalars, pushed_tags)

    def relaunch(self, time: float) -> None:
        self.lifecycle.relaunch(time)
        self.detectors.restart()
        self.consoles.discard_errors_before(time)
        self.resources.restart()

    def retire_ranks(self) -> None:
        self.retired_clients.extend(rank.details.client for rank in self.ranks.values())
        self.earlier_ranks |= self.ranks
        self.ranks = {}

    def retire_launcher(self) -> None:
        if self.launcher:
            self.retired_clients.append(self.launcher.details.client)
        self.launcher = None

    def fail(self, diagnosis: Diagnosis, time: float, remark: Localized | None = None) -> None:
        before = self.lifecycle.earlier_failures.count(diagnosis.cause)
        config = self.consoles.settings | self.plan.config
        finding = failure_finding(diagnosis, self.step, config, before)
        self.lifecycle.fail(diagnosis, replace(finding, message=join(finding.message, remark)), time)


def _without(values: dict[str, float], names: set[str]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name not in names}
