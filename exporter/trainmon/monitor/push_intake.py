"""Takes pushes into a run."""

from collections.abc import Mapping

from trainmon.detect.sharing import shared_name
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import ConsoleText
from trainmon.model.point import Series
from trainmon.model.push import PAUSED, End, Entry, Push
from trainmon.monitor.checks import Timed
from trainmon.monitor.file_intake import ERROR_SLACK
from trainmon.monitor.ranks import Pusher, Rank
from trainmon.monitor.run import Run


def take_push(run: Run, push: Push, now: float) -> int:
    """Returns how many points were dropped."""
    if push.client in run.retired_clients:
        if push.entries and push.end is None and not run.life.over:
            run.life.findings.apply(shared_name(run.step), now)
        return 0
    pusher = _launcher(run, push, now) if push.launcher else _rank(run, push, now)
    run.ready = run.life.watched = True
    entries, skew = pusher.unseen(push), now - push.sent
    dropped = 0
    if isinstance(pusher, Rank):
        dropped = _take_entries(run, pusher, entries, skew, now)
    elif entries and run.told_by == "console" and not run.life.over:
        run.life.rhythm().add(entry.time for entry in entries)
        run.life.progress(min(now, entries[-1].time + skew), now)
    for entry in entries:
        if entry.event:
            run.life.findings.mark(entry.event, entry.time + skew)
    if push.end and pusher.end is None:
        pusher.end = push.end
        _settle(run, pusher, push.end, now)
    return dropped


def _launcher(run: Run, push: Push, now: float) -> Pusher:
    if run.launcher and run.launcher.details.client == push.client:
        return run.launcher
    # The job's own first push may overtake its launcher's.
    ours = run.ranks and all(rank.details.started >= push.started for rank in run.ranks.values())
    if run.launcher:
        run.retired_clients.append(run.launcher.details.client)
    if not ours and (run.pushers or run.life.last_progress):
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
            run.retired_clients.append(run.launcher.details.client)
            run.launcher = None
        run.relaunch(now)
    elif not run.ranks:
        life.rhythm().relaunch()  # what it printed or wrote before says nothing of its steps
    life.silence = 0.0
    run.ranks[push.rank] = Rank(push, run.options, run.earlier_ranks.pop(push.rank, None))
    return run.ranks[push.rank]


def _take_entries(run: Run, rank: Rank, entries: list[Entry], skew: float, now: float) -> int:
    life = run.life
    before = rank.last_entry
    progress = rank.progress_in(entries)
    batch, dropped = rank.add(entries)
    if life.state in ("finished", "failed"):
        return dropped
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
    """One failed rank fails the run. It has finished when all its pushers have."""
    life = run.life
    if end.outcome == "failed":
        prefix = f"[rank{pusher.details.rank}]: " if len(run.ranks) > 1 else ""
        words = "".join(f"{prefix}{line}\n" for line in end.error.splitlines())
        run.consoles.add(ConsoleText("last words", words.encode(errors="replace"), now))
        found = run.consoles.error[1] if run.consoles.error else life.failure
        run.fail(end.diagnosis or found or Diagnosis(), now)
        return
    outcomes = {each.end.outcome if each.end else None for each in run.pushers}
    if life.state not in ("finished", "failed") and (None not in outcomes or pusher is run.launcher):
        life.end("ended" if "ended" in outcomes else "finished", now)
