"""Which run a piece of a log belongs to: the last that had begun at its place when it was written."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from trainmon.model.logs import SOURCES, LogChunk, NextTraining, NextTrial, RunLocation
from trainmon.model.push_protocol import Push
from trainmon.monitor.registry import Registry, new_id
from trainmon.monitor.routing.launches import has_result, have_other_settings, relation
from trainmon.monitor.routing.log_matching import LogMatcher
from trainmon.monitor.run.log import Log
from trainmon.monitor.run.log_choice import SAME_LAUNCH_SECONDS
from trainmon.monitor.run.output import ERROR_SLACK
from trainmon.monitor.run.replay import Replay
from trainmon.monitor.run.run import CERTAIN, Attachment, Reason, Run, is_same_path
from trainmon.monitor.run.verdict import evidence_of, judge
from trainmon.sources.host.processes import is_running


class LogRouter:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.matcher = LogMatcher(registry)
        self._run_paths: dict[str, set[str]] = {}  # Keyed by the name that each would like.
        # Each file's first point has the run path at which it was first seen.
        self._first_points: dict[tuple[str, str], str] = {}
        self._copies: set[str] = set()
        self._begun: set[str] = set()  # These files have had a point, which may come long after their start.

    def run_for(self, chunk: LogChunk, now: float) -> Run | None:
        """Return None for a console that holds no metrics and is no run's, and for an earlier run's part of a file."""
        is_console, name = chunk.content.source == "console", self._name_of(chunk.location)
        run = self._registry.owner(chunk.location.run_path, chunk.job_time, chunk.path, chunk.user)
        if run is None:
            return self._run_for_console(chunk) if is_console else self._run_for_directory(chunk, name)
        log = run.log_of(chunk)
        if log and log.stale and chunk.part < log.first_part and not chunk.at_end:
            return None
        is_other = bool(log and self._close_training(run, log, chunk))
        if is_console and (run.pushers or chunk.location.run_path != next(iter(run.run_paths))):
            if not (is_other or _leaves(run, log, chunk)):
                return run
            self._registry.detach(run, chunk.location.run_path)
            return self.run_for(chunk, now)
        return self._follow_launch(run, log, chunk, is_other=is_other)

    def _run_for_directory(self, chunk: LogChunk, name: str) -> Run:
        """A pushed run `exp1` that names no directory may well write into `logs/exp1`."""
        registry, name = self._registry, self._registry.name_for(name, chunk.user)
        holder = registry.runs.get(name)
        pids = (
            {each.details.process.pid for each in holder.pushers if each.details.process} if holder else set()
        )
        # The histories of release 0.1.0 know a run's directory only by its name.
        may_be_its = holder and (holder.pushers or (holder.read_until and not holder.shown))
        if holder and may_be_its and holder.location is None and holder.since <= chunk.job_time:
            is_its = chunk.writer and chunk.writer.pid in pids
            registry.attach(
                holder, chunk.location.run_path, Attachment("process" if is_its else "place", holder.since)
            )
            return holder
        if holder and not (holder.location or holder.pushers or holder.earlier_ranks) and holder.logs:
            registry.rename(holder, holder.logs[0].location.long_name)  # `out.log` gives way to `out/`.
        return self.matcher.create(chunk.location, name, chunk.time)

    def _run_for_console(self, chunk: LogChunk) -> Run | None:
        """With metrics it begins as a run of its own, until there is a reason to attach it."""
        if (
            chunk.content.step is None
            and (found := self.matcher.owner_of_text(chunk))
            and found[0].may_have(chunk.user)
        ):
            self._registry.attach(found[0], chunk.location.run_path, Attachment(found[1], found[0].since))
            return found[0]
        if chunk.content.step is None and not chunk.named:
            return None
        return self.matcher.create(
            chunk.location, self._registry.name_for(chunk.location.run, chunk.user), chunk.time
        )

    def _close_training(self, run: Run, log: Log, chunk: LogChunk) -> bool:
        """If a console goes on after a crash or under another process, judge the training before. Return whether so."""
        content, before = chunk.content, set(log.writers.programs if log.writers else ())
        if (log.replay and chunk.part <= log.replay.part) or run.pushers:
            return False
        # A resume need not take the steps back. With no new program, these are the last lines of the one before.
        has_new_lines = content.series and chunk.writers and chunk.writers.programs
        is_resumed = (
            has_new_lines and run.resources.gone and run.resources.seconds_gone >= run.options.interval
        )
        if not (content.restart or ((content.rewritten or is_resumed) and not run.lifecycle.over)):
            return False
        is_gone = before and chunk.writers and before.isdisjoint(chunk.writers.programs)
        if content.rewritten:  # The next process may not be there yet.
            is_gone = before and not any(map(is_running, before))
        crash = log.output.crash()
        if not (is_gone or (crash and content.restart)):
            return False
        if chunk.grown:
            run.lifecycle.note_activity(chunk.written)
        seen = evidence_of(run, "gone" if run.resources.gone else "left", output_is_final=True)
        judge(run, chunk.written, replace(seen, error=crash or seen.error))
        return True

    def _follow_launch(self, run: Run, log: Log | None, chunk: LogChunk, *, is_other: bool) -> Run:
        """Return the run's successor, if the chunk shows that another job has begun in its log."""
        config, lifecycle = chunk.content.plan and chunk.content.plan.config, run.lifecycle
        if config and chunk.content.rewritten and not run.pushers and run.step is not None:
            is_other |= have_other_settings(run.plan.config, config)
        if isinstance(chunk.content.restart, NextTraining) and not (is_other or lifecycle.over):
            return run
        # Nothing tells a retry that is appended to a log from the next job of a loop.
        is_trial = isinstance(chunk.content.restart, NextTrial)
        is_other |= is_trial or bool(chunk.content.restart and lifecycle.failure)
        steps = _opening_steps(run, log, chunk) if is_other or has_result(run) else None
        if steps is None and _is_launch_without_points(run, chunk):
            steps = ()
        if steps is None:
            return run
        if (found := relation(run, steps, is_other=is_other)) == "attempt":
            if chunk.content.source == "console" and not steps:
                run.relaunch(chunk.written)
            return run
        if not (run.pushers or lifecycle.over) and (is_trial or has_result(run)):
            judge(
                run, lifecycle.last_progress or chunk.written, evidence_of(run, "left", output_is_final=True)
            )
        run_path = chunk.location.run_path
        since = min(chunk.time, math.nextafter(max(run.read_until, run.since), math.inf))
        run_id = new_id(run_path, chunk.time, chunk.part, run.id)
        later = self._registry.succeed(run, run_id, since, undecided=found is None)
        self._registry.attach(later, run_path, Attachment("place", since), after=run)
        if is_trial:
            later.sweeps = run.sweeps = run.sweeps or [run.id]
        return later

    def claim(self, run: Run, push: Push, now: float) -> None:
        """A job names its logs. A run that was made of them so far gives them up."""
        registry = self._registry
        named: list[tuple[str, Reason]] = [(each, "declared") for each in push.log_dirs]
        for run_path, reason in [*named, *((each, "place") for each in push.nearby_dirs)]:
            known = run.run_paths.get(run_path)
            if known and (known.reason in CERTAIN or reason not in CERTAIN):
                continue
            since = push.own_since.get(run_path, push.started)
            registry.attach(run, run_path, Attachment(reason, known.since if known else since))
            for other in registry.runs_in(run_path):
                is_first = other is not run and is_same_path(run_path, next(iter(other.run_paths)))
                # A sweep's earlier trial has lost its launcher, and shares the command's output.
                is_free = not (other.pushers or other.earlier_ranks or other.command)
                is_own = is_first and is_free and run.may_have(other.user, reason)
                if is_own and _is_launched_by(other, push, since):
                    registry.move_logs(other, run, now, reason)

    def claim_earlier(self, run: Run, push: Push, now: float) -> None:
        """The trainer's earlier trainings are trials of its sweep. If it has exited with 0, they have all returned."""
        earlier = {
            other: is_certain
            for run_path, is_certain in push.earlier_trainings.items()
            for other in self._registry.runs_in(run_path)[:1]
            if other is not run and run.may_have(other.user, "declared" if is_certain else "place")
        }
        has_returned = push.end and push.end.outcome == "finished" and not push.end.unknown
        for other in (each for each in earlier if not each.pushers):
            if not other.command:  # It was over before it was found, and so has its directory's name.
                self._registry.rename(other, self._registry.free_name(run.name))
            other.sweeps, other.command = run.sweeps, run.command
            other.lifecycle.alertable = True  # It has trained under our eyes, even if no look saw it grow.
            is_open = other.lifecycle.state not in ("finished", "failed")  # Silence may have ended it.
            if is_open and push.end and not push.end.is_followed:
                seen = evidence_of(other, "left", output_is_final=True)
                seen = replace(
                    seen, exit_status=0 if has_returned and earlier[other] else None, indirect=True
                )
                judge(other, other.lifecycle.last_progress or now, seen)
        # The run that began with the command has the first training that was seen, which need not be the first.
        for before, after in pairwise(each.lifecycle for each in (*earlier, run)):
            if before.began and after.began and after.began < before.began:
                after.began = math.nextafter(max(before.began, before.last_progress or 0), math.inf)

    def is_copy(self, chunk: LogChunk) -> bool:
        """Whether the chunk's file begins with the very point that a file in another directory does."""
        series = chunk.content.series
        if chunk.content.rewritten:
            self._begun.discard(chunk.path)
        if series and chunk.path not in self._begun and chunk.content.clock == "absolute":
            self._begun.add(chunk.path)
            first, run_path = (series[0].tag, repr(series[0].head(1).last)), chunk.location.run_path
            if self._first_points.setdefault(first, run_path) != run_path:
                self._copies.add(chunk.path)
        return chunk.path in self._copies

    def _name_of(self, location: RunLocation) -> str:
        """When a second watched directory has a run of the same name, both take their long names."""
        if not location.source:
            return location.run
        run_paths = self._run_paths.setdefault(location.run, set())
        if location.run_path not in run_paths:
            run_paths.add(location.run_path)
            run = self._registry.runs.get(location.run)
            if (
                len(run_paths) == 2
                and run
                and run.location
                and run.location.run_path != location.run_path
                and not run.pushers
            ):
                self._registry.rename(run, run.location.long_name)
        return location.long_name if len(run_paths) > 1 else location.run


def _is_launched_by(run: Run, push: Push, since: float) -> bool:
    """Whether a run that was made of files is the pusher's job. An earlier job may have written there."""
    launched = max([run.lifecycle.began or math.inf, *run.lifecycle.relaunches])
    if push.launcher:
        return launched >= since
    # A client may start long after its trainer's first points.
    pids = {log.process.pid for log in run.logs if log.process}
    is_writer = push.process.pid in pids if pids and push.process else not run.lifecycle.over
    return is_writer or launched >= since


def _opening_steps(run: Run, log: Log | None, chunk: LogChunk) -> Sequence[int] | None:
    """If the chunk shows a launch in a run's log, return its first steps, if any.

    A launch shows in settings, in new steps, or in a known tag that begins again. A last evaluation does none of these.
    """
    location, content, shown = chunk.location, chunk.content, run.shown
    if content.tracker:  # Its run path is its ID, so a further file there is a resume.
        return None
    if shown and shown.has_loss and log is not shown and not shown.stale:
        is_worse = SOURCES.index(content.source) > SOURCES.index(shown.source)
        if is_worse and chunk.modified - shown.modified < SAME_LAUNCH_SECONDS:
            return None  # It repeats what the better log tells.
    writer = known.writer if (known := log or shown) else run.primary
    last_points = {tag: each.last for tag, each in writer.scalars.by_tag.items()} if writer else {}
    step_tag = (log.step_tag if log else None) or (writer and writer.scalars.tag_of("loss")) or ""
    # A Trainer's files may follow its own report of the end by as long as a save takes.
    lateness = ERROR_SLACK if content.clock == "absolute" else run.timeout
    until = max(run.read_until, (run.lifecycle.ended or math.inf) + lateness if run.pushers else 0)
    replay = (log and log.replay) or Replay(until, last_points.get(step_tag), log.part if log else 0)
    by_tag = {location.tag_prefix + each.tag + location.tag_suffix: each for each in content.series}
    is_next = content.restart and log and chunk.part > replay.part and not run.pushers
    if not is_next and (chunk.time <= until or any(replay.known(chunk, each) for each in by_tag.values())):
        return None
    if steps := by_tag.get(step_tag):
        # Some tables count the steps of each epoch again, so only after an end is that a launch in the same file.
        certain = run.lifecycle.over or content.source == "console"
        went_back = replay.last and steps.steps[0] < replay.last.step and certain
        return [*dict.fromkeys(steps.steps[:100])][:2] if content.rewritten or went_back else None
    begins_again = any(
        tag in last_points and each.steps[0] < last_points[tag].step for tag, each in by_tag.items()
    )
    has_settings = content.plan and content.plan.config
    return () if has_settings or is_next or (begins_again and content.rewritten) else None


def _is_launch_without_points(run: Run, chunk: LogChunk) -> bool:
    """A console that is all there is of a run was written again."""
    lifecycle, content = run.lifecycle, chunk.content
    if content.source != "console" or content.series or not lifecycle.over:
        return False
    return content.rewritten and chunk.at_end and chunk.written >= (lifecycle.ended or 0)


def _leaves(run: Run, log: Log | None, chunk: LogChunk) -> bool:
    """Whether a console that is attached to a run has begun to show another training."""
    ended = run.lifecycle.ended
    if log is None or log.stale or log.replay:
        return False
    if chunk.content.rewritten:
        return ended is not None or not run.pushers
    return ended is not None and bool(
        chunk.content.restart or (chunk.content.series and chunk.written > ended + run.timeout)
    )
