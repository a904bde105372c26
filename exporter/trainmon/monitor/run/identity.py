"""The rules that say whether something new is a launch, and whether a launch is an attempt or another run.

A launch after a failure, a stall or a kill is a retry, and so an attempt. A launch after a result (the run
finished, was stopped, or ended without a word) is an attempt only if it resumes from a checkpoint. A launch
beside a job that is still heard from is another run. Until that is known the two are kept apart, since
joining them later loses nothing, where a wrong join replaces a result.
"""

import math
from collections.abc import Sequence
from typing import Literal

from trainmon.model.logs import ConsoleText, LogChunk
from trainmon.model.point import Series
from trainmon.model.push_protocol import Push
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.replay import Replay
from trainmon.monitor.run.run import Run

Relation = Literal["attempt", "separate"] | None  # None means that it is too early to say.


def relation(
    earlier: Run, steps: Sequence[int] = (), *, final: bool = False, resumed: bool = False
) -> Relation:
    """Judge a launch by its first `steps`, or by its word that it has `resumed`. With `final`, no more will be known."""
    if not has_result(earlier):
        return None if _may_be_alive(earlier) else "attempt"
    resumes = resumed or _resumes(earlier, steps)
    return "attempt" if resumes else None if resumes is None and not final else "separate"


def has_result(run: Run) -> bool:
    """Whether its training is over, so that a launch from scratch is another experiment and no retry."""
    lifecycle = run.lifecycle
    if lifecycle.over:
        broke_off = lifecycle.failure or ("stall" in lifecycle.findings.open and not lifecycle.stopped_by)
        return not broke_off or lifecycle.earlier_finish is not None
    if run.pushers:  # One command may train several times.
        return run.training_over and not (run.launcher and run.launcher.end)
    reached = run.step is not None and run.step >= (run.total_steps or math.inf)
    return reached or bool(run.files and run.files.complete)


def joins(run: Run, push: Push, started: float) -> bool:
    """Whether a new client is one more process of the run's current attempt. `started` is on our clock."""
    if push.launcher:
        return is_fellow_launcher(run, push)
    ended = run.lifecycle.ended
    late = (ended is not None and started > ended) or (run.launcher and run.launcher.end)
    jobs = {each.details.job for each in run.ranks.values() if each.details.host == push.host} - {""}
    # A launcher's own job would name it as its parent, unless it runs in a container.
    stranger = run.launcher and push.host and push.host == run.launcher.details.host and not push.parent
    return push.rank not in run.ranks and not (late or stranger or (push.job and jobs - {push.job}))


def is_fellow_launcher(run: Run, push: Push) -> bool:
    """Each node or task of one job may have a `trainmon run` of its own. The first speaks for all."""
    first = run.launcher
    if first is None or (first.details.host, first.details.rank) == (push.host, push.rank):
        return False
    return push.started <= first.details.sent or (first.end is None and first.reporting)


def opening_steps(run: Run, chunk: LogChunk) -> Sequence[int] | None:
    """If the chunk shows a launch in the files of a run that has a result, return its first steps, if any.

    A launch shows in settings, in new steps, or in a known tag that begins again. A last evaluation does none of these.
    """
    files, place, writer = run.files, chunk.place, run.primary
    if chunk.content.tracker:  # Its home is its ID, so a further file there is a resume.
        return None
    if files and not files.stale and files.covers(chunk):
        return None
    known = files.writer.scalars if files else writer and writer.scalars
    step_tag = files.step_tag if files else known and known.tag_of("loss")
    last_points = {tag: each.last for tag, each in known.by_tag.items()} if known else {}
    # A Trainer's files may follow its own report of the end by as long as a save takes.
    reported_end = (run.lifecycle.ended or math.inf) + (ERROR_SLACK if chunk.content.dated else run.timeout)
    replay = Replay(
        max(run.files_read_until, reported_end if run.pushers else 0), last_points.get(step_tag or "")
    )
    by_tag = {place.tag_prefix + each.tag + place.tag_suffix: each for each in chunk.content.series}
    if chunk.time <= replay.until or any(replay.known(chunk, each) for each in by_tag.values()):
        return None
    if steps := by_tag.get(step_tag or ""):
        # Some logs count the steps of each epoch anew, so only after a finish is that a launch in the same file.
        certain = run.lifecycle.state == "finished" or chunk.content.source == "console"
        went_back = replay.last and steps.steps[0] < replay.last.step and certain
        return [*dict.fromkeys(steps.steps[:100])][:2] if chunk.content.anew or went_back else None
    begins_again = any(
        tag in last_points and each.steps[0] < last_points[tag].step for tag, each in by_tag.items()
    )
    has_settings = chunk.content.plan and chunk.content.plan.config
    return () if has_settings or (begins_again and chunk.content.anew) else None


def is_retry_in_files(run: Run, chunk: LogChunk, steps: Series, *, new_writer: bool) -> bool:
    """Whether new steps in a run's own files come from a later process than its last ones."""
    lifecycle = run.lifecycle
    if run.pushers:  # They report launches themselves, but the job may have been started again without them.
        if lifecycle.ended is None:
            return False
        if chunk.content.dated:
            return chunk.our_time(steps.times[0]) > lifecycle.ended + ERROR_SLACK
        return chunk.written > lifecycle.ended + run.timeout
    if lifecycle.failure and lifecycle.ended:  # A writer's last points may arrive after its error.
        return new_writer or chunk.our_time(steps.times[-1]) >= lifecycle.ended
    # A console log goes on in the same file, and nothing is printed late after Ctrl-C.
    resumed = (
        lifecycle.stopped_by and chunk.content.source == "console" and chunk.written > (lifecycle.ended or 0)
    )
    return new_writer or lifecycle.state == "finished" or bool(resumed)


def is_launch_in_console(run: Run, text: ConsoleText) -> bool:
    """Judge a log that is all there is of a run. After a restart of the exporter it is read again, with its own time."""
    lifecycle = run.lifecycle
    if lifecycle.state not in ("finished", "failed") or lifecycle.ended is None:
        return False
    return text.written > lifecycle.ended + (
        0 if text.anew else run.timeout if lifecycle.failure else math.inf
    )


def is_next_job_in_console(run: Run, text: ConsoleText) -> bool:
    """Whether the log of a pushed run that is over has begun to show another training."""
    ended = run.lifecycle.ended
    if not (run.pushers and ended is not None and text.grown):
        return False
    return text.anew or (text.points is not None and text.written > ended + run.timeout)


def _may_be_alive(run: Run) -> bool:
    if run.lifecycle.over or run.resources.gone or (run.launcher and run.launcher.end):
        return False
    return any(each.end is None and each.reporting for each in run.pushers)


def _resumes(earlier: Run, steps: Sequence[int]) -> bool | None:
    """A training from scratch logs its first step after about one interval. A resume begins further on."""
    writer = earlier.primary
    if writer is None or writer.first_step is None:
        return False
    if len(steps) < 2:
        return None
    first, late = steps[0], steps[0] > (writer.first_step + (writer.step or math.inf)) / 2
    # Where steps come at uneven gaps, as in RL, two starts from scratch differ a little.
    return first > max(1, 1.5 * (steps[1] - first)) and (late or first > 2 * writer.first_step)
