"""Attaches a console log or a tracker's file to the run of its job, and detaches it if that was a wrong guess.

Such a log lies anywhere, so with metrics it begins as a run of its own. The reasons, strongest first: a process
of the job writes it, it lies in the run's directory, or it holds the same losses. A contradiction beats a guess.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePosixPath
from weakref import WeakKeyDictionary, WeakSet

from trainmon.detect.same_points import Comparison, LossSample
from trainmon.model.finding import GATHER_SECONDS
from trainmon.model.host import Writers
from trainmon.model.logs import MAX_CLOCK_LAG, LogChunk, RunLocation
from trainmon.model.point import Series
from trainmon.monitor.registry import Registry, new_id
from trainmon.monitor.run.lifecycle import Progress
from trainmon.monitor.run.log import Log
from trainmon.monitor.run.log_choice import SAME_LAUNCH_SECONDS
from trainmon.monitor.run.output import ERROR_SLACK
from trainmon.monitor.run.run import Attachment, Reason, Run
from trainmon.monitor.run.verdict import judge
from trainmon.sources.host.namespace import pid_space

SPACE = pid_space()
MAX_ALIKE = 500  # A loss that so many runs share tells nothing.
MIN_PRUNED = 10_000
# Each rank has losses of its own, in a log such as `rank1.log` or `workerlog.1`.
_RANKS = re.compile(r"(?i)(?:rank|worker|node|gpu|proc)[a-z]*\W?_?\d")
# A job's output is called `train.log`, `slurm-7.err` or `stderr.0.log`, and not `pip.log` or `eval.log`.
_TRAINING = re.compile(r"(?i)train|finetun|sft|slurm|nohup|训练")
_PLAIN = re.compile(r"(?i)(?:logs?|std|out(?:put)?|err(?:or)?s?|console|job|run|main|exp|txt|[eot]|[\W\d_])*")


class LogMatcher:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # An index, so that thousands of runs need not be compared in pairs. It has losses at steps such as 40.
        self._by_loss: dict[tuple[int, str], WeakSet[Run]] = defaultdict(WeakSet)
        self._indexed: WeakKeyDictionary[Run, int] = WeakKeyDictionary()  # Each had so many points then.
        self._prune_at = MIN_PRUNED
        self._unattached: WeakSet[Run] = WeakSet()
        self._live: WeakSet[Run] = WeakSet()  # These are the unattached ones whose job may yet show itself.
        self._changed: WeakSet[Run] = WeakSet()  # These have new losses since the last matching.

    def create(self, location: RunLocation, name: str, time: float) -> Run:
        """Make a run of a log. If another run has its name, a console keeps its extension."""
        registry = self._registry
        if name in registry.runs and not location.source:
            name = location.long_name
        run = registry.create(
            new_id(location.run_path, time), registry.free_name(name) if name in registry.runs else name
        )
        registry.attach(run, location.run_path, Attachment("place"))
        return run

    def owner_of_text(self, chunk: LogChunk) -> tuple[Run, Reason] | None:
        """Find the run of a console that has no metrics. Only its writers or its place can show that."""
        if run := self._by_process(chunk.writers):
            return run, "process"
        path = PurePosixPath(chunk.location.run_path)
        namesake = self._registry.runs.get(chunk.location.run)  # `slurm-7.err` goes with `slurm-7.out`.
        run = (
            namesake
            or self._registry.owner(str(path.with_suffix(".out")), chunk.time)
            or self._in_directory(path, chunk.time)
        )
        if run is None or _has_other_writer(run, chunk.writers):
            return None
        names = {PurePosixPath(run.name).name, *(PurePosixPath(run_path).stem for run_path in run.run_paths)}
        is_named = any(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", path.stem) for name in names)
        is_output = _TRAINING.search(path.stem) or _RANKS.search(path.name) or _PLAIN.fullmatch(path.stem)
        return (run, "place") if chunk.named or is_named or is_output else None

    def reconsider(self, run: Run, now: float) -> None:
        """Call it when a run has new points or processes. Its logs may go to other runs, and others' come to it."""
        if not (run.caught_up and self._is_current(run)):
            return
        self.detach_misplaced(run, now)
        self._index(run)
        others = []
        if _is_unattached(run):
            self._unattached.add(run)
            self._live.add(run)
            others.append(run)
        if not (others and run.is_printed):
            self._live -= [each for each in self._live if each.lifecycle.over]
            others += [each for each in self._live if _may_take(run, each)]
        for other in filter(self._is_unmatched, others):
            if other.shown and (found := self._owner_of(other.shown, None if other is run else run)):
                self._attach(other, *found, now)

    def match_points(self, now: float) -> None:
        """Call it after a round of reading. The runs of a sweep may begin alike, so each must be the other's only match."""
        if any(map(self._is_unmatched, self._changed)):  # A run from the history has brought no new points.
            for run in (each for each in self._registry.runs.values() if each.pushers):
                self._index(run)
        changed, self._changed = self._changed, WeakSet()
        candidates = (
            {*changed, *(each for run in changed for each in self._alike(run))} if self._unattached else ()
        )
        for other in filter(self._is_unmatched, candidates):
            owners = [*islice((each for each in self._alike(other) if self._is_match(each, other)), 2)]
            if len(owners) == 1 and not any(
                each is not other and each.is_printed == other.is_printed and self._is_match(owners[0], each)
                for each in filter(self._is_unmatched, self._alike(owners[0]))
            ):
                self._attach(other, owners[0], "same_points", now)

    def _is_match(self, owner: Run, other: Run) -> bool:
        log = other.shown
        return bool(
            log and self._is_current(owner) and _may_take(owner, other) and _compare(owner, log).is_same
        )

    def detach_misplaced(self, run: Run, now: float) -> dict[Log, Run]:
        """Return each log that has left, with the run that it now is."""
        misplaced = [log for log in run.logs if self._is_misplaced(run, log)]
        return {log: self._detach(run, log, now) for log in misplaced}

    def _attach(self, other: Run, owner: Run, reason: Reason, now: float) -> None:
        log, lifecycle = other.shown, other.lifecycle
        was_announced = lifecycle.alertable and now - (lifecycle.ended or now) > GATHER_SECONDS
        if log is None or owner is other or was_announced or not owner.may_have(other.user, reason):
            return
        if reason != "process" and _contradicts(owner, log):
            return
        last, had_nan = log.writer.scalars.last("loss"), "non_finite" in lifecycle.findings.open
        owner.lifecycle.alertable |= lifecycle.alertable and not owner.lifecycle.over
        self._unattached.discard(other)
        self._changed.add(owner)  # Another log may have been waiting to be its only match.
        self._registry.move_logs(other, owner, now, reason)
        if last and had_nan and log is not owner.shown:  # The owner's detector must know what is to clear.
            owner.detectors.add_early_losses(
                Series("", [last.step], [last.time], [last.value]), None, log.run_path
            )
        if owner.lifecycle.ended is not None or any(
            each.end == "said" or each.tracker for each in owner.logs
        ):
            judge(owner, owner.lifecycle.ended or lifecycle.ended or now)

    def _owner_of(self, log: Log, changed: Run | None) -> tuple[Run, Reason] | None:
        """Find a log's run by its writers or its place. If only one run has `changed`, only that can have become it."""
        is_written = changed is None or (log.writers and not log.writers.pids.isdisjoint(_pids_of(changed)))
        if is_written and (owner := self._by_process(log.writers)) and log not in owner.logs:
            return owner, "process"
        owner = self._in_directory(PurePosixPath(log.run_path), log.modified) or self._pushed_namesake(log)
        return (owner, "place") if owner and log.source == "console" and _is_of_its_time(owner, log) else None

    def _by_process(self, writers: Writers | None) -> Run | None:
        if not writers or len(writers.programs) != 1:
            return None
        found = [run for run in self._registry.live() if not writers.pids.isdisjoint(_pids_of(run))]
        return found[0] if len(found) == 1 else None

    def _in_directory(self, log: PurePosixPath, time: float) -> Run | None:
        """The run of `x/train.log` lives in `x/train/` or in `x/`."""
        owners = (
            self._registry.owner(str(run_path), time)
            for run_path in (log.with_suffix(""), log.parent)
            if run_path != log
        )
        return next(filter(None, owners), None)

    def _pushed_namesake(self, log: Log) -> Run | None:
        run = self._registry.runs.get(log.location.run)
        return run if run and run.pushers else None

    def _is_misplaced(self, run: Run, log: Log) -> bool:
        attachment = run.run_paths.get(log.run_path)
        if attachment is None or log.stale or log.replay or log.source not in ("console", "tracker"):
            return False
        if not run.pushers and log.run_path == next(iter(run.run_paths)):
            return False  # The run is made of it.
        if attachment.reason == "process":  # Another job has begun to append to it.
            return bool(log.step_tag and log.writers and len(log.writers.programs) > 1)
        return attachment.reason != "declared" and bool(log.step_tag) and _contradicts(run, log)

    def _detach(self, owner: Run, log: Log, now: float) -> Run:
        registry = self._registry
        registry.detach(owner, log.run_path)
        own = self.create(log.location, log.location.run, log.modified)
        registry.move_log(log, owner, own, now)
        own.caught_up, own.read_until, own.user = True, log.modified, owner.user
        own.lifecycle.alertable = owner.lifecycle.alertable and log.grown
        own.lifecycle.apply(Progress(min(now, log.modified), now))
        self._unattached.add(own)
        self._live.add(own)
        self._index(own)
        return own

    def _index(self, run: Run) -> None:
        samples = [*_samples_of(run)]
        size = sum(len(each.steps) for each in samples)
        if self._indexed.get(run) == size:
            return
        self._indexed[run] = size
        self._changed.add(run)
        if len(self._by_loss) > self._prune_at:
            self._by_loss = defaultdict(WeakSet, {key: runs for key, runs in self._by_loss.items() if runs})
            self._prune_at = 2 * len(self._by_loss) + MIN_PRUNED
        for key in (key for sample in samples for key in sample.keys):
            self._by_loss[key].add(run)

    def _alike(self, run: Run) -> set[Run]:
        """Return the other runs that have one of its losses."""
        buckets = (self._by_loss.get(key, ()) for sample in _samples_of(run) for key in sample.keys)
        return {each for runs in buckets if len(runs) < MAX_ALIKE for each in runs} - {run}

    def _is_unmatched(self, run: Run) -> bool:
        return run in self._unattached and self._is_current(run) and _is_unattached(run)

    def _is_current(self, run: Run) -> bool:
        return self._registry.runs.get(run.name) is run


def _is_unattached(run: Run) -> bool:
    only_such = all(log.source in ("console", "tracker") for log in run.logs)
    return bool(run.shown) and only_such and not (run.pushers or run.earlier_ranks or run.undecided)


def _may_take(run: Run, other: Run) -> bool:
    """A tracker's run takes a console, and neither takes another of its kind."""
    if not _is_unattached(run):
        return other.is_printed or all(log.source != "tracker" for log in run.logs)
    return other.is_printed and not run.is_printed


def _pids_of(run: Run) -> set[int]:
    """Return the processes that report to the run, or that its event files name."""
    pushing = (each.details.process for each in run.pushers if each.end is None)
    named = [] if run.pushers else [log.process for log in run.logs]
    return {ref.pid for ref in (*pushing, *named) if ref and ref.space in ("", SPACE)}


def _has_other_writer(run: Run, writers: Writers | None) -> bool:
    if not (writers and writers.programs):
        return False
    pids = _pids_of(run).union(
        *(
            log.writers.pids
            for log in run.logs
            if log.writers and not log.location.source and log is run.logs[0]
        )
    )
    tree = run.resources.tree.pids if run.resources.tree else frozenset()
    return bool(pids) and writers.pids.isdisjoint(pids | tree)


def _samples_of(run: Run, but: Log | None = None) -> Iterator[LossSample]:
    writers = [
        *(rank.writer for rank in (run.first_rank,) if rank),
        *(log.writer for log in run.logs if log is not but),
    ]
    return (writer.sample for writer in writers if writer.sample.steps)


def _compare(run: Run, log: Log) -> Comparison:
    """Compare a log with the run's best other one that has steps in common with it."""
    found = (log.writer.sample.compare(sample) for sample in _samples_of(run, log))
    return next((each for each in found if each != Comparison()), Comparison())


def _is_of_its_time(run: Run, log: Log) -> bool:
    """Until the run has two steps, too little can be compared."""
    has_begun = run.lifecycle.over or bool(run.primary and len(run.primary.opening_steps) > 1)
    newest = max((each.modified for each in run.logs), default=math.inf)
    return (
        has_begun
        and (run.lifecycle.began or 0) - SAME_LAUNCH_SECONDS < log.modified < newest + SAME_LAUNCH_SECONDS
    )


def _contradicts(run: Run, log: Log) -> bool:
    """Whether a fact speaks against the guess that a log is this run's."""
    lifecycle, is_rank = run.lifecycle, bool(_RANKS.search(PurePosixPath(log.run_path).name))
    if log.modified < max(lifecycle.relaunches, default=0):
        return False if log in run.logs else not _compare(run, log).values  # It is an earlier attempt's.
    if not is_rank and (_has_other_writer(run, log.writers) or _compare(run, log).differs):
        return True
    if log.grown and (log.began or 0) > (lifecycle.last_alive or math.inf) + run.timeout:
        return True  # A job that is run again with the same seed logs the same losses.
    own = next(
        (each for each in run.logs if each is not log and each.step_tag and each.source != "checkpoint"), None
    )
    writer, total = (
        (rank.writer, rank.details.total_steps)
        if (rank := run.first_rank)
        else (own and own.writer, own and own.plan.total_steps)
    )
    if not writer or writer.sample.unit != log.writer.sample.unit:
        return False
    if total and log.plan.total_steps and abs(total - log.plan.total_steps) > 1:
        return True
    # One of the two has ended, and the other has gone on.
    lead = (writer.step or 0) - (log.writer.step or 0)
    if lead > 2 * log.writer.stride:
        return (
            bool(log.end or log.output.crash(0))
            and (lifecycle.last_progress or 0) > log.modified + ERROR_SLACK
        )
    return -lead > 2 * writer.stride and bool(log.end) and log.modified > run.read_until + MAX_CLOCK_LAG
