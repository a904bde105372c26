"""One log of a run: a directory's files of one kind, a console, or a tracker's file."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import sub
from pathlib import PurePosixPath
from typing import NamedTuple

from trainmon.model.host import ProcessRef, Writers
from trainmon.model.logs import OUTPUT, EndProof, Exited, LogChunk, RunLocation, Source
from trainmon.model.origin import Origin
from trainmon.model.point import Point, Series
from trainmon.model.run import TRIAL_TAGS, Plan
from trainmon.model.tags import is_evaluation, words_of
from trainmon.monitor.run.media_index import MediaIndex
from trainmon.monitor.run.output import Output
from trainmon.monitor.run.replay import Replay
from trainmon.monitor.run.scalars import Scalar
from trainmon.monitor.run.writer import RUNTIME, WriterMetrics
from trainmon.sources.host.processes import is_running

# Hugging Face writes these once, at the end. They are means over the whole run.
RUN_SUMMARY = ("train/train_loss", "train/train_samples_per_second")
# DeepSpeed logs these against the samples seen, in place of the step.
SAMPLE_AXIS = "Train/Samples/"


class LogFile(NamedTuple):
    file: str
    location: RunLocation


@dataclass
class Reading:
    """What a chunk meant."""

    batch: dict[str, Series] = field(default_factory=dict)
    steps: Series | None = None  # This series gives the log's step.
    is_first: bool = False  # The log had no step before.
    moved: bool = False  # The step has changed, with or without a point.
    relaunched: bool = False  # Another file has taken over.
    overlapping: tuple[str, str] | None = None  # These two files are being written at once.
    next_training: bool = False  # The same log begins again from scratch, as with a next fold.
    dropped: int = 0


@dataclass
class Tracker:
    """What a tracker's file says of a job's life. Its writer flushes late, so only its records can show a hang."""

    holds_back: bool = False
    # These two are on the writer's clock. System statistics go on while the process lives.
    last_record: float = 0.0
    last_progress: float | None = None
    seconds_quiet: float = 0.0  # The file has not grown for so long.
    widest_gap: int = 1  # So many steps have lain between two points.
    last_step: int | None = None
    exit: Exited | None = None

    def note_steps(self, steps: Sequence[int]) -> None:
        known = [*steps] if self.last_step is None else [self.last_step, *steps]
        self.widest_gap, self.last_step = max([self.widest_gap, *map(sub, known[1:], known)]), steps[-1]

    @property
    def seconds_stuck(self) -> float:
        """For so long, the process is known to have lived without progress."""
        return self.last_record - (self.last_progress or self.last_record)


@dataclass(eq=False)
class Log:
    """The history stores its fields. All else is learnt again from its files."""

    location: RunLocation
    source: Source
    writer: WriterMetrics
    output: Output = field(default_factory=Output)  # Only a console has any.
    plan: Plan = field(default_factory=Plan)
    step_tag: str | None = None
    paths: dict[str, LogFile] = field(default_factory=dict)  # Its points come from these.
    origin: Origin | None = None
    modified: float = 0.0
    grown: bool = False  # It was seen to grow.
    first_part: int = 0  # What lies before so many restarts in its file is an earlier run's.
    part: int = 0
    end: EndProof | None = None

    def __post_init__(self) -> None:
        self.stale = False  # Its files are gone or unread, so it holds only what was last known.
        self.replay: Replay | None = None
        self.tracker: Tracker | None = None
        self.began: float | None = None  # Its first point was written then, on our clock.
        self.directory: str | None = None  # These two belong to the file that gives the step.
        self.process: ProcessRef | None = None
        self.writers: Writers | None = None
        self.read: dict[str, float] = {}  # Each file had been modified at that time when it was read.
        self.raw: dict[tuple[str, str], Scalar] = {}  # Keyed by directory and tag, whoever wrote it.
        self.media = MediaIndex(self.writer.options.max_tags)
        self._plan_time = 0.0
        self._owners: dict[str, str] = {}  # Each tag shows the points of one file.
        self._shared: set[str] = set()  # These files belong to jobs that overlapped.
        self._superseded: set[str] = set()

    @property
    def run_path(self) -> str:
        return self.location.run_path

    @property
    def has_loss(self) -> bool:
        return self.writer.scalars.tag_of("loss") is not None

    @property
    def last_point(self) -> Point | None:
        scalar = self.writer.scalars.by_tag.get(self.step_tag or "")
        return scalar.last if scalar else None

    def add(self, chunk: LogChunk, *, owner_gone: bool) -> Reading:
        """With `owner_gone`, the file whose points are shown has long been silent, so another may take over."""
        location, content, writer, reading = chunk.location, chunk.content, self.writer, Reading()
        step_before, self.part = writer.step, chunk.part
        self.modified, self.grown = max(self.modified, chunk.modified), self.grown or chunk.grown
        if chunk.path != OUTPUT:
            self.read[chunk.file or chunk.path] = chunk.modified
        if self._begins_again(chunk):
            reading.next_training = True
            writer.begin_training()
        self._record(chunk)
        for item in content.media:
            if writer.options.tags.allows(name := location.tag_prefix + item.tag):
                reading.dropped += not self.media.add(name, item, chunk.path)
        last_step, end = content.step, content.end
        has_summary = RUNTIME in writer.scalars.by_tag or any(each.tag == RUNTIME for each in content.series)
        for logged in content.series:
            tag = location.tag_prefix + logged.tag + location.tag_suffix
            series = logged if tag == logged.tag else replace(logged, tag=tag)
            if not (admitted := self._admit(series, chunk, owner_gone, reading)):
                continue
            is_summary = has_summary and tag in RUN_SUMMARY
            reading.dropped += writer.scalars.add(admitted, has_role=not is_summary)
            if tag in writer.scalars.by_tag:
                reading.batch[tag], self._owners[tag] = admitted, chunk.path
            if is_summary:
                end, last_step = "said", admitted.last.step
        writer.sample.unit = content.unit or writer.sample.unit
        self._follow(reading)
        if reading.steps:
            file = "" if chunk.path == OUTPUT else chunk.file or chunk.path
            self.origin = Origin(
                self.source, os.fsencode(file).decode(errors="replace"), content.unit or "step"
            )
            self.directory, self.process = os.path.dirname(chunk.path), chunk.writer
            self.began = self.began or chunk.written
            writer.stride = max(writer.stride, content.stride)
        if (reading.batch or chunk.path in self.paths) and chunk.path != OUTPUT:
            self.paths[chunk.path] = LogFile(chunk.file or chunk.path, location)
        # The loss is logged only at intervals, and the job may have gone further.
        if last_step is not None and self._owners.get(self.step_tag or "", chunk.path) == chunk.path:
            writer.move_to(chunk.time, last_step)
        reading.is_first, reading.moved = step_before is None, writer.step != step_before
        self.end = end or (None if reading.steps or reading.moved else self.end)
        if self.source == "console" and content.step is not None:
            # A console says its end again each time, and a bar moves more often than its loss does.
            self.end, writer.stride = end, content.stride
        if content.tracker:
            self._follow_tracker(chunk, content.tracker.holds_back)
        return reading

    def update_plan(self, chunk: LogChunk) -> None:
        plan, time = chunk.content.plan, chunk.content.time or 0.0
        if added := chunk.content.settings | (plan.saved if plan else {}):
            self.plan = replace(self.plan, saved=self.plan.saved | added)
        if plan is None:
            return
        if plan.score:
            self.plan = replace(self.plan, score=plan.score, mode=plan.mode)
        if plan.config:  # A launch's own settings replace all that was known.
            if time >= self._plan_time or not self.plan.config:
                self.plan, self._plan_time = replace(plan, saved=self.plan.saved), time
        elif time >= self._plan_time or not (self.plan.total_steps or self.plan.total_epochs):
            self.plan = replace(self.plan, total_steps=plan.total_steps)

    def _begins_again(self, chunk: LogChunk) -> bool:
        if not (self.source == "console" and (last := self.last_point)):
            return False
        steps = next((each.steps for each in chunk.content.series if each.tag == self.step_tag), None)
        return bool(steps and steps[0] < last.step and self.writer.is_from_scratch(steps[0]))

    def _record(self, chunk: LogChunk) -> None:
        for series in chunk.content.series:
            key = (chunk.location.dir, series.tag)
            if scalar := self.raw.get(key):
                scalar.count += len(series)
                if series.times[-1] >= scalar.last.time:
                    scalar.last = series.last
            elif len(self.raw) < self.writer.options.max_tags:
                self.raw[key] = Scalar(series.last, len(series), series.times[0])

    def _admit(self, series: Series, chunk: LogChunk, owner_gone: bool, reading: Reading) -> Series | None:
        """Return the points to show. When two files hold a tag, one follows the other or they are two jobs."""
        file = chunk.path
        owner, scalar = self._owners.get(series.tag, file), self.writer.scalars.by_tag.get(series.tag)
        if owner == file or scalar is None:
            return series
        if self.source == "table" and not owner_gone:
            return None  # Tables have no clock that could show two jobs, and each rank may keep one.
        gives_step = series.tag == self.step_tag
        is_beside = series.times[0] < scalar.last.time or file in self._superseded
        if gives_step and (is_beside or (not owner_gone and self._has_other_live_writer(chunk))):
            self._shared |= {owner, file}
            reading.overlapping = (PurePosixPath(owner).name, PurePosixPath(file).name)
        if file in self._shared and owner in self._shared and not owner_gone:
            return None
        later = series.tail(bisect_right(series.times, scalar.last.time))
        if later and gives_step:
            reading.relaunched = True
            self._superseded = (self._superseded | {owner}) - {file}
        return later

    def _has_other_live_writer(self, chunk: LogChunk) -> bool:
        own, other = chunk.writer, self.process
        return bool(own and other and own.pid != other.pid and is_running(other))

    def _follow(self, reading: Reading) -> None:
        step_tag = self._choose_step_tag()
        if reading.relaunched or step_tag != self.step_tag:
            self.writer.restart(relaunched=reading.relaunched)
        if step_tag != self.step_tag and is_evaluation(self.step_tag or "") and not self._superseded:
            # An evaluation came before the training.
            self.writer.first_step, self.writer.opening_steps = None, []
        self.step_tag = step_tag
        reading.steps = steps = reading.batch.get(step_tag or "")
        samples_a_step = 1 if (step_tag or "").startswith(SAMPLE_AXIS) else self.plan.global_batch
        if steps:
            self.writer.advance(steps.times, steps.steps)
            if samples_a_step and self.writer.scalars.tag_of("samples_total") is None:
                self.writer.count("samples", steps.times, [step * samples_a_step for step in steps.steps])
        self.writer.follow_roles(reading.batch)

    def _choose_step_tag(self) -> str | None:
        """Tags count in different units (steps, epochs, samples), so one alone gives the step."""
        scalars = self.writer.scalars
        if loss := scalars.tag_of("loss") or scalars.tag_of("reward"):
            return loss
        tags = (tag for tag in scalars.by_tag if tag not in TRIAL_TAGS)  # These have no step.
        counts = {tag: scalars.by_tag[tag].count for tag in scalars.contenders("loss") or tags}
        if counts and 2 * counts.get(self.step_tag or "", 0) >= max(counts.values()):
            return self.step_tag  # Tags that are logged in turn must not take turns at it.
        return max(counts, key=lambda tag: (not is_evaluation(tag), counts[tag]), default=None)

    def _follow_tracker(self, chunk: LogChunk, holds_back: bool) -> None:
        if self.tracker is None or chunk.content.rewritten:
            self.tracker = Tracker()
        tracker = self.tracker
        tracker.holds_back, tracker.last_record = holds_back, chunk.time
        tracker.exit = next((each for each in chunk.content.events if isinstance(each, Exited)), None)
        for series in chunk.content.series:
            if series.tag == self.step_tag or is_evaluation(series.tag):
                tracker.last_progress = max(tracker.last_progress or 0, series.times[-1])
            if series.tag == self.step_tag:
                tracker.note_steps(series.steps)

    def values(self, plan: Plan, *, moving: bool) -> dict[str, float]:
        values = self.writer.values(plan, moving=moving)
        if (self.step_tag or "").startswith(SAMPLE_AXIS):
            values.pop("steps_per_second", None)
        if "epoch" not in values and (epoch := self._epoch_from_steps()) is not None:
            values["epoch"] = epoch
        return values

    def _epoch_from_steps(self) -> int | None:
        """Keras and VisualDL log `epoch_loss` with the epoch as its step."""
        for tag, scalar in self.writer.scalars.by_tag.items():
            if (
                "epoch" in tag
                and {"epoch", "loss"} <= set(words_of(tag))
                and scalar.last.step <= scalar.count
            ):
                return scalar.last.step
        return None
