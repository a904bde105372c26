"""The one rule that says whether a launch under a taken name is the next attempt of that run, or another run.

A launch after a failure, a stall or a kill is a retry, and so an attempt. A launch after a result (the run
finished, was stopped, or ended without a word) is an attempt only if it resumes from a checkpoint. A launch
beside a job that is still heard from is another run. Until that is known the two are kept apart, since
joining them later loses nothing.
"""

from collections.abc import Sequence
from typing import Literal

from trainmon.model.logs import LogChunk
from trainmon.model.push_protocol import Push
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.replay import Replay
from trainmon.monitor.run.run import Run

Relation = Literal["attempt", "separate"] | None  # None means that it is too early to say.


def relation(earlier: Run, steps: Sequence[int] = (), *, final: bool = False) -> Relation:
    """Judge a launch by its first `steps`. With `final`, no more of them will be known."""
    lifecycle = earlier.lifecycle
    if not _has_result(earlier) and (lifecycle.over or not _may_be_alive(earlier)):
        return "attempt"
    resumes = _resumes(earlier, steps, final=final)
    if resumes or (_has_result(earlier) and resumes is False):
        return "attempt" if resumes else "separate"
    return "separate" if final and lifecycle.over else None


def joins(run: Run, push: Push, started: float) -> bool:
    """Whether a new client is one more process of the run's current attempt. `started` is on our clock."""
    if push.launcher:
        return is_fellow_launcher(run, push)
    ended = run.lifecycle.ended
    late = (ended is not None and started > ended) or (run.launcher and run.launcher.end)
    jobs = {each.details.job for each in run.ranks.values() if each.details.host == push.host} - {""}
    return push.rank not in run.ranks and not late and not (push.job and jobs - {push.job})


def is_fellow_launcher(run: Run, push: Push) -> bool:
    """Each node or task of one job may have a `trainmon run` of its own. The first speaks for all."""
    first = run.launcher
    if first is None or (first.details.host, first.details.rank) == (push.host, push.rank):
        return False
    return push.started <= first.details.sent or (first.end is None and first.reporting)


def opening_steps(run: Run, chunk: LogChunk) -> Sequence[int]:
    """Return the first steps of a new launch, if the chunk shows one in the files of a run that is over."""
    files, place = run.files, chunk.place
    if (
        files
        and not files.stale
        and (files.covers(chunk) or (chunk.path in files.paths and not chunk.content.anew))
    ):
        return ()
    scalars = run.primary.scalars if run.primary else None
    tag = files.step_tag if files else scalars and scalars.tag_of("loss")
    last = files.last_point if files else scalars.last("loss") if scalars else None
    reported_end = (run.lifecycle.ended or 0) + ERROR_SLACK if run.pushers else 0
    replay = Replay(max(run.files_read_until, reported_end), last)
    for series in chunk.content.series:
        if place.tag_prefix + series.tag + place.tag_suffix == tag and not replay.known(chunk, series):
            return [*dict.fromkeys(series.steps[:100])][:2]
    return ()


def _has_result(run: Run) -> bool:
    ends = [rank.end for rank in run.ranks.values()]
    if run.training_over and not run.lifecycle.over:  # One command may train several times.
        return not any(end and end.outcome == "failed" for end in ends)
    return run.lifecycle.has_result


def _may_be_alive(run: Run) -> bool:
    if run.resources.gone or (run.launcher and run.launcher.end):
        return False
    return any(each.end is None and each.reporting for each in run.pushers)


def _resumes(earlier: Run, steps: Sequence[int], *, final: bool) -> bool | None:
    """A training from scratch logs its first step after about one interval. A resume begins further on."""
    writer = earlier.primary
    if writer is None or writer.first_step is None or writer.step is None:
        return False
    if not steps:
        return None
    first = steps[0]
    if first <= max(1, writer.first_step):
        return False
    if writer.step < first <= writer.step + writer.stride:
        return True
    if len(steps) > 1:
        return first > 1.5 * (steps[1] - first)
    return first > writer.step / 2 if final else None
