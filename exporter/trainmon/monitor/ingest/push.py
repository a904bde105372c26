"""Turns pushes into points and events."""

from collections.abc import Mapping
from typing import NamedTuple

from trainmon.detect.console.advice import printed_nan_finding
from trainmon.model.logs import OUTPUT, Ended, LogChunk, LogEvent, ParsedBatch, Points, Restarted, RunLocation
from trainmon.model.point import Series, SeriesBuilder
from trainmon.model.push_protocol import PAUSED, End, Entry, Push
from trainmon.model.run import Plan
from trainmon.monitor.ingest.files import ingest_chunk
from trainmon.monitor.run.lifecycle import Paused, Progress
from trainmon.monitor.run.output import ERROR_SLACK, LastLines
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import NAN_KINDS, Run
from trainmon.monitor.run.verdict import evidence_of, judge, with_failure


class Ingested(NamedTuple):
    points: Mapping[str, Series] = {}
    dropped: Mapping[str, int] = {}  # Keyed by reason.


def ingest_push(run: Run, push: Push, now: float, skew: float) -> Ingested:
    """The registry has given the push's sender its place in the run, if it has one. `skew` is our clock less its."""
    lifecycle, pusher = run.lifecycle, run.pusher_of(push)
    if pusher is None:
        # The launcher of another node has only its failure to add.
        is_stopping = run.launcher and run.launcher.details.stopping
        if (
            push.end
            and push.end.outcome == "failed"
            and not (is_stopping or push.client in run.retired_clients)
        ):
            judge(run, now, with_failure(evidence_of(run), run, push.end))
            lifecycle.findings.amend("failure", action=push.end.action)
        return Ingested()
    run.caught_up = lifecycle.alertable = True
    run.command = push.parent or push.command
    keys = (push.sweep if push.rank == 0 else "", run.launcher.details.sweep if run.launcher else "")
    run.sweeps = [*dict.fromkeys(filter(None, (*run.sweeps, *keys)))][-2:]
    if push.announced or push.told_until:
        run.told_until = max(run.told_until, now if push.announced else push.told_until + skew)
    if lifecycle.began is None:
        lifecycle.begin(push.started + skew)
        if push.first:  # What it did before was told to another exporter, or to none.
            lifecycle.time_spent.skip(now)
    dropped = {"client_buffer": max(0, push.dropped - pusher.details.dropped), "tag_cap": 0}
    had_exited = pusher.details.trainer_exited
    entries, points = pusher.new_entries(push), dict[str, Series]()
    if isinstance(pusher, Rank):
        points, dropped["tag_cap"] = _ingest_entries(run, pusher, entries, skew, now)
    elif not lifecycle.over:
        points = _ingest_printed(run, push, [each for each in entries if each.step is not None], skew, now)
        if push.score:
            run.follow_plan()
        if entries and run.progress_source == "console":
            if not run.training_over:
                lifecycle.timeout().add([entry.time for entry in entries])
            lifecycle.apply(Progress(min(now, entries[-1].time + skew), now))
    for entry in entries:
        if entry.event:
            lifecycle.findings.add_event(entry.event, entry.time + skew)
    if push.console:
        run.pushed_output = LastLines(push.console.encode(errors="replace"))
    if push.stacks:
        lifecycle.findings.amend("stall", evidence=push.stacks)
    # A script may crash after its trainer has reported a finish, as in the last save. Hydra tells a crash late.
    known = pusher.end
    may_yet_fail = known and known.outcome != "failed" and (known.outcome == "finished" or known.is_followed)
    is_ending = push.end and (known is None or (may_yet_fail and push.end.outcome == "failed"))
    # A trainer's end is reported once its script has gone on, and the time between is not the trainer's.
    if (is_ending or push.trainer_exited) and not had_exited:
        lifecycle.on_process_exit(min(now, push.sent + skew))
    if push.end and is_ending:
        pusher.end = push.end
        if push.data_wait and push.rank == 0 and not (spent := lifecycle.time_spent).data_wait:
            spent.data_wait = min(push.data_wait, spent.untimed)  # It was too short for a share to be judged.
        _on_end(run, pusher, push.end, now)
    return Ingested(points, dropped)


def _ingest_printed(run: Run, push: Push, entries: list[Entry], skew: float, now: float) -> dict[str, Series]:
    """Read what a launcher has parsed as the console log that it is. Return the points that are shown."""
    if not entries or run.pushes_loss:
        return {}
    events: list[LogEvent] = []
    points, step, time = SeriesBuilder(), 0, now
    for entry in entries:
        if (entry.step or 0) < step:  # The job has begun its next training.
            events, points = [*events, Points(points.build(), step), Restarted()], SeriesBuilder()
        step, time = entry.step or 0, min(now, entry.time + skew)
        for tag, value in entry.values.items():
            points.add(tag, step, time, value)
    events += [Points(points.build(), step), *([Ended("said")] if push.trained else [])]
    content = ParsedBatch(
        events, plan=Plan(push.total_steps), time=time, clock="file", source="console", unit=push.unit
    )
    location = RunLocation("", run.name, run.name, OUTPUT, "")
    for chunk in LogChunk(location, OUTPUT, content, time, time, grown=True).trainings():
        ingest_chunk(run, chunk, now)
    shown = run.shown.writer.scalars.by_tag if run.shown and run.shown.run_path == OUTPUT else {}
    return {each.tag: each for each in content.series if each.tag in shown}


def _ingest_entries(
    run: Run, rank: Rank, entries: list[Entry], skew: float, now: float
) -> tuple[dict[str, Series], int]:
    lifecycle, before = run.lifecycle, rank.last_entry
    if entries:
        rank.writer.scalars.follow_plan(run.plan, pushed=bool(rank.details.score))
    batch, dropped = rank.add(entries)
    progress = rank.progress_in(entries)
    # A rank's last points may arrive after the end. They are still judged, but they are no progress.
    _judge_points(run, rank, batch, skew)
    if lifecycle.over and (lifecycle.status != "ended" or (run.launcher and run.launcher.end)):
        return batch, dropped
    if rank.writer is run.primary:
        # A resumed trainer names its step first, and may then skip batches for an hour.
        timed = progress[1:] if rank.details.resumed and before is None else progress
        if first := next((each for each in timed if each.step is not None and not each.phase), None):
            lifecycle.timeout().note_start_up(first.time - rank.details.started)
        _follow_phases(run, timed, before.phase if before else "", skew, now)
    if progress:
        rank.last_progress = min(now, progress[-1].time + skew)
        lifecycle.apply(Progress(rank.last_progress, now))
        run.discard_errors_before(rank.last_progress - ERROR_SLACK)
    if run.phase == PAUSED and all(each.reporting or each.end for each in run.pushers):
        lifecycle.apply(Paused(now))
    elif run.phase != PAUSED and lifecycle.state == "paused":
        lifecycle.apply(Progress(now, now))
    return batch, dropped


def _judge_points(run: Run, rank: Rank, batch: Mapping[str, Series], skew: float) -> None:
    # Some trainers, such as Megatron, know the loss on the last rank only.
    own = _preference(rank)
    if not any(_preference(each) < own for each in run.ranks.values()):
        run.detectors.add_points(rank.writer.scalars, batch, lambda time: time + skew)
    else:
        run.detectors.add_other_losses(
            rank.writer.scalars, batch, rank.details.rank, lambda time: time + skew
        )


def _preference(rank: Rank) -> tuple[bool, int]:
    return not rank.writer.scalars.contenders("loss"), rank.details.rank


def _follow_phases(run: Run, progress: list[Entry], phase: str, skew: float, now: float) -> None:
    lifecycle = run.lifecycle
    for entry in progress:
        activity = entry.phase or ("starting" if entry.step is None else "training")
        lifecycle.switch_activity(min(now, entry.time + skew), activity)
        lifecycle.time_spent.note_step(entry.step, run.detectors.data_wait.share)
        if phase != entry.phase:  # Each phase has a timeout of its own.
            lifecycle.timeout(phase).add([entry.time])
            lifecycle.timeout(phase).skip()
            run.detectors.slowdown.skip()
            phase = entry.phase
        if phase or entry.step is not None:
            lifecycle.timeout(phase).add([entry.time])
        if not phase and entry.step is not None:
            run.detectors.add_steps([entry.step], [entry.time], lambda time: time + skew)


def _on_end(run: Run, pusher: Pusher, end: End, now: float) -> None:
    findings = run.lifecycle.findings
    prefix = f"[rank{pusher.details.rank}]: " if len(run.ranks) > 1 else ""
    if traceback := "".join(f"{prefix}{line}\n" for line in end.error.splitlines()):
        run.tracebacks.handled = None  # A retry may die in the same words.
        run.tracebacks.add(traceback.encode(errors="replace"), now, rewritten=False, grown=True)
    ends_in_nan = end.outcome != "failed" and end.diagnosis and end.diagnosis.cause == "nan_loss"
    if end.diagnosis and ends_in_nan and not findings.open.keys() & NAN_KINDS:
        findings.update(printed_nan_finding(end.diagnosis), now)
    judge(run, now)
    if end.action:
        findings.amend("failure" if end.outcome == "failed" else "stall", action=end.action)
