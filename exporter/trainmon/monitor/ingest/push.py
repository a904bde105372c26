"""Takes pushes into a run."""

from collections.abc import Mapping

from trainmon.detect.sharing import shared_name
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import ConsoleText
from trainmon.model.point import Series
from trainmon.model.push_protocol import PAUSED, End, Entry, Push
from trainmon.monitor.run.consoles import ERROR_SLACK, LAST_WORDS
from trainmon.monitor.run.detectors import Timed
from trainmon.monitor.run.pushers import Pusher, Rank
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.watchdog import REPORT_SECONDS


def take_push(run: Run, push: Push, now: float) -> dict[str, int]:
    """Returns how much was dropped, by reason."""
    if push.client in run.retired_clients:
        # What a launcher has ended may take a moment to die.
        if push.entries and push.end is None and not run.life.over and not push.parent:
            run.life.findings.apply(shared_name(run.step), now)
        return {}
    if push.launcher and _is_fellow_launcher(run, push):
        if push.end and push.end.outcome == "failed":
            run.fail(_diagnosis(run, Pusher(push), push.end, now), now)
        return {}
    pusher = _launcher(run, push, now) if push.launcher else _rank(run, push, now)
    run.ready = run.life.watched = True
    run.life.unheard_since_restart = False
    if run.life.began is None:
        run.life.begin(push.started + now - push.sent)
        if push.first:  # what it did before was told to another exporter, or to none
            run.life.ledger.skip(now)
    dropped = {"client_buffer": max(0, push.dropped - pusher.details.dropped), "tag_cap": 0}
    entries, skew = pusher.unseen(push), now - push.sent
    if isinstance(pusher, Rank):
        dropped["tag_cap"] = _take_entries(run, pusher, entries, skew, now)
    elif entries and run.told_by == "console" and not run.life.over:
        run.life.rhythm().add(entry.time for entry in entries)
        run.life.progress(min(now, entries[-1].time + skew), now)
    for entry in entries:
        if entry.event:
            run.life.findings.mark(entry.event, entry.time + skew)
    if push.stacks:
        run.life.findings.amend("stall", evidence=push.stacks)
    if push.end and pusher.end is None:
        pusher.end = push.end
        run.life.say_goodbye(now)
        _settle(run, pusher, push.end, now)
    return dropped


def hand_over_launcher(run: Run, heir: Run, now: float) -> None:
    """The job under this run's launcher has given its own name."""
    launcher, run.launcher = run.launcher, None
    if heir.pushers or heir.life.last_progress:
        heir.retire_ranks()
        heir.relaunch(now)
    heir.launcher = launcher
    if run.ranks and not run.life.over:  # one command trains several runs in turn
        _end_if_all_have(run, now)


def _is_fellow_launcher(run: Run, push: Push) -> bool:
    """Each node or task of one job may have a `trainmon run` of its own. The first speaks for all."""
    first = run.launcher
    if first is None or (first.details.host, first.details.rank) == (push.host, push.rank):
        return False
    return bool(push.end) if first.end else first.unheard < REPORT_SECONDS


def _launcher(run: Run, push: Push, now: float) -> Pusher:
    if run.launcher and run.launcher.details.client == push.client:
        return run.launcher
    # The job's own first push may overtake its launcher's.
    ours = run.ranks and all(rank.details.parent == push.client for rank in run.ranks.values())
    launched_before = run.pushers or run.life.last_progress
    run.retire_launcher()
    if launched_before and not ours:
        run.retire_ranks()
        run.relaunch(now)
    run.launcher = Pusher(push)
    return run.launcher


def _rank(run: Run, push: Push, now: float) -> Rank:
    rank, life = run.ranks.get(push.rank), run.life
    if rank and rank.details.client == push.client:
        return rank
    after_the_end = life.ended is not None and (
        push.started + now - push.sent > life.ended or not run.pushers
    )
    if rank or after_the_end:
        run.retire_ranks()
        if run.launcher and run.launcher.end:
            run.retire_launcher()
        run.relaunch(now)
    elif not run.ranks:
        life.rhythm().relaunch()  # what it printed or wrote before says nothing of its steps
    life.silence = 0.0
    run.ranks[push.rank] = Rank(push, run.options, run.earlier_ranks.pop(push.rank, None))
    return run.ranks[push.rank]


def _take_entries(run: Run, rank: Rank, entries: list[Entry], skew: float, now: float) -> int:
    life = run.life
    before = rank.last_entry
    batch, dropped = rank.add(entries)
    progress = rank.progress_in(entries)
    if life.state in ("finished", "failed") or (run.launcher and run.launcher.end):
        return dropped
    for entry in progress if rank.track is run.lead else ():
        life.turn(
            min(now, entry.time + skew), entry.phase or ("starting" if entry.step is None else "training")
        )
    if progress:
        rank.last_progress = min(now, progress[-1].time + skew)
        life.progress(rank.last_progress, now)
        run.consoles.outlive(rank.last_progress - ERROR_SLACK)
    if life.state in ("running", "paused"):
        life.state = "paused" if run.phase == PAUSED else "running"
    for change, time in _detect(run, rank, batch, progress, before):
        life.findings.apply(change, time + skew)
    return dropped


def _detect(
    run: Run, rank: Rank, batch: Mapping[str, Series], progress: list[Entry], before: Entry | None
) -> Timed:
    # Some trainers, such as Megatron, know the loss on the last rank only.
    with_loss = [number for number, each in run.ranks.items() if each.track.scalars.contenders("loss")]
    if rank.details.rank == min(with_loss or run.ranks):
        yield from run.checks.points(rank.track.scalars, batch)
    else:
        yield from run.checks.other_losses(rank.track.scalars, batch, rank.details.rank)
    if rank.track is not run.lead:
        return
    phase = before.phase if before else ""
    for entry in progress:
        if phase != entry.phase:  # each phase has a rhythm of its own
            run.life.rhythm(phase).add([entry.time])
            run.life.rhythm(phase).skip()
            run.checks.slowdown.skip()
            phase = entry.phase
        if phase or entry.step is not None:
            run.life.rhythm(phase).add([entry.time])
        if not phase and entry.step is not None:
            yield from run.checks.steps([entry.step], [entry.time])


def _settle(run: Run, pusher: Pusher, end: End, now: float) -> None:
    """One failed rank fails the run, and a launcher has the last word."""
    life = run.life
    if pusher is not run.launcher and run.launcher and run.launcher.end:
        return
    if end.action and life.state == "stalled" and end.outcome == "ended":
        life.findings.amend("stall", action=end.action)  # it stays stalled until its relaunch
    elif end.outcome == "failed":
        run.fail(_diagnosis(run, pusher, end, now), now)
        if end.action:
            life.findings.amend("failure", action=end.action)
    elif life.state not in ("finished", "failed"):
        _end_if_all_have(run, now)


def _diagnosis(run: Run, pusher: Pusher, end: End, now: float) -> Diagnosis:
    prefix = f"[rank{pusher.details.rank}]: " if len(run.ranks) > 1 else ""
    if words := "".join(f"{prefix}{line}\n" for line in end.error.splitlines()):
        run.consoles.add(ConsoleText(LAST_WORDS, words.encode(errors="replace"), now))
    found = (end.diagnosis, run.consoles.error and run.consoles.error[1], run.life.failure)
    known = [each for each in found if each]
    return next((each for each in known if each.cause != "none"), known[0] if known else Diagnosis())


def _end_if_all_have(run: Run, now: float) -> None:
    if run.launcher and run.launcher.end:
        run.life.end(run.launcher.end.outcome, now)
    elif all(each.end for each in run.pushers):
        unknown = any(each.end and each.end.outcome == "ended" for each in run.pushers)
        run.life.end("ended" if unknown else "finished", now)
