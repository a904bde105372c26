"""A run's files, read as one job.

The best kind of source that holds the loss speaks for the run, and worse kinds add no points. Until a source
holds the loss, each adds the tags that no better one has. So one tag never shows the points of two kinds.
"""

import math
import os
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import NamedTuple

from trainmon.model.host import ProcessRef
from trainmon.model.logs import COPY_SECONDS, OUTPUT, SOURCES, LogChunk, RunLocation, Source
from trainmon.model.origin import Origin
from trainmon.model.point import Point, Series
from trainmon.model.run import Plan, Setting
from trainmon.model.tags import contenders, is_evaluation, words_of
from trainmon.monitor.options import Options
from trainmon.monitor.run.media_index import MediaIndex
from trainmon.monitor.run.scalars import Scalar
from trainmon.monitor.run.tracker import Tracker
from trainmon.monitor.run.writer import WriterMetrics

# Hugging Face writes these once, at the end. They are means over the whole run.
RUN_SUMMARY = ("train/train_loss", "train/train_samples_per_second")
RUN_SUMMARY_COMPANION = "train/train_runtime"
# DeepSpeed logs these against the samples seen, in place of the step.
SAMPLE_AXIS = "Train/Samples/"
# A file that has been still for longer than this is from an earlier launch.
COVERED_SECONDS = 3 * 3600.0


class LogFile(NamedTuple):
    file: str
    place: RunLocation


class Seen(NamedTuple):
    source: Source
    modified: float


@dataclass
class Reading:
    """What a chunk meant."""

    batch: dict[str, Series] = field(default_factory=dict)
    steps: Series | None = None  # This series gives the run's step.
    relaunched: bool = False
    finished: bool = False
    rivals: tuple[str, str] | None = None  # These two files are being written at once.
    covered: bool = False  # A better file has told the same.
    replaced: bool = False  # It has taken the place of a worse source, whose points it tells again.
    next_training: bool = False  # The same log begins again from scratch, as with a next fold.
    early: Series | None = None  # A covered console has these losses, which the better file may hold back.
    dropped: int = 0


def losses_in(chunk: LogChunk, options: Options) -> Series | None:
    """Return the series that is plainly the chunk's training loss."""
    by_tag = {each.tag: each for each in chunk.content.series}
    losses = {tag: each for tag in by_tag if (each := options.tags.candidate(tag)) and each.role == "loss"}
    tags = contenders(losses) if losses else []
    return by_tag[tags[0]] if len(tags) == 1 else None


class FileLog:
    def __init__(self, place: RunLocation, options: Options) -> None:
        self.place = place
        self.writer = WriterMetrics(options)
        self.plan = Plan()
        self.paths: dict[str, LogFile] = {}  # It shows the points of these logs.
        self.stale = False  # Its files are gone or unread, so it holds only what was last known.
        self.finished = False
        self.complete = False  # A console's counter has reached its end.
        self.tracker: Tracker | None = None
        self.origin: Origin | None = None  # This log gives the step.
        self.sources: set[Source] = set()  # The job has files of these kinds, whether or not they are shown.
        self.directory: str | None = None  # These two belong to the file that gives the step.
        self.process: ProcessRef | None = None
        self.raw: dict[tuple[str, str], Scalar] = {}  # Keyed by directory and tag, whoever wrote it.
        self.media = MediaIndex(options.max_tags)
        self._options = options
        self._seen: dict[str, Seen] = {}  # These are the logs in use.
        self._plan_time = 0.0
        self.step_tag: str | None = None
        self._owners: dict[str, str] = {}  # Each tag shows the points of one file.
        self._shared: set[str] = set()  # These files belong to jobs that overlapped.
        self._superseded: set[str] = set()

    def add(self, chunk: LogChunk, owner_gone: bool, settings: dict[str, Setting]) -> Reading:
        """With `owner_gone`, the job that is shown has been silent for long enough to be over. `settings` are its command's."""
        place, content = chunk.place, chunk.content
        if place.source and not self.place.source:
            self.place = place  # A run lives in its directory, even if its console came first.
        if chunk.path != OUTPUT:
            self.sources.add(content.source)
        if self.covers(chunk, owner_gone=owner_gone):
            return self._add_covered(chunk, settings)
        reading = Reading(finished=content.finished)
        if (shown := self.loss_log) and shown[1] != content.source and losses_in(chunk, self._options):
            # A worse source gets here only long after the better one's last point.
            reading.replaced, reading.relaunched = True, not self._outranks(chunk, shown[1])
            self._forget(shown[1])
        if self._begins_again(chunk):
            reading.next_training = True
            self.writer.begin_training()
        self._update_plan(chunk)
        self.writer.scalars.follow_plan(replace(self.plan, config=self.plan.config | settings))
        if content.series or content.plan:
            self._seen[chunk.path] = Seen(content.source, chunk.modified)
        self._record(chunk)
        for item in content.media:
            if self._options.tags.allows(name := place.tag_prefix + item.tag):
                reading.dropped += not self.media.add(name, item, chunk.path)
        last_step = content.step
        summary_here = any(series.tag == RUN_SUMMARY_COMPANION for series in content.series)
        for logged in content.series:
            tag = place.tag_prefix + logged.tag + place.tag_suffix
            series = logged if tag == logged.tag else replace(logged, tag=tag)
            admitted = self._admit(series, chunk, owner_gone, reading)
            if not admitted:
                continue
            summary = series.tag in RUN_SUMMARY and (
                summary_here or RUN_SUMMARY_COMPANION in self.writer.scalars.by_tag
            )
            reading.dropped += self.writer.scalars.add(admitted, has_role=not summary)
            if series.tag in self.writer.scalars.by_tag:
                reading.batch[series.tag] = admitted
                self._owners[series.tag] = chunk.path
            if summary:
                reading.finished, last_step = True, admitted.last.step
        self._follow(reading)
        if reading.steps:
            self.origin = Origin(
                content.source,
                "" if chunk.path == OUTPUT else chunk.file or chunk.path,
                content.unit or "step",
            )
            self.writer.fingerprint.unit = self.origin.unit
            self.directory, self.process = os.path.dirname(chunk.path), chunk.writer
            self.writer.stride = max(self.writer.stride, content.stride)
        if (reading.batch or chunk.path in self.paths) and chunk.path != OUTPUT:
            self.paths[chunk.path] = LogFile(chunk.file or chunk.path, place)
        self.finished = reading.finished or (self.finished and not reading.steps)
        # The loss is logged only at intervals, and the job may have gone further.
        if last_step is not None and self._owners.get(self.step_tag or "", chunk.path) == chunk.path:
            self.writer.move_to(chunk.time, last_step)
        if content.source == "console" or reading.relaunched:
            self.complete = content.complete
        if self.is_printed and chunk.path in self.paths:  # A bar moves more often than its loss does.
            self.writer.stride = content.stride
        return reading

    @property
    def last_point(self) -> Point | None:
        scalar = self.writer.scalars.by_tag.get(self.step_tag or "")
        return scalar.last if scalar else None

    @property
    def modified(self) -> float:
        """When the last of the logs in use was written."""
        return max((each.modified for each in self._seen.values()), default=math.inf)

    @property
    def is_printed(self) -> bool:
        return self.origin is not None and self.origin.source == "console"

    @property
    def loss_log(self) -> tuple[str, Source] | None:
        """Return the log that gives the loss, and its kind."""
        path = self._owners.get(self.writer.scalars.tag_of("loss") or "", "")
        return (path, self._seen[path].source) if path in self._seen else None

    def covers(self, chunk: LogChunk, *, owner_gone: bool = True) -> bool:
        """Whether the chunk is a copy of what another log of the same launch tells at least as well."""
        path, source = self.loss_log or (chunk.path, None)
        if path == chunk.path or source is None or self._outranks(chunk, source):
            return False
        later = chunk.modified - self._seen[path].modified
        if source != chunk.content.source:
            return later < COVERED_SECONDS
        # Logs with no clock cannot show two jobs that overlap, and each rank may have one.
        return not chunk.content.dated and (not owner_gone or later < COPY_SECONDS)

    def _outranks(self, chunk: LogChunk, source: Source) -> bool:
        own = chunk.content.source
        if {own, source} != {"console", "checkpoint"}:
            return SOURCES.index(own) < SOURCES.index(source)
        # A checkpoint has every digit, but the console is live and goes on after the last one.
        if own == "checkpoint":
            return bool(self.origin and self.origin.unit == "line")
        if chunk.content.unit == "line":
            return False
        return chunk.grown or (chunk.content.step or 0) > (self.writer.step or 0)

    def _begins_again(self, chunk: LogChunk) -> bool:
        last = self.last_point
        if not (last and chunk.content.source == "console" and self.loss_log == (chunk.path, "console")):
            return False
        steps = next((each.steps for each in chunk.content.series if each.tag == self.step_tag), None)
        return bool(steps and steps[0] < last.step and self.writer.is_from_scratch(steps[0]))

    def _forget(self, source: Source) -> None:
        former = {path for path, seen in self._seen.items() if seen.source == source}
        for tag in [tag for tag, path in self._owners.items() if path in former]:
            del self._owners[tag]
            if tag in self.writer.scalars.by_tag:
                self.writer.scalars.forget(tag)
        self.raw = {key: each for key, each in self.raw.items() if key[1] in self._owners}
        self.paths = {path: each for path, each in self.paths.items() if path not in former}
        self._seen = {path: seen for path, seen in self._seen.items() if path not in former}
        self.writer.change_source()
        self.step_tag = None
        if source == "console":
            self.plan = replace(self.plan, total_steps=None)

    def _add_covered(self, chunk: LogChunk, settings: dict[str, Setting]) -> Reading:
        """A coarse copy may still know the total or the end, unless it is of another launch."""
        step = max((series.steps[-1] for series in chunk.content.series), default=math.inf)
        behind = step < (self.writer.step or 0)
        # A console's total, or one in epochs, may count something other than the steps that are shown.
        other_unit = chunk.content.source == "console" or (behind and chunk.content.unit == "epoch")
        if plan := chunk.content.tracker and chunk.content.plan:  # So may a tracker's.
            self.plan = replace(self.plan, config=plan.config | self.plan.config)
        elif not (behind and self.finished) and not other_unit:
            self._update_plan(chunk)
        self.writer.scalars.follow_plan(replace(self.plan, config=self.plan.config | settings))
        recent = chunk.modified > self.modified - COPY_SECONDS
        finished = chunk.content.finished and recent and not behind and (chunk.grown or step < math.inf)
        self.finished |= finished
        if chunk.content.source != "console" or not recent:
            return Reading(finished=finished, covered=True)
        self.complete = chunk.content.complete or chunk.content.finished
        return Reading(finished=finished, covered=True, early=losses_in(chunk, self._options))

    def continue_from(self, earlier: "FileLog") -> None:
        self.writer.continue_from(earlier.writer)
        self.writer.scalars.continue_from(earlier.writer.scalars)
        self.paths = earlier.paths | self.paths
        self._superseded |= set(earlier._owners.values()) - set(self._owners.values())
        self.media.prepend(earlier.media)
        for key, scalar in earlier.raw.items():
            if key in self.raw:
                self.raw[key].count += scalar.count
            else:
                self.raw[key] = scalar

    def _record(self, chunk: LogChunk) -> None:
        for series in chunk.content.series:
            key = (chunk.place.dir, series.tag)
            if scalar := self.raw.get(key):
                scalar.count += len(series)
                if series.times[-1] >= scalar.last.time:
                    scalar.last = series.last
            elif len(self.raw) < self._options.max_tags:
                self.raw[key] = Scalar(series.last, len(series), series.times[0])

    def _update_plan(self, chunk: LogChunk) -> None:
        plan, time = chunk.content.plan, chunk.content.time or 0.0
        if plan is None:
            return
        if plan.score:
            self.plan = replace(self.plan, score=plan.score, mode=plan.mode)
        if plan.saved:
            self.plan = replace(self.plan, saved=plan.saved)
        if plan.config:  # A launch's own settings replace all that was known.
            if time >= self._plan_time or not self.plan.config:
                self.plan, self._plan_time = replace(plan, saved=self.plan.saved), time
        elif time >= self._plan_time or not (self.plan.total_steps or self.plan.total_epochs):
            self.plan = replace(self.plan, total_steps=plan.total_steps)

    def _admit(self, series: Series, chunk: LogChunk, owner_gone: bool, reading: Reading) -> Series | None:
        """Return the points to show. When two files hold a tag, one follows the other or they are two jobs."""
        file, owner = chunk.path, self._owners.get(series.tag, chunk.path)
        scalar = self.writer.scalars.by_tag.get(series.tag)
        if owner == file or scalar is None:
            return series
        if owner in self._seen and self._seen[owner].source != chunk.content.source:
            return None
        gives_step = series.tag == self.step_tag
        if gives_step and (series.times[0] < scalar.last.time or file in self._superseded):
            self._shared |= {owner, file}
            reading.rivals = (PurePosixPath(owner).name, PurePosixPath(file).name)
        if file in self._shared and owner in self._shared and not owner_gone:
            return None
        later = series.tail(bisect_right(series.times, scalar.last.time))
        if later and gives_step:
            reading.relaunched = True
            self._superseded = (self._superseded | {owner}) - {file}
        return later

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
        counted = samples_a_step and self.writer.scalars.tag_of("samples_total") is None
        if steps:
            self.writer.advance(steps.times, steps.steps)
            if counted and samples_a_step:
                self.writer.count("samples", steps.times, [step * samples_a_step for step in steps.steps])
        self.writer.follow_roles(reading.batch)

    def _choose_step_tag(self) -> str | None:
        """Tags count in different units (steps, epochs, samples), so one alone gives the step."""
        scalars = self.writer.scalars
        if loss := scalars.tag_of("loss") or scalars.tag_of("reward"):
            return loss
        counts = {tag: scalars.by_tag[tag].count for tag in scalars.contenders("loss") or scalars.by_tag}
        if counts and 2 * counts.get(self.step_tag or "", 0) >= max(counts.values()):
            return self.step_tag  # Tags that are logged in turn must not take turns at it.
        return max(counts, key=lambda tag: (not is_evaluation(tag), counts[tag]), default=None)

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
