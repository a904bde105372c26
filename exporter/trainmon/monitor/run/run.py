"""One run: its logs and its pushers, and what they add up to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from trainmon.detect.checkpoints import saved_work
from trainmon.detect.console.advice import failure_finding
from trainmon.detect.console.causes import SYMPTOMS
from trainmon.detect.curves.gradients import last_gradient_finding
from trainmon.detect.hangs import ProgressSource
from trainmon.detect.repeats import Repeats
from trainmon.detect.timeout import PHASE_TIMEOUT_FACTOR
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Kind, Localized, Severity, join
from trainmon.model.host import ProbeTargets
from trainmon.model.logs import OUTPUT, FoundJob, LogChunk, RunLocation
from trainmon.model.origin import Origin
from trainmon.model.push_protocol import Push, RunMetadata
from trainmon.model.run import Checkpoint, Plan
from trainmon.monitor.options import Options
from trainmon.monitor.run.detectors import Detectors
from trainmon.monitor.run.lifecycle import Failed, Finished, Launched, RunLifecycle
from trainmon.monitor.run.log import Log, Tracker
from trainmon.monitor.run.log_choice import SAME_LAUNCH_SECONDS, level_with, shown_of
from trainmon.monitor.run.output import LastLines, LoggedError, Output
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.resources import GpuUsage, Resources
from trainmon.monitor.run.scalars import Scalars
from trainmon.monitor.run.writer import WriterMetrics
from trainmon.sources.host.users import are_different, is_trusted

# Some writers flush every 120 s, so files get five minutes by default where pushes get two.
FILE_TIMEOUT_FACTOR = 2.5
NAN_KINDS = ("non_finite", "collapse")
# These follow from another process's failure, which that process's own log may name.
SECONDARY_CAUSES = (*SYMPTOMS, "preempted")
NO_METADATA = RunMetadata()
MAX_CONSOLES_SHOWN, MAX_CRASHES, MAX_RETIRED_CLIENTS = 4, 3, 4096

Reason = Literal["declared", "process", "place", "same_points"]
CERTAIN: tuple[Reason, ...] = ("declared", "process")  # The others are guesses, and never stop a job.


class Attachment(NamedTuple):
    """The logs at one path belong to a run."""

    reason: Reason
    since: float = 0.0  # This is on the writer's clock. What was written before is an earlier job's.


class Crash(NamedTuple):
    traceback: str
    consoles: dict[str, LastLines]


@dataclass(eq=False)
class Run:
    """The history stores its fields, and its pushers beside it. Call `prepare` before any use.

    Its pushers are its ranks, each a client inside a training process, and its launcher, the `trainmon run` around
    them. A run path is the directory or file in which a log lies. A writer holds the numbers of one rank or log.
    """

    id: str
    name: str
    lifecycle: RunLifecycle = field(default_factory=RunLifecycle)
    gpu_usage: GpuUsage = field(default_factory=GpuUsage)
    run_paths: dict[str, Attachment] = field(default_factory=dict)
    logs: list[Log] = field(default_factory=list)
    # These two are on the writer's clock. What was written before the first is an earlier run's.
    since: float = 0.0
    read_until: float = 0.0
    previous: str | None = None  # It took its name from the run that is now called this.
    undecided: bool = False  # It may yet turn out to be the next attempt of that run.
    earlier_counts: dict[Kind, int] = field(default_factory=dict)  # Earlier runs had these under its name.
    retired_clients: list[str] = field(default_factory=list)  # Their pushes are ignored.
    checkpoints: tuple[int, ...] | None = None  # These steps are saved, if its files show that.
    exit_status: int | None = None  # The kernel told this of a job that has no pusher to report it.
    crashes: dict[int, Crash] = field(default_factory=dict)  # Keyed by attempt.
    pushed_output: LastLines = field(default_factory=LastLines)
    user: str = ""
    command: str = ""  # This is the id of the `trainmon run` that has made its latest attempt.
    # Runs that share one of these keys are trials of one sweep.
    sweeps: list[str] = field(default_factory=list)
    is_trial: bool = False  # Another run has had one of those keys.
    told_until: float = 0.0  # Its job has told the chats itself of all up to this time.
    job: FoundJob | None = None  # Its present attempt is this job's.

    def prepare(self, options: Options, now: float) -> "Run":
        self.options = options
        self.kept_since = self.lifecycle.watching_since = now  # It is not evicted for some time after this.
        self.caught_up = False  # Until its files have been read to their end, its last point is an old one.
        self.provisional = False  # The run that has taken its name may yet prove to be its next attempt.
        self.held: list[tuple[Push | LogChunk, float]] = []  # They are replayed if it is an attempt.
        self.holds_all = not self.undecided  # What it held before a restart is lost.
        self.resources = Resources(self.gpu_usage)
        self.ranks: dict[int, Rank] = {}
        self.launcher: Pusher | None = None
        self.earlier_ranks: dict[int, Rank] = {}  # Their counters go on in the next attempt.
        self.tracebacks = Output()  # Its ranks have pushed these as they died.
        self.repeats = Repeats()
        self.shown: Log | None = None  # This log gives its step, unless ranks push.
        self.shown_logs: list[Log] = []  # Others follow that one, if they have points that it lacks.
        self._detectors: Detectors | None = None
        self.choose_logs()
        return self

    @property
    def detectors(self) -> Detectors:
        if self._detectors is None:
            self._detectors = Detectors(self.lifecycle.findings, self.options.stall_after)
        return self._detectors

    def free_detectors(self) -> None:
        """Most of a run's memory is its detectors. They are made again when they are next fed."""
        self._detectors = None

    def take_detectors(self, other: "Run") -> None:
        """They have learnt from a log that has come over from the other run."""
        self._detectors, other._detectors = other.detectors, None
        self._detectors.findings = self.lifecycle.findings

    def log_of(self, chunk: LogChunk) -> Log | None:
        wanted = chunk.location.run_path, chunk.content.source
        return next((log for log in self.logs if (log.run_path, log.source) == wanted), None)

    def choose_logs(self) -> None:
        self.shown_logs = shown_of(
            self.logs, lambda log: bool(self.launcher) and not self.is_certain(log.run_path)
        )
        self.shown = next(iter(self.shown_logs), None)

    def may_have(self, owner: str, reason: Reason = "place") -> bool:
        """Whether a log of that user may be attached. Otherwise anyone could read a log by naming it as their own."""
        return not are_different(self.user, owner) or (reason in CERTAIN and is_trusted(self.user))

    def is_certain(self, run_path: str) -> bool:
        """Whether the logs at that path are known to be its job's."""
        known = (each for each, attachment in self.run_paths.items() if attachment.reason in CERTAIN)
        return run_path in ("", OUTPUT) or any(is_same_path(each, run_path) for each in known)

    @property
    def location(self) -> RunLocation | None:
        """Where its files lie, as opposed to its consoles."""
        return next((log.location for log in self.logs if log.location.source), None)

    @property
    def recent_logs(self) -> list[Log]:
        """Return the shown log, and the others that are of the same launch."""
        if (shown := self.shown) is None:
            return []
        since = shown.modified - SAME_LAUNCH_SECONDS
        return [shown, *(log for log in self.logs if log is not shown and log.modified > since)]

    @property
    def pushers(self) -> list[Pusher]:
        return [*self.ranks.values(), *([self.launcher] if self.launcher else [])]

    @property
    def first_rank(self) -> Rank | None:
        return self.ranks[min(self.ranks)] if self.ranks else None

    def pusher_of(self, push: Push) -> Pusher | None:
        """Return the push's sender, if it has its place in the current attempt."""
        pusher = self.launcher if push.launcher else self.ranks.get(push.rank)
        return pusher if pusher and pusher.details.client == push.client else None

    def add_pusher(self, push: Push) -> None:
        details, self.user = replace(push, entries=[], dropped=0), self.user or push.user
        if push.launcher:
            self.launcher = self.launcher or Pusher(details)
            return
        if not self.ranks:
            self.lifecycle.timeout().relaunch()  # What it printed or wrote before says nothing of its steps.
        self.lifecycle.set_silence(0.0)
        rank = self.ranks[push.rank] = Rank(details, writer=WriterMetrics(Scalars(self.options)))
        if earlier := self.earlier_ranks.pop(push.rank, None):
            rank.writer.continue_from(earlier.writer)

    def has_only(self, console: str) -> bool:
        """Whether its progress is known by that console log alone."""
        return not self.pushers and (self.shown is None or self.shown.run_path == console)

    @property
    def is_blind(self) -> bool:
        """Whether nothing is seen of its job but the processes, as when it prints to a terminal."""
        return bool(self.job) and not (self.pushers or self.run_paths)

    @property
    def tells_phases(self) -> bool:
        """Only a client tells training from evaluation. Otherwise the share that went into steps is not known."""
        return bool(self.ranks) and self.step is not None

    @property
    def is_printed(self) -> bool:
        return self.shown is not None and self.shown.source == "console"

    @property
    def training_over(self) -> bool:
        """Whether the training has reported its end, while the command under its launcher goes on."""
        if self.ranks:
            return bool(self.launcher) and all(rank.end for rank in self.ranks.values())
        return bool(self.launcher) and any(log.end == "said" for log in self.logs_with_the_end)

    @property
    def logs_with_the_end(self) -> list[Log]:
        return [self.shown, *level_with(self.shown, self.logs, self.is_certain)] if self.shown else self.logs

    @property
    def complete(self) -> bool:
        """Whether a log shows that the training has come to its end."""
        return any(
            log.end in ("said", "reached") or (log.output.ending and log.output.ending[1] == "completed")
            for log in self.logs_with_the_end
        )

    @property
    def outputs(self) -> list[Output]:
        return [self.tracebacks, *(log.output for log in self.logs if log.source == "console")]

    @property
    def error(self) -> LoggedError | None:
        errors = filter(None, (each.error for each in self.outputs))
        return min(
            errors, key=lambda each: (each.diagnosis.cause in SECONDARY_CAUSES, each.time), default=None
        )

    @property
    def fatal_error(self) -> LoggedError | None:
        """A job that has trained to its end with a NaN loss has a bad result, but did not crash."""
        if (error := self.error) and error.diagnosis.cause == "nan_loss":
            is_judged = self.complete and not self.lifecycle.findings.open.keys().isdisjoint(NAN_KINDS)
            return None if is_judged else error
        return error

    @property
    def interrupted_at(self) -> float | None:
        """When a console log ended in Ctrl-C. A pusher would report that itself."""
        time, ending = max(filter(None, (each.ending for each in self.outputs)), default=(None, ""))
        has_crashed = (error := self.error) and error.diagnosis.cause != "nan_loss"
        return time if ending == "interrupted" and not (self.pushers or has_crashed) else None

    def discard_errors_before(self, time: float) -> None:
        for output in self.outputs:
            output.discard_errors_before(time)

    @property
    def consoles(self) -> dict[str, LastLines]:
        """The log with the error is the one that people come for, however early it fell silent."""
        logs = [log for log in self.logs if log.output.lines.data]
        logs.sort(key=lambda log: (bool(log.output.error), log.modified))
        ends = {log.run_path: log.output.lines for log in logs[-MAX_CONSOLES_SHOWN:]}
        return ends | ({OUTPUT: self.pushed_output} if self.pushed_output.data else {})

    @property
    def last_output(self) -> str:
        return next((each.masked() for each in reversed(self.consoles.values())), "")

    @property
    def progress_source(self) -> ProgressSource:
        """Progress is judged by the best source that there is."""
        if self.training_over or not (self.ranks or (self.shown and not self.is_printed)):
            return "console"
        return "pushes" if self.ranks else "files"

    @property
    def tracker(self) -> Tracker | None:
        """Return the tracker's file, if progress is judged by it."""
        return self.shown.tracker if self.shown and self.progress_source == "files" else None

    @property
    def pushes_loss(self) -> bool:
        return any(rank.writer.scalars.contenders("loss") for rank in self.ranks.values())

    @property
    def origin(self) -> Origin | None:
        """Where its loss comes from."""
        if any(rank.writer.scalars.tag_of("loss") for rank in self.ranks.values()):
            return Origin("pushes")
        return self.shown.origin if self.shown and self.shown.has_loss else None

    @property
    def primary(self) -> WriterMetrics | None:
        """The writer that gives the run's step: the lowest rank's, or else the shown log's."""
        if rank := self.first_rank:
            return rank.writer
        return self.shown.writer if self.shown else None

    @property
    def adding_logs(self) -> list[Log]:
        """Return the shown logs, but for consoles that only repeat what its ranks push."""
        return [log for log in self.shown_logs if log.source != "console" or not self.pushes_loss]

    @property
    def writers(self) -> list[WriterMetrics]:
        """They come in the order in which they are trusted."""
        return [
            *(rank.writer for _, rank in sorted(self.ranks.items())),
            *(log.writer for log in self.adding_logs),
        ]

    @property
    def step(self) -> int | None:
        return writer.step if (writer := self.primary) else None

    @property
    def phase(self) -> str:
        """While one rank saves, the others wait in no phase of their own."""
        for rank in self.ranks.values():
            if rank.details.phase and rank.end is None:
                return rank.details.phase
        return ""

    @property
    def plan(self) -> Plan:
        logged = self._logged_plan()
        config = logged.config | self.about.config
        if rank := self.first_rank:
            chooser = rank.details if rank.details.score else logged
            total = rank.details.total_steps or logged.total_steps
            return Plan(total, config=config, score=chooser.score, mode=chooser.mode, saved=logged.saved)
        if self.launcher and self.launcher.details.score:  # It has read files that we may not see.
            logged = replace(logged, score=self.launcher.details.score, mode=self.launcher.details.mode)
        return replace(logged, config=config) if self.launcher or self.job else logged

    def _logged_plan(self) -> Plan:
        """A coarse log, such as a checkpoint, may still know the total, the settings or the score."""
        if len(self.logs) < 2 or self.shown is None:
            return self.shown.plan if self.shown else Plan()
        plan, unit = self.shown.plan, self.shown.writer.sample.unit
        for log in self.recent_logs[1:]:
            other = log.plan
            plan = replace(plan, config=other.config | plan.config, saved=other.saved | plan.saved)
            if other.score and not plan.score:
                plan = replace(plan, score=other.score, mode=other.mode)
            # A console's or a tracker's total may count something other than the steps that are shown.
            same_unit = log.writer.sample.unit == unit or log.writer.step == self.shown.writer.step
            if same_unit and log.source not in ("console", "tracker") and not plan.total_steps:
                plan = replace(
                    plan, total_steps=other.total_steps, total_epochs=plan.total_epochs or other.total_epochs
                )
        return plan

    def follow_plan(self) -> None:
        """The plan may name the score."""
        plan = self.plan
        for log in self.logs:
            log.writer.scalars.follow_plan(plan)

    @property
    def about(self) -> RunMetadata:
        """The job's own metadata beats its launcher's."""
        rank, launcher = self.first_rank, self.launcher
        inner = (rank and rank.details.about) or NO_METADATA
        if not launcher:
            return RunMetadata(self.job.config) if self.job and not rank else inner
        outer = launcher.details.about or NO_METADATA
        return RunMetadata(
            outer.config | inner.config, inner.tags or outer.tags, inner.description or outer.description
        )

    @property
    def newest_checkpoint(self) -> Checkpoint | None:
        """One from beyond its step is an earlier job's, and so is an older one that it has not resumed."""
        began, first = self.lifecycle.began or 0, (self.primary and self.primary.first_step) or 0
        pushed = filter(None, (each.details.checkpoint for each in self.pushers))
        found = [each for each in pushed if (each.time or 0) >= began - 1 or (each.step or 0) <= first]
        if self.location:
            found += [
                Checkpoint(f"{self.location.run_path}/checkpoint-{step}", step)
                for step in self.checkpoints or ()
            ]
        own = (
            each
            for each in found
            if (each.step or 0) <= max(self.step or 0, self.lifecycle.time_spent.furthest)
        )
        return max(own, key=lambda each: (each.step or 0, each.time or 0), default=None)

    @property
    def began_again(self) -> bool:
        """Whether its present attempt has not resumed the one before, but begun at the same first step."""
        rank, origin = self.first_rank, self.origin
        has_steps = rank.details.restartable if rank else not (origin and origin.unit == "line")
        return bool(self.lifecycle.attempt > 1 and has_steps and self.primary and self.primary.began_again)

    @property
    def total_steps(self) -> int | None:
        return self.primary.total_steps(self.plan) if self.primary else None

    @property
    def timeout(self) -> float:
        """After this many seconds without progress, the run is judged."""
        patient = self.phase or self.training_over
        unbuffered = self.ranks or (self.launcher and self.is_printed)
        factor = PHASE_TIMEOUT_FACTOR if patient else 1 if unbuffered else FILE_TIMEOUT_FACTOR
        least = max(factor * self.options.stall_after, 0 if self.ranks else 2 * self.options.interval)
        return self.lifecycle.timeout(self.phase).seconds(
            least, start_up=not (patient or self.is_blind or (self.job and self.step and not self.pushers))
        )

    @property
    def quiet(self) -> bool:
        silent = self.lifecycle.seconds_since_progress
        # No timeout is under --stall-after, and most runs are far below that.
        return silent > self.options.stall_after / 4 and silent > self.timeout / 4

    @property
    def standing(self) -> dict[Kind, Severity]:
        """What may stop the job: open findings that rest on its own evidence, and this attempt's critical message."""
        findings = self.lifecycle.findings
        # Its steps are timed by this log.
        shown = self.shown.run_path if self.shown and not self.ranks else ""
        found = {
            kind: each.finding.severity
            for kind, each in findings.open.items()
            if (each.firm or kind == "stall") and self._is_own(each.run_path or shown)
        }
        if findings.last_raised.get(("custom", "critical"), 0) > max(self.lifecycle.relaunches, default=0):
            found["custom"] = "critical"
        return found

    def _is_own(self, run_path: str) -> bool:
        """Another job may write into the same directory. An event file's name tells its process."""
        tree, writers = self.resources.tree, (log.process for log in self.logs if log.run_path == run_path)
        is_shared = "shared_logdir" in self.lifecycle.findings.open and run_path not in ("", OUTPUT)
        is_others = tree and any(each and each.pid not in tree.pids for each in writers)
        return self.is_certain(run_path) and not (is_shared or is_others)

    @property
    def probe_targets(self) -> ProbeTargets:
        shown = self.shown
        directories = [shown.directory] if shown and shown.directory else []
        processes = [pusher.details.process for pusher in self.pushers if pusher.details.process]
        for pusher in self.pushers:
            # A pushed path means something here only if the process that it comes from is here.
            if (process := pusher.details.process) and process in self.resources.processes:
                directories += pusher.details.log_dirs or [f"/proc/{process.pid}/cwd"]
                break
        if self.job and not self.pushers:
            processes.append(self.job.process)
        elif shown and not self.pushers:
            # A table names no process, but a console that is attached to it may.
            logs = (each for each in self.recent_logs if each is shown or each.step_tag)
            known = (
                [each.process] if each.process else each.writers and each.writers.programs for each in logs
            )
            processes += next(filter(None, known), ())
        return ProbeTargets(tuple(processes), tuple(directories), self.quiet, self.resources.wants_setup)

    def measurements(self) -> Iterator[tuple[int | None, dict[str, float], dict[str, float]]]:
        """Yield each writer's rank, canonical metrics and scalars. Logs supply only what no rank pushes."""
        plan, moving = self.plan, self.lifecycle.state == "running"
        pushed: set[str] = set()
        pushed_tags: set[str] = set()
        for number, rank in sorted(self.ranks.items()):
            values = rank.writer.values(plan, moving=moving and rank.end is None)
            scalars = rank.writer.scalars.exported()
            pushed.update(values)
            pushed_tags.update(scalars)
            yield number, values, scalars
        values, scalars = {}, {}
        for log in reversed(self.adding_logs):
            values |= log.values(plan, moving=moving and log is self.shown)
            scalars |= log.writer.scalars.exported()
        if self.adding_logs:
            yield None, _without(values, pushed), _without(scalars, pushed_tags)

    def relaunch(self, time: float) -> None:
        self.lifecycle.apply(Launched(time))
        self.detectors.restart()
        self.discard_errors_before(time)
        self.resources.restart()
        self.gpu_usage.restart()
        self.job = None
        for log in self.logs:
            log.end = None
            if log.source == "console":  # Its one file goes on, so nothing else shows the launch.
                log.writer.restart(relaunched=True)

    def retire_ranks(self) -> None:
        """A rank that was only presumed dead may prove to be another job, so its pushes are not ignored."""
        lifecycle = self.lifecycle
        certain = lifecycle.state == "failed" or lifecycle.stopped_by or (self.launcher and self.launcher.end)
        self.retired_clients += [rank.details.client for rank in self.ranks.values() if certain or rank.end]
        del self.retired_clients[:-MAX_RETIRED_CLIENTS]
        self.earlier_ranks |= self.ranks
        self.ranks = {}

    def retire_launcher(self) -> None:
        if self.launcher and (self.launcher.end or self.lifecycle.state == "failed"):
            self.retired_clients.append(self.launcher.details.client)
        self.launcher = None

    def finish(self, time: float) -> None:
        """Hugging Face hides a NaN loss behind a mean, so with few points only the last gradient may show it."""
        if not self.lifecycle.apply(Finished(time)):
            return
        for output in self.outputs:  # It has survived these, which a second reading must know too.
            output.discard_errors_before(math.inf if output.error else 0)
        norms = (writer.scalars.by_tag.get("train/grad_norm") for writer in self.writers)
        finding = last_gradient_finding(next((each.last for each in norms if each), None))
        if finding and self.lifecycle.health != "critical":
            self.lifecycle.findings.update(finding, time)

    def fail(self, diagnosis: Diagnosis, time: float, remark: Localized | None = None) -> None:
        before = self.lifecycle.earlier_failures.count(diagnosis.cause)
        printed = {name: value for output in self.outputs for name, value in output.settings.items()}
        finding = failure_finding(diagnosis, self.step, printed | self.plan.config, before)
        newest, lifecycle = self.newest_checkpoint, self.lifecycle
        times = lifecycle.began or 0, lifecycle.last_progress or 0
        saved = saved_work(newest, self.step, *times) if newest else None
        finding = replace(finding, message=join(finding.message, remark), saved_work=saved)
        if lifecycle.apply(Failed(time, diagnosis, finding)):
            # The next attempt may write over its output.
            self.crashes[self.lifecycle.attempt] = Crash(diagnosis.traceback, self.consoles)
            self.crashes = dict([*self.crashes.items()][-MAX_CRASHES:])


def is_same_path(directory: str, run_path: str) -> bool:
    """Under compose a log's run path may be relative to a directory that we cannot know."""
    return directory == run_path or (not run_path.startswith("/") and directory.endswith("/" + run_path))


def _without(values: dict[str, float], names: set[str]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name not in names}
