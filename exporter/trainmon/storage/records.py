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
from trainmon.monitor.run.time_breakdown import Ledger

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
    ledger: Ledger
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
    ledger: Ledger | None = None  # the run's, with the rank whose pushes move it


def run_record(run: Run) -> RunRecord:
    life, findings = run.life, run.life.findings
    standing = [episode for episode in findings.active.values() if episode not in findings.episodes]
    return RunRecord(
        state=life.state,
        attempt=life.attempt,
        failure=life.failure,
        earlier_failures=life.earlier_failures,
        began=life.began,
        relaunches=life.relaunches,
        last_progress=life.last_progress,
        ended=life.ended,
        silence=life.silence,
        earlier_finish=life.earlier_finish,
        ledger=life.ledger,
        usage=life.usage,
        rhythms={phase: rhythm.gaps for phase, rhythm in life.rhythms.items()},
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
        track = pusher.track
        record.step, record.stride, record.last_progress = track.step, track.stride, pusher.last_progress
        record.first_step, record.ledger = track.first_step, run.life.ledger if track is run.lead else None
        record.scalars = {tag: scalar.last for tag, scalar in track.scalars.by_tag.items()}
        record.tallies = {unit: (tally.total, tally.count) for unit, tally in track.tallies.items()}
        record.bests = {role: (best.tag, best.point) for role, best in track.bests.items() if best.point}
    return record


def restore(run: Run, record: RunRecord, pushers: list[PusherRecord]) -> None:
    """Into a run that is new."""
    life, findings = run.life, run.life.findings
    life.state, life.attempt, life.watched = record.state, record.attempt, True
    life.failure, life.earlier_failures = record.failure, record.earlier_failures
    life.began, life.relaunches, life.ended = record.began, record.relaunches, record.ended
    life.last_progress, life.usage = record.last_progress, record.usage
    life.ledger, life.earlier_finish, life.unheard_since_restart = record.ledger, record.earlier_finish, True
    # While we were away, nobody was silent.
    life.silence = record.silence if record.state == "stalled" else 0.0
    for phase, gaps in record.rhythms.items():
        life.rhythm(phase).gaps = gaps
    findings.episodes.extend(record.episodes)
    findings.active = {each.finding.kind: each for each in record.episodes if each.cleared is None}
    findings.counts.update(record.counts)
    findings.last_raised = {(kind, severity): time for kind, severity, time in record.last_raised}
    run.retired_clients.extend(record.retired_clients)
    run.files_read_until = run.files_known_until = record.files_read_until
    run.consoles.outlived = record.outlived
    for each in pushers:
        _restore_pusher(run, each)
    run.ready = bool(run.pushers) or not record.files_read_until


def inherit(run: Run, past: Run) -> None:
    """`run` was met in a file under the name of `past`, which is over: it is that one's next attempt."""
    life, old = run.life, past.life
    if not (old.stopped and life.began and life.began > old.stopped):
        return  # the same training, read again
    old.relaunch(life.began)
    life.attempt, life.began = life.attempt + old.attempt - 1, old.began
    life.relaunches = old.relaunches + life.relaunches
    life.earlier_failures = old.earlier_failures + life.earlier_failures
    life.ledger.away += old.ledger.away
    life.ledger.seconds = dict(Counter(old.ledger.seconds) + Counter(life.ledger.seconds))
    life.usage.gpus |= old.usage.gpus
    life.usage.joules = (life.usage.joules or 0) + (old.usage.joules or 0) or None
    episodes = life.findings.episodes
    life.findings.episodes = deque([*old.findings.episodes, *episodes], episodes.maxlen)
    life.findings.counts += old.findings.counts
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
            run.life.last_progress = max(pusher.last_progress, run.life.last_progress or 0)
        if not retired and record.ledger and (record.ledger.until or 0) > (run.life.ledger.until or 0):
            run.life.ledger = record.ledger
    elif not retired:
        run.launcher = pusher


def _rank(run: Run, record: PusherRecord) -> Rank:
    rank = Rank(record.details, run.options, None)
    track, rank.last_progress = rank.track, record.last_progress
    track.step, track.first_step, track.stride = record.step, record.first_step, record.stride
    last = {
        tag: Series(tag, [step], [time], [value])
        for tag, (step, time, value) in (record.scalars or {}).items()
    }
    for series in last.values():
        track.scalars.add(series)
    track.follow_roles(last)
    for unit, (total, count) in (record.tallies or {}).items():
        track.tallies[unit].total, track.tallies[unit].count = total, count
    for role, (tag, point) in (record.bests or {}).items():
        track.bests[role].tag, track.bests[role].point = tag, point
    return rank
