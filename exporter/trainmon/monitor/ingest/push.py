"""Takes pushes into a run."""

from collections.abc import Mapping

from trainmon.detect.sharing import shared_name
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import ConsoleText
from trainmon.model.point import Series
from trainmon.model.push_protocol import PAUSED, End, Entry, Push
from trainmon.monitor.run.consoles import ERROR_SLACK, EXIT_TRACEBACK
from trainmon.monitor.run.detectors import Timed
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.watchdog import HEARTBEAT_TIMEOUT


def ingest_push(run: Run, push: Push, now: float) -> dict[str, int]:
    """Returns how much was dropped, by reason."""
    if push.client in run.retired_clients:
        # What a launcher has ended may take a moment to die.
        if push.entries and push.end is None and not run.lifecycle.over and not push.parent:
            run.lifecycle.findings.apply(shared_name(run.step), now)
        return {}
    if push.launcher and _is_fellow_launcher(run, push):
        if push.end and push.end.outcome == "failed":
            run.fail(_diagnosis(run, Pusher(push), push.end, now), now)
        return {}
    pusher = _launcher(run, push, now) if push.launcher else _rank(run, push, now)
    run.caught_up = run.lifecycle.alertable = True
    run.lifecycle.unheard_since_restart = False
    if run.lifecycle.began is None:
        run.lifecycle.begin(push.started + now - push.sent)
        if push.first:  # what it did before was told to another exporter, or to none
            run.lifecycle.ledger.skip(now)
    dropped = {"client_buffer": max(0, push.dropped - pusher.details.dropped), "tag_cap": 0}
    entries, skew = pusher.unseen(push), now - push.sent
    if isinstance(pusher, Rank):
        dropped["tag_cap"] = _take_entries(run, pusher, entries, skew, now)
    elif entries and run.progress_source == "console" and not run.lifecycle.over:
        run.lifecycle.timeout().add(entry.time for entry in entries)
        run.lifecycle.progress(min(now, entries[-1].time + skew), now)
    for entry in entries:
        if entry.event:
            run.lifecycle.findings.mark(entry.event, entry.time + skew)
    if push.stacks:
        run.lifecycle.findings.amend("stall", evidence=push.stacks)
    if push.end and pusher.end is None:
        pusher.end = push.end
        run.lifecycle.on_process_exit(now)
        _settle(run, pusher, push.end, now)
    return dropped


def hand_over_launcher(run: Run, successor: Run, now: float) -> None:
    """The job under this run's launcher has given its own name."""
    launcher, run.launcher = run.launcher, None
    if successor.pushers or successor.lifecycle.last_progress:
        successor.retire_ranks()
        successor.relaunch(now)
    successor.launcher = launcher
    if run.ranks and not run.lifecycle.over:  # one command trains several runs in turn
        _end_if_all_have(run, now)


def _is_fellow_launcher(run: Run, push: Push) -> bool:
    """Each node or task of one job may have a `trainmon run` of its own. The first speaks for all."""
    first = run.launcher
    if first is None or (first.details.host, first.details.rank) == (push.host, push.rank):
        return False
    return bool(push.end) if first.end else first.seconds_since_heartbeat < HEARTBEAT_TIMEOUT


def _launcher(run: Run, push: Push, now: float) -> Pusher:
    if run.launcher and run.launcher.details.client == push.client:
        return run.launcher
    # The job's own first push may overtake its launcher's.
    ours = run.ranks and all(rank.details.parent == push.client for rank in run.ranks.values())
    launched_before = run.pushers or run.lifecycle.last_progress
    run.retire_launcher()
    if launched_before and not ours:
        run.retire_ranks()
        run.relaunch(now)
    run.launcher = Pusher(push)
    return run.launcher


def _rank(run: Run, push: Push, now: float) -> Rank:
    rank, lifecycle = run.ranks.get(push.rank), run.lifecycle
    if rank and rank.details.client == push.client:
        return rank
    after_the_end = lifecycle.ended is not None and (
        push.started + now - push.sent > lifecycle.ended or not run.pushers
    )
    if rank or after_the_end:
        run.retire_ranks()
        if run.launcher and run.launcher.end:
            run.retire_launcher()
        run.relaunch(now)
    elif not run.ranks:
        lifecycle.timeout().relaunch()  # what it printed or wrote before says nothing of its steps
    lifecycle.silence = 0.0
    run.ranks[push.rank] = Rank(push, run.options, run.earlier_ranks.pop(push.rank, None))
    return run.ranks[push.rank]


def _take_entries(run: Run, rank: Rank, entries: list[Entry], skew: float, now: float) -> int:
    lifecycle = run.lifecycle
    before = rank.last_entry
    batch, dropped = rank.add(entries)
    progress = rank.progress_in(entries)
    if lifecycle.state in ("finished", "failed") or (run.launcher and run.launcher.end):
        return dropped
    for entry in progress if rank.writer is run.primary else ():
        lifecycle.switch_activity(
            min(now, entry.time + skew), entry.phase or ("starting" if entry.step is None else "training")
        )
    if progress:
        rank.last_progress = min(now, progress[-1].time + skew)
        lifecycle.progress(rank.last_progress, now)
        run.consoles.discard_errors_before(rank.last_progress - ERROR_SLACK)
    if lifecycle.state in ("running", "paused"):
        lifecycle.state = "paused" if run.phase == PAUSED else "running"
    for change, time in _detect(run, rank, batch, progress, before):
        lifecycle.findings.apply(change, time + skew)
    return dropped


def _detect(
    run: Run, rank: Rank, batch: Mapping[str, Series], progress: list[Entry], before: Entry | None
) -> Timed:
    # Some trainers, such as Megatron, know the loss on the last rank only.
    with_loss = [number for number, each in run.ranks.items() if each.writer.scalars.contenders("loss")]
    if rank.details.rank == min(with_loss or run.ranks):
        yield from run.detectors.points(rank.writer.scalars, batch)
    else:
        yield from run.detectors.other_losses(rank.writer.scalars, batch, rank.details.rank)
    if rank.writer is not run.primary:
        return
    phase = before.phase if before else ""
    for entry in progress:
        if phase != entry.phase:  # each phase has a rhythm of its own
            run.lifecycle.timeout(phase).add([entry.time])
            run.lifecycle.timeout(phase).skip()
            run.detectors.slowdown.skip()
            phase = entry.phase
        if phase or entry.step is not None:
            run.lifecycle.timeout(phase).add([entry.time])
        if not phase and entry.step is not None:
            yield from run.detectors.steps([entry.step], [entry.time])


def _settle(run: Run, pusher: Pusher, end: End, now: float) -> None:
    """One failed rank fails the run, and a launcher has the last word."""
    lifecycle = run.lifecycle
    if pusher is not run.launcher and run.launcher and run.launcher.end:
        return
    if end.action and lifecycle.state == "stalled" and end.outcome == "ended":
        lifecycle.findings.amend("stall", action=end.action)  # it stays stalled until its relaunch
    elif end.outcome == "failed":
        run.fail(_diagnosis(run, pusher, end, now), now)
        if end.action:
            lifecycle.findings.amend("failure", action=end.action)
    elif lifecycle.state not in ("finished", "failed"):
        _end_if_all_have(run, now)


def _diagnosis(run: Run, pusher: Pusher, end: End, now: float) -> Diagnosis:
    prefix = f"[rank{pusher.details.rank}]: " if len(run.ranks) > 1 else ""
    if words := "".join(f"{prefix}{line}\n" for line in end.error.splitlines()):
        run.consoles.add(ConsoleText(EXIT_TRACEBACK, words.encode(errors="replace"), now))
    found = (end.diagnosis, run.consoles.error and run.consoles.error[1], run.lifecycle.failure)
    known = [each for each in found if each]
    return next((each for each in known if each.cause != "none"), known[0] if known else Diagnosis())


def _end_if_all_have(run: Run, now: float) -> None:
    if run.launcher and run.launcher.end:
        run.lifecycle.end(run.launcher.end.outcome, now)
    elif all(each.end for each in run.pushers):
        unknown = any(each.end and each.end.outcome == "ended" for each in run.pushers)
        run.lifecycle.end("ended" if unknown else "finished", now)
