"""One run: its files, its pushers and its consoles, and what they add up to."""

from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import replace

from trainmon.detect.console.advice import failure_finding
from trainmon.detect.curves.gradients import last_gradient_finding
from trainmon.detect.hangs import ProgressSource
from trainmon.detect.timeout import PHASE_TIMEOUT_FACTOR
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Kind, Localized, join
from trainmon.model.host import ProbeTargets
from trainmon.model.origin import Origin
from trainmon.model.push_protocol import Push, RunMetadata
from trainmon.model.run import Plan
from trainmon.monitor.options import Options
from trainmon.monitor.run.consoles import Consoles, LoggedError
from trainmon.monitor.run.detectors import Detectors
from trainmon.monitor.run.file_log import FileLog
from trainmon.monitor.run.fingerprint import Fingerprint
from trainmon.monitor.run.lifecycle import VERDICT_KINDS, Failed, Finished, Launched, RunLifecycle
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.replay import Replay
from trainmon.monitor.run.resources import Resources
from trainmon.monitor.run.tracker import Tracker
from trainmon.monitor.run.writer import WriterMetrics

# Some writers flush every 120 s, so files get five minutes by default where pushes get two.
FILE_TIMEOUT_FACTOR = 2.5
NAN_KINDS = ("non_finite", "collapse")
NO_METADATA = RunMetadata()


class Run:
    def __init__(self, name: str, options: Options, watching_since: float) -> None:
        self.name = name
        self.previous: str | None = None  # It took its name from the run that is now called this.
        self.undecided = False  # It may yet turn out to be the next attempt of that run.
        self.provisional = False  # The run that has taken its name is undecided.
        self.earlier_counts: Counter[Kind] = Counter()  # Earlier runs had these findings under its name.
        self.options = options
        self.kept_since = watching_since  # It is not evicted for some time after this.
        self.caught_up = False  # Until its files have been read to their end, its last point is an old one.
        self.lifecycle = RunLifecycle(watching_since)
        self.resources = Resources()
        self.consoles = Consoles()
        self.files: FileLog | None = None
        # These two are on the writer's clock. What was written before the first is an earlier run's.
        self.files_since = self.files_read_until = 0.0
        self.joined: set[str] = set()  # Runs made of these kinds of source have turned out to be this one.
        self.strangers: set[str] = set()  # These console logs lie with its files, and are other jobs'.
        self.read: dict[str, tuple[str, float]] = {}  # Each file has its home, and its time when it was read.
        self.log_dirs: dict[str, float] = {}  # Its attempts have claimed these, each since that time.
        self.checkpoints: tuple[int, ...] | None = None  # These steps are saved, if its files show that.
        self.replay: Replay | None = None
        self.ranks: dict[int, Rank] = {}
        self.launcher: Pusher | None = None
        self.earlier_ranks: dict[int, Rank] = {}  # Their counters go on in the next attempt.
        self.retired_clients: deque[str] = deque(maxlen=4096)  # Their pushes are ignored.
        self._detectors: Detectors | None = None

    @property
    def detectors(self) -> Detectors:
        if self._detectors is None:
            self._detectors = Detectors(self.lifecycle.findings, self.options.stall_after)
        return self._detectors

    def free_detectors(self) -> None:
        """Most of a run's memory is its detectors. They are made anew when they are next fed."""
        self._detectors = None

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

    def has_only(self, console: str) -> bool:
        """Whether that console log is all that there is of the run."""
        return not self.pushers and (self.files is None or self.files.place.home == console)

    @property
    def training_over(self) -> bool:
        """Whether the training has reported its end, while the command under its launcher goes on."""
        if self.ranks:
            return bool(self.launcher) and all(rank.end for rank in self.ranks.values())
        return bool(self.launcher and self.files and self.files.finished)

    @property
    def complete(self) -> bool:
        """Whether a console log shows that the training has come to its end."""
        end = self.consoles.ending
        return bool((self.files and self.files.complete) or (end and end.ending == "completed"))

    @property
    def interrupted_at(self) -> float | None:
        """When a console log ended in Ctrl-C. A pusher would report that itself."""
        end = None if self.pushers else self.consoles.ending
        return end.time if end and end.ending == "interrupted" else None

    @property
    def fatal_error(self) -> LoggedError | None:
        """A job that has trained to its end with a NaN loss has a bad result, but did not crash."""
        error = self.consoles.error
        is_judged = self.complete and not self.lifecycle.findings.open.keys().isdisjoint(NAN_KINDS)
        return None if error and error.diagnosis.cause == "nan_loss" and is_judged else error

    @property
    def progress_source(self) -> ProgressSource:
        """Progress is judged by the best source that there is."""
        if self.training_over or not (self.ranks or (self.files and not self.files.is_printed)):
            return "console"
        return "pushes" if self.ranks else "files"

    @property
    def tracker(self) -> Tracker | None:
        """Return the tracker's file, if progress is judged by it."""
        files = self.files if self.progress_source == "files" else None
        return files.tracker if files and (files.origin is None or files.origin.source == "tracker") else None

    @property
    def pushes_loss(self) -> bool:
        return any(rank.writer.scalars.contenders("loss") for rank in self.ranks.values())

    @property
    def origin(self) -> Origin | None:
        """Where its loss comes from."""
        if any(rank.writer.scalars.tag_of("loss") for rank in self.ranks.values()):
            return Origin("pushes")
        return self.files.origin if self.files and self.files.writer.scalars.tag_of("loss") else None

    @property
    def primary(self) -> WriterMetrics | None:
        """This writer speaks for the whole run."""
        if rank := self.first_rank:
            return rank.writer
        return self.files.writer if self.files else None

    @property
    def writers(self) -> list[WriterMetrics]:
        """They come in the order in which they are trusted."""
        return [
            *(rank.writer for _, rank in sorted(self.ranks.items())),
            *([self.files.writer] if self.files else []),
        ]

    @property
    def fingerprint(self) -> Fingerprint:
        return next((each.fingerprint for each in self.writers if each.fingerprint.marks), Fingerprint())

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
        from_files = self.files.plan if self.files else Plan()
        config = from_files.config | self.about.config
        if rank := self.first_rank:
            chooser = rank.details if rank.details.score else from_files
            total = rank.details.total_steps or from_files.total_steps
            return Plan(total, config=config, score=chooser.score, mode=chooser.mode)
        return replace(from_files, config=config) if self.launcher else from_files

    @property
    def about(self) -> RunMetadata:
        """The job's own metadata beats its launcher's."""
        rank, launcher = self.first_rank, self.launcher
        inner = (rank and rank.details.about) or NO_METADATA
        if not launcher:
            return inner
        outer = launcher.details.about or NO_METADATA
        return RunMetadata(
            outer.config | inner.config, inner.tags or outer.tags, inner.description or outer.description
        )

    @property
    def total_steps(self) -> int | None:
        return self.primary.total_steps(self.plan) if self.primary else None

    @property
    def timeout(self) -> float:
        """After this many seconds without progress, the run is judged."""
        patient = self.phase or self.training_over
        unbuffered = self.ranks or (self.launcher and self.files and self.files.is_printed)
        factor = PHASE_TIMEOUT_FACTOR if patient else 1 if unbuffered else FILE_TIMEOUT_FACTOR
        least = max(factor * self.options.stall_after, 0 if self.ranks else 2 * self.options.interval)
        return self.lifecycle.timeout(self.phase).seconds(least, start_up=not patient)

    @property
    def quiet(self) -> bool:
        silent = self.lifecycle.seconds_since_progress
        # No timeout is under --stall-after, and most runs are far below that.
        return silent > self.options.stall_after / 4 and silent > self.timeout / 4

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
        """Yield each writer's rank, canonical metrics and scalars. Files supply only what no rank pushes."""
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
        self.lifecycle.apply(Launched(time))
        self.detectors.restart()
        self.consoles.discard_errors_before(time)
        self.resources.restart()
        if self.files and self.files.is_printed:  # Its one log goes on, so nothing else shows the launch.
            self.files.writer.restart(relaunched=True)
            self.files.finished = False

    def retire_ranks(self) -> None:
        """A rank that was only presumed dead may prove to be another job, so its pushes are not ignored."""
        certain = (
            self.lifecycle.state == "failed"
            or self.lifecycle.stopped_by
            or (self.launcher and self.launcher.end)
        )
        self.retired_clients.extend(
            rank.details.client for rank in self.ranks.values() if certain or rank.end
        )
        self.earlier_ranks |= self.ranks
        self.ranks = {}

    def retire_launcher(self) -> None:
        if self.launcher and (self.launcher.end or self.lifecycle.state == "failed"):
            self.retired_clients.append(self.launcher.details.client)
        self.launcher = None

    def continue_from(self, earlier: "Run", *, relaunched: bool = False) -> None:
        """This run has turned out to be the next attempt of `earlier`, which knows that if it has `relaunched`."""
        earlier.retire_ranks()
        earlier.retire_launcher()
        if not relaunched:
            earlier.lifecycle.apply(Launched(self.lifecycle.began or earlier.lifecycle.last_alive or 0))
        self.lifecycle.continue_from(earlier.lifecycle)
        self.previous, self.undecided = earlier.previous, earlier.undecided
        self.earlier_counts, self.files_since = earlier.earlier_counts, earlier.files_since
        self.resources.gpu_usage.add(earlier.resources.gpu_usage)
        self.consoles.handled |= earlier.consoles.handled
        self.log_dirs |= earlier.log_dirs
        self.retired_clients += earlier.retired_clients
        for number, rank in earlier.earlier_ranks.items():
            if successor := self.ranks.get(number) or self.earlier_ranks.get(number):
                successor.writer.continue_from(rank.writer)
                successor.writer.scalars.continue_from(rank.writer.scalars)
            else:
                self.earlier_ranks[number] = rank
        if self.files and earlier.files:
            self.files.continue_from(earlier.files)
            self.files_read_until = max(self.files_read_until, earlier.files_read_until)
        elif earlier.files:
            self.files, self.files_read_until = earlier.files, earlier.files_read_until

    def adopt_files(
        self, other: "Run", *, same_launch: bool = True, but: Collection[Kind] = VERDICT_KINDS
    ) -> None:
        """`other` was made of this job's files before the job claimed them. Its verdicts were guesses."""
        own, found = self.files, other.files
        if own and own.is_printed and found:
            if found.origin and found.origin.source != "checkpoint":
                own = None
            else:  # What it prints goes on after its last checkpoint.
                own.place, own.sources, same_launch = found.place, own.sources | found.sources, False
        self.files, self.replay = own or found, other.replay if own is None else self.replay
        self.files_since, self.files_read_until = other.files_since, other.files_read_until
        self.checkpoints = self.checkpoints or other.checkpoints
        if same_launch and not self.pushes_loss:
            self.lifecycle.findings.adopt(other.lifecycle.findings, but)
            self._detectors = other.detectors
            self._detectors.findings = self.lifecycle.findings

    def finish(self, time: float) -> None:
        """Hugging Face hides a NaN loss behind a mean, so with few points only the last gradient may show it."""
        norms = (writer.scalars.by_tag.get("train/grad_norm") for writer in self.writers)
        norm = next((each.last for each in norms if each), None)
        if (
            self.lifecycle.apply(Finished(time))
            and self.lifecycle.health != "critical"
            and (finding := last_gradient_finding(norm))
        ):
            self.lifecycle.findings.update(finding, time)

    def fail(self, diagnosis: Diagnosis, time: float, remark: Localized | None = None) -> None:
        before = self.lifecycle.earlier_failures.count(diagnosis.cause)
        finding = failure_finding(diagnosis, self.step, self.consoles.settings | self.plan.config, before)
        self.lifecycle.apply(Failed(time, diagnosis, replace(finding, message=join(finding.message, remark))))


def _without(values: dict[str, float], names: set[str]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name not in names}
