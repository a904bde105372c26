"""Turns pieces of log files into points and events."""

import math
from collections.abc import Mapping
from dataclasses import replace

from trainmon.model.logs import LogChunk
from trainmon.model.point import Series
from trainmon.model.tags import is_evaluation
from trainmon.monitor.ingest.pace import judge_pace
from trainmon.monitor.ingest.trackers import ingest_tracker
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.detectors import Clock
from trainmon.monitor.run.file_log import FileLog, Reading
from trainmon.monitor.run.identity import is_retry_in_files
from trainmon.monitor.run.lifecycle import Progress
from trainmon.monitor.run.replay import Replay
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.watchdog import check_timeouts


def ingest_chunk(run: Run, chunk: LogChunk, now: float, *, copied: bool = False) -> int:
    """Return how many points were dropped. With `copied`, the file begins as another run's does."""
    content = chunk.content
    is_replay = run.replay or (content.anew and run.files_read_until)
    if not content.trainings or is_replay:
        return _ingest(run, chunk, now, copied=copied)
    parts = [replace(each, anew=content.anew and not index) for index, each in enumerate(content.trainings)]
    return sum(_ingest(run, replace(chunk, content=each), now, copied=copied) for each in parts)


def _ingest(run: Run, chunk: LogChunk, now: float, *, copied: bool) -> int:
    lifecycle, files = run.lifecycle, _open_files(run, chunk)
    step_before = files.writer.step
    had_steps = step_before is not None
    shown = files.writer.scalars.last("loss")
    reading = files.add(
        chunk,
        owner_gone=not shown or now - chunk.our_time(shown.time) > run.timeout,
        settings=run.about.config,
    )
    if (reading.replaced or reading.next_training) and not run.ranks:
        run.free_detectors()
    if reading.next_training and (run.launcher or chunk.content.staged):
        lifecycle.findings.keep_critical()
    known, new = run.replay.split(chunk, reading.batch) if run.replay else ({}, reading.batch)
    news = bool(new) or not (run.replay and (known or chunk.time <= run.replay.until))
    if not reading.covered:
        run.files_read_until = max(run.files_read_until, chunk.time)
    if reading.steps and chunk.content.timed:
        lifecycle.begin(chunk.our_time(reading.steps.times[0]))
    steps = new.get(files.step_tag or "")
    if run.replay and steps and not had_steps and files.step_tag not in known:
        reading.relaunched = True  # The files that were known have been replaced.
    if reading.relaunched and files.step_tag in known and not run.ranks:
        run.detectors.restart()  # That attempt was counted when the file was first read.
    elif steps and is_retry_in_files(run, chunk, steps, new_writer=reading.relaunched):
        run.retire_ranks()
        run.retire_launcher()
        run.relaunch(chunk.our_time(steps.times[0]))
    if news and not run.ranks:
        _follow(run, chunk, reading, new, now, moved=files.writer.step != step_before)
    # A file with no times of its own may be a fresh copy of an old one, until it is seen to grow.
    if news and (steps or reading.finished) and (chunk.grown or (chunk.content.dated and not copied)):
        lifecycle.note_activity(chunk.written)
    until = run.replay.until if run.replay else 0.0
    run.detectors.add_histograms((each for each in chunk.content.media if each.time <= until), None)
    run.detectors.add_histograms((each for each in chunk.content.media if each.time > until), chunk.our_time)
    _detect(run, files, chunk, known, None)
    _detect(run, files, chunk, new, chunk.our_time)
    if reading.early and chunk.grown and not run.ranks and not lifecycle.over:
        _follow_console(run, reading.early, chunk, now)
    if new and not lifecycle.alertable and files.writer.logged_wait.share is not None:
        judge_pace(run, chunk.written)  # A live run is judged as time passes.
    if news and reading.finished and not run.pushers:
        run.finish(chunk.our_time(chunk.content.time or chunk.written))
    if chunk.content.tracker:
        ingest_tracker(run, files, chunk, now, live=news and (chunk.grown or not copied))
    return reading.dropped


def on_caught_up(run: Run, now: float) -> None:
    if run.files and not run.files.stale:
        run.caught_up, run.replay = True, None
        check_timeouts(run, 0, now)
        if run.lifecycle.ended is not None and now - run.lifecycle.ended > run.options.keep_ended:
            run.free_detectors()  # A directory may hold thousands of old runs.


def on_files_gone(run: Run, now: float) -> None:
    """The run is hidden and nothing is concluded, since a directory may come back."""
    if run.files:
        run.files.stale, run.kept_since, run.caught_up = True, now, bool(run.pushers)
        run.read.clear()


def _open_files(run: Run, chunk: LogChunk) -> FileLog:
    """A stale or rewritten log is read again from its start, and what was known of it is a replay."""
    rewritten = chunk.content.anew and run.files and run.files.paths.keys() == {chunk.path}
    if run.files and not (run.files.stale or rewritten):
        return run.files
    stale, run.files = run.files, FileLog(chunk.place, run.options)
    if run.files_read_until:
        run.replay = Replay(run.files_read_until, stale.last_point if stale else None)
    if stale:
        run.files.writer.continue_from(stale.writer, counters=False)
        if not run.ranks:
            run.free_detectors()
    return run.files


def _follow(
    run: Run, chunk: LogChunk, reading: Reading, new: Mapping[str, Series], now: float, *, moved: bool
) -> None:
    lifecycle = run.lifecycle
    if lifecycle.over and (run.launcher or lifecycle.status != "ended"):
        return
    if steps := new.get(reading.steps.tag) if reading.steps else None:
        run.detectors.add_writers(reading.rivals, run.step, chunk.written)
        if chunk.content.source != "console":  # Its gaps are those between any new output.
            lifecycle.timeout().add(steps.times)
        if chunk.content.pace:
            lifecycle.timeout().allow(steps.times[-1], chunk.content.pace)
        lifecycle.switch_activity(chunk.our_time(steps.times[0]), "training")
        run.consoles.discard_errors_before(chunk.our_time(steps.times[-1]) - ERROR_SLACK)
        if lifecycle.alertable and lifecycle.state == "running":  # This writer holds points back for so long.
            lifecycle.timeout().allow(steps.times[-1], lifecycle.seconds_since_progress)
    elif reading.rivals:
        run.detectors.add_writers(reading.rivals, run.step, chunk.written)
    # Other tags may come from a thread that goes on while training hangs.
    if steps or (chunk.grown and moved) or (any(map(is_evaluation, new)) and not lifecycle.over):
        lifecycle.switch_activity(chunk.written, "training")
        lifecycle.time_spent.note_step(run.step, run.detectors.data_wait.share)
        lifecycle.apply(Progress(chunk.written, now))
    elif lifecycle.last_progress is None:
        lifecycle.set_silence(max(0.0, now - chunk.written))


def _follow_console(run: Run, losses: Series, chunk: LogChunk, now: float) -> None:
    """The file that is shown may be flushed seldom. Meanwhile the console shows that the job lives, and any NaN."""
    run.lifecycle.note_activity(chunk.written)
    run.lifecycle.apply(Progress(chunk.written, now))
    if not math.isfinite(losses.values[-1]):
        run.detectors.add_early_losses(losses, chunk.our_time)


def _detect(run: Run, files: FileLog, chunk: LogChunk, batch: Mapping[str, Series], clock: Clock) -> None:
    if not run.pushes_loss:
        run.detectors.add_points(files.writer.scalars, batch, clock)
    if (steps := batch.get(files.step_tag or "")) and not run.ranks and chunk.content.timed:
        run.detectors.add_steps(steps.steps, steps.times, clock)
