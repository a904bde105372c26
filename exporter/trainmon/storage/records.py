"""A run as it is stored, in MessagePack. These fields, and those of the types in them, are the format."""

from collections import Counter, deque
from dataclasses import dataclass, replace

from trainmon.detect.timeout import Gaps
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Kind, Severity
from trainmon.model.point import Point, Series
from trainmon.model.push_protocol import End, Push
from trainmon.model.run import State
from trainmon.monitor.run.consoles import Mark
from trainmon.monitor.run.findings import Episode
from trainmon.monitor.run.lifecycle import Usage
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.time_breakdown import TimeBreakdown

LAUNCHER = -1  # in place of a rank
RETIRED_CLIENTS = 1024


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
    usage: Usage
    rhythms: dict[str, Gaps]
    episodes: list[Episode]
    counts: dict[Kind, int]
    last_raised: list[tuple[Kind, Severity, float]]
    retired_clients: list[str]
    files_read_until: float
    outlived: dict[str, Mark]


@dataclass
class PusherRecord:
    details: Push
    taken: int
    end: End | None
    step: int | None = None
    first_step: int | None = None
    stride: int = 1
    last_progress: float | None = None
    scalars: dict[str, Point] | None = None
    tallies: dict[str, tuple[float | None, float]] | None = None
    bests: dict[str, tuple[str, Point]] | None = None
    ledger: TimeBreakdown | None = None  # the run's, with the rank whose pushes move it


def run_record(run: Run) -> RunRecord:
    lifecycle, findings = run.lifecycle, run.lifecycle.findings
    standing = [episode for episode in findings.active.values() if episode not in findings.episodes]
    return RunRecord(
        state=lifecycle.state,
        attempt=lifecycle.attempt,
        failure=lifecycle.failure,
        earlier_failures=lifecycle.earlier_failures,
        began=lifecycle.began,
        relaunches=lifecycle.relaunches,
        last_progress=lifecycle.last_progress,
        ended=lifecycle.ended,
        silence=lifecycle.silence,
        earlier_finish=lifecycle.earlier_finish,
        ledger=lifecycle.ledger,
        usage=lifecycle.usage,
        rhythms={phase: rhythm.gaps for phase, rhythm in lifecycle.rhythms.items()},
        episodes=[*standing, *findings.episodes],
        counts=dict(findings.counts),
        last_raised=[(*key, time) for key, time in findings.last_raised.items()],
        retired_clients=list(run.retired_clients)[-RETIRED_CLIENTS:],
        files_read_until=run.files_read_until,
        outlived=run.consoles.outlived,
    )


def pusher_record(run: Run, pusher: Pusher) -> PusherRecord:
    record = PusherRecord(replace(pusher.details, about=None, stacks="", end=None), pusher.taken, pusher.end)
    if isinstance(pusher, Rank):
        writer = pusher.writer
        record.step, record.stride, record.last_progress = writer.step, writer.stride, pusher.last_progress
        record.first_step, record.ledger = (
            writer.first_step,
            run.lifecycle.ledger if writer is run.primary else None,
        )
        record.scalars = {tag: scalar.last for tag, scalar in writer.scalars.by_tag.items()}
        record.tallies = {unit: (tally.total, tally.count) for unit, tally in writer.tallies.items()}
        record.bests = {role: (best.tag, best.point) for role, best in writer.bests.items() if best.point}
    return record


def restore(run: Run, record: RunRecord, pushers: list[PusherRecord]) -> None:
    """Into a run that is new."""
    lifecycle, findings = run.lifecycle, run.lifecycle.findings
    lifecycle.state, lifecycle.attempt, lifecycle.alertable = record.state, record.attempt, True
    lifecycle.failure, lifecycle.earlier_failures = record.failure, record.earlier_failures
    lifecycle.began, lifecycle.relaunches, lifecycle.ended = record.began, record.relaunches, record.ended
    lifecycle.last_progress, lifecycle.usage = record.last_progress, record.usage
    lifecycle.ledger, lifecycle.earlier_finish, lifecycle.unheard_since_restart = (
        record.ledger,
        record.earlier_finish,
        True,
    )
    # While we were away, nobody was silent.
    lifecycle.silence = record.silence if record.state == "stalled" else 0.0
    for phase, gaps in record.rhythms.items():
        lifecycle.timeout(phase).gaps = gaps
    findings.episodes.extend(record.episodes)
    findings.active = {each.finding.kind: each for each in record.episodes if each.cleared is None}
    findings.counts.update(record.counts)
    findings.last_raised = {(kind, severity): time for kind, severity, time in record.last_raised}
    run.retired_clients.extend(record.retired_clients)
    run.files_read_until = run.files_known_until = record.files_read_until
    run.consoles.outlived = record.outlived
    for each in pushers:
        _restore_pusher(run, each)
    run.caught_up = bool(run.pushers) or not record.files_read_until


def inherit(run: Run, past: Run) -> None:
    """`run` was met in a file under the name of `past`, which is over: it is that one's next attempt."""
    lifecycle, old = run.lifecycle, past.lifecycle
    if not (old.stopped and lifecycle.began and lifecycle.began > old.stopped):
        return  # the same training, read again
    old.relaunch(lifecycle.began)
    lifecycle.attempt, lifecycle.began = lifecycle.attempt + old.attempt - 1, old.began
    lifecycle.relaunches = old.relaunches + lifecycle.relaunches
    lifecycle.earlier_failures = old.earlier_failures + lifecycle.earlier_failures
    lifecycle.ledger.away += old.ledger.away
    lifecycle.ledger.seconds = dict(Counter(old.ledger.seconds) + Counter(lifecycle.ledger.seconds))
    lifecycle.usage.gpus |= old.usage.gpus
    lifecycle.usage.joules = (lifecycle.usage.joules or 0) + (old.usage.joules or 0) or None
    episodes = lifecycle.findings.episodes
    lifecycle.findings.episodes = deque([*old.findings.episodes, *episodes], episodes.maxlen)
    lifecycle.findings.counts += old.findings.counts
    past.retire_ranks()
    past.retire_launcher()
    run.earlier_ranks = past.earlier_ranks | run.earlier_ranks
    run.retired_clients += past.retired_clients


def _restore_pusher(run: Run, record: PusherRecord) -> None:
    details, retired = record.details, record.details.client in run.retired_clients
    pusher = Pusher(details) if details.launcher else _rank(run, record)
    pusher.details, pusher.taken, pusher.end = details, record.taken, record.end
    if isinstance(pusher, Rank):
        (run.earlier_ranks if retired else run.ranks)[details.rank] = pusher
        if not retired and pusher.last_progress:  # its row may be newer than the run's
            run.lifecycle.last_progress = max(pusher.last_progress, run.lifecycle.last_progress or 0)
        if not retired and record.ledger and (record.ledger.until or 0) > (run.lifecycle.ledger.until or 0):
            run.lifecycle.ledger = record.ledger
    elif not retired:
        run.launcher = pusher


def _rank(run: Run, record: PusherRecord) -> Rank:
    rank = Rank(record.details, run.options, None)
    writer, rank.last_progress = rank.writer, record.last_progress
    writer.step, writer.first_step, writer.stride = record.step, record.first_step, record.stride
    last = {
        tag: Series(tag, [step], [time], [value])
        for tag, (step, time, value) in (record.scalars or {}).items()
    }
    for series in last.values():
        writer.scalars.add(series)
    writer.follow_roles(last)
    for unit, (total, count) in (record.tallies or {}).items():
        writer.tallies[unit].total, writer.tallies[unit].count = total, count
    for role, (tag, point) in (record.bests or {}).items():
        writer.bests[role].tag, writer.bests[role].point = tag, point
    return rank
