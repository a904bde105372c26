"""A run as it is stored, in MessagePack. These fields, and those of the types in them, are the format.

A field that is added needs a default, so that the records of every earlier release still open.
"""

from dataclasses import dataclass, field, replace

from trainmon.detect.timeout import Gaps
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Kind, Severity
from trainmon.model.logs import RunLocation
from trainmon.model.origin import Origin
from trainmon.model.push_protocol import End, Push
from trainmon.model.run import Plan, State, StopSignal
from trainmon.monitor.run.consoles import Mark
from trainmon.monitor.run.file_log import FileLog, LogFile
from trainmon.monitor.run.findings import Episode
from trainmon.monitor.run.fingerprint import Fingerprint
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.resources import GpuUsage
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.step_timing import TimeBreakdown
from trainmon.monitor.run.writer import WriterSnapshot

LAUNCHER = -1  # It stands in for a rank.
PRINTED = 1_000_000  # Printed points are kept under this rank, which is past any that pushes.
MAX_RETIRED_CLIENTS = 1024


@dataclass
class FilesRecord(WriterSnapshot):
    """What a run's files came to, for when they are gone."""

    place: RunLocation
    plan: Plan
    step_tag: str | None
    paths: dict[str, LogFile]
    origin: Origin | None = None


@dataclass
class RunRecord:
    state: State
    attempt: int
    failure: Diagnosis | None
    earlier_failures: list[str]
    began: float | None
    relaunches: list[float]
    last_progress: float | None
    ended: float | None
    silence: float
    earlier_finish: float | None
    ledger: TimeBreakdown
    usage: GpuUsage
    rhythms: dict[str, Gaps]
    episodes: list[Episode]
    counts: dict[Kind, int]
    last_raised: list[tuple[Kind, Severity, float]]
    retired_clients: list[str]
    files_read_until: float
    outlived: dict[str, Mark]
    cleared_at_end: bool = True  # Release 0.1.0 closed every episode at a run's end.
    alertable: bool = True
    stopped_by: StopSignal | None = None
    previous: str | None = None
    undecided: bool = False
    earlier_counts: dict[Kind, int] = field(default_factory=dict)
    files_since: float = 0.0
    files: FilesRecord | None = None
    checkpoints: tuple[int, ...] | None = None
    console: dict[str, str] = field(default_factory=dict)
    fingerprint: Fingerprint | None = None  # A pushed run's console log is recognised by it again.
    log_dirs: dict[str, float] = field(default_factory=dict)


@dataclass
class PusherRecord(WriterSnapshot):
    details: Push
    taken: int
    end: End | None
    last_progress: float | None = None
    ledger: TimeBreakdown | None = None  # The rank whose pushes move the run's time keeps a copy.
    earlier: bool = False  # It is of an earlier attempt.


def run_record(run: Run) -> RunRecord:
    lifecycle, findings = run.lifecycle, run.lifecycle.findings
    displaced = [episode for episode in findings.open.values() if episode not in findings.episodes]
    return RunRecord(
        state=lifecycle.state,
        attempt=lifecycle.attempt,
        failure=lifecycle.failure,
        earlier_failures=lifecycle.earlier_failures,
        began=lifecycle.began,
        relaunches=lifecycle.relaunches,
        last_progress=lifecycle.last_progress,
        ended=lifecycle.ended,
        silence=lifecycle.seconds_since_progress,
        earlier_finish=lifecycle.earlier_finish,
        ledger=lifecycle.time_spent,
        usage=run.resources.gpu_usage,
        rhythms={phase: timeout.gaps for phase, timeout in lifecycle.timeouts.items()},
        episodes=[*displaced, *findings.episodes],
        counts=dict(findings.counts),
        last_raised=[(*key, time) for key, time in findings.last_raised.items()],
        retired_clients=list(run.retired_clients)[-MAX_RETIRED_CLIENTS:],
        files_read_until=run.files_read_until,
        outlived=run.consoles.handled,
        cleared_at_end=False,
        alertable=lifecycle.alertable,
        stopped_by=lifecycle.stopped_by,
        previous=run.previous,
        undecided=run.undecided,
        earlier_counts=dict(run.earlier_counts),
        files_since=run.files_since,
        files=_files_record(run.files) if run.files else None,
        checkpoints=run.checkpoints,
        # A run that goes on brings its output again.
        console={} if lifecycle.state == "running" else run.consoles.masked_ends(),
        fingerprint=run.fingerprint if run.pushers else None,
        log_dirs=run.log_dirs,
    )


def _files_record(files: FileLog) -> FilesRecord:
    return FilesRecord(
        files.place, files.plan, files.step_tag, files.paths, files.origin, **vars(files.writer.snapshot())
    )


def pusher_record(run: Run, pusher: Pusher) -> PusherRecord:
    details = replace(pusher.details, about=None, stacks="", console="", end=None, collectives=None)
    if not isinstance(pusher, Rank):
        return PusherRecord(details, pusher.taken, pusher.end)
    return PusherRecord(
        details,
        pusher.taken,
        pusher.end,
        pusher.last_progress,
        ledger=run.lifecycle.time_spent if pusher.writer is run.primary else None,
        earlier=run.ranks.get(details.rank) is not pusher,
        **vars(pusher.writer.snapshot()),
    )


def restore(run: Run, record: RunRecord, pushers: list[PusherRecord]) -> None:
    """Fill a new run from its records."""
    lifecycle, findings = run.lifecycle, run.lifecycle.findings
    lifecycle.state, lifecycle.stopped_by, lifecycle.ended = record.state, record.stopped_by, record.ended
    lifecycle.attempt, lifecycle.alertable = record.attempt, record.alertable
    lifecycle.failure, lifecycle.earlier_failures = record.failure, record.earlier_failures
    lifecycle.began, lifecycle.relaunches = record.began, record.relaunches
    lifecycle.last_progress, lifecycle.earlier_finish = record.last_progress, record.earlier_finish
    lifecycle.time_spent, run.resources.gpu_usage = record.ledger, record.usage
    # The time for which we were away is nobody's silence.
    lifecycle.seconds_since_progress = record.silence if record.state == "stalled" else 0.0
    for phase, gaps in record.rhythms.items():
        lifecycle.timeout(phase).gaps = gaps
    if record.cleared_at_end:
        _reopen_episodes(record)
    findings.episodes.extend(record.episodes)
    findings.open = {each.finding.kind: each for each in record.episodes if each.cleared is None}
    findings.counts.update(record.counts)
    findings.last_raised = {(kind, severity): time for kind, severity, time in record.last_raised}
    run.previous, run.undecided = record.previous, record.undecided
    run.earlier_counts.update(record.earlier_counts)
    run.retired_clients.extend(record.retired_clients)
    run.files_since, run.files_read_until = record.files_since, record.files_read_until
    run.consoles.handled = record.outlived
    run.consoles.ends = {path: text.encode() for path, text in record.console.items()}
    if saved := record.files:
        files = run.files = FileLog(saved.place, run.options)
        files.plan, files.step_tag, files.paths, files.stale = saved.plan, saved.step_tag, saved.paths, True
        files.origin = saved.origin
        files.writer.restore(saved)
    for each in pushers:
        _restore_pusher(run, each)
    if run.files:
        run.files.writer.scalars.follow_plan(run.plan)
    for rank in run.ranks.values():
        rank.writer.scalars.follow_plan(run.plan, pushed=bool(rank.details.score))
    if record.fingerprint and (
        writer := next((each for each in run.writers if each.fingerprint.marks), None)
    ):
        writer.fingerprint = record.fingerprint
    run.checkpoints, run.log_dirs = record.checkpoints, record.log_dirs
    run.caught_up = bool(run.pushers) or not record.files_read_until


def _reopen_episodes(record: RunRecord) -> None:
    """An episode that only the end had closed still counts for the run's health."""
    for episode in record.episodes:
        finished_a_stall = record.state == "finished" and episode.finding.kind == "stall"
        if episode.cleared == record.ended and not finished_a_stall:
            episode.cleared = None


def _restore_pusher(run: Run, record: PusherRecord) -> None:
    details, lifecycle = record.details, run.lifecycle
    current = not (record.earlier or details.client in run.retired_clients)
    pusher = Pusher(details) if details.launcher else Rank(details, run.options)
    pusher.details, pusher.taken, pusher.end, pusher.heard_since_restart = (
        details,
        record.taken,
        record.end,
        False,
    )
    if isinstance(pusher, Rank):
        pusher.writer.restore(record)
        pusher.last_progress = record.last_progress
        (run.ranks if current else run.earlier_ranks)[details.rank] = pusher
        # A rank's row may be newer than the run's.
        if current and record.last_progress:
            lifecycle.last_progress = max(record.last_progress, lifecycle.last_progress or 0)
        if current and record.ledger and (record.ledger.until or 0) > (lifecycle.time_spent.until or 0):
            lifecycle.time_spent = record.ledger
    elif current:
        run.launcher = pusher
