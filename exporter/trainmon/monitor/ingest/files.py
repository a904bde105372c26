"""Turns what a log has brought into progress, findings and evidence."""

import math
from collections.abc import Mapping
from dataclasses import replace

from trainmon.model.logs import OUTPUT, SOURCES, LogChunk, NextTraining
from trainmon.model.point import Series
from trainmon.model.tags import is_evaluation
from trainmon.monitor.ingest.readings import judge_pace
from trainmon.monitor.run.detectors import Clock
from trainmon.monitor.run.lifecycle import Progress
from trainmon.monitor.run.log import Log, Reading
from trainmon.monitor.run.output import ERROR_SLACK
from trainmon.monitor.run.replay import Replay
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.scalars import Scalars
from trainmon.monitor.run.verdict import judge
from trainmon.monitor.run.watchdog import check_timeouts
from trainmon.monitor.run.writer import WriterMetrics


def ingest_chunk(run: Run, chunk: LogChunk, now: float) -> None:
    follow_chunk(run, *read_chunk(run, chunk, now), chunk, now)


def read_chunk(run: Run, chunk: LogChunk, now: float) -> tuple[Log, Reading]:
    """Add the chunk to its log. It changes no verdict and no finding, since it may show that the log is another's."""
    log = _open_log(run, chunk)
    before = run.shown
    log.update_plan(chunk)
    if chunk.content.plan or not log.step_tag:
        run.choose_logs()
        run.follow_plan()
    last = log.writer.scalars.last("loss")
    reading = log.add(chunk, owner_gone=not last or now - chunk.our_time(last.time) > run.timeout)
    run.choose_logs()
    known = log.writers.programs if log.writers else ()
    # Another process may only just have followed the one whose last lines these are.
    if chunk.writers and (
        chunk.content.restart or not known or not set(known).isdisjoint(chunk.writers.programs)
    ):
        log.writers = chunk.writers
        # The earlier programs stay listed, since an exit among them is still to be judged.
        if chunk.writers.programs != known and not chunk.content.restart:
            log.writers = chunk.writers._replace(
                programs=tuple(dict.fromkeys(known + chunk.writers.programs))
            )
    if before and before.has_loss and run.shown is log and log is not before:
        # A log that is no better is shown only long after the other's last point.
        reading.relaunched |= (
            SOURCES.index(log.source) >= SOURCES.index(before.source)
            and log.modified > before.modified + run.timeout
            and before.source != "checkpoint"
        )
        if not run.ranks:
            run.free_detectors()
    return log, reading


def follow_chunk(
    run: Run, log: Log, reading: Reading, chunk: LogChunk, now: float, *, copied: bool = False
) -> None:
    """Judge what the chunk has brought. A `copied` file begins as another run's does, so its times prove no life."""
    lifecycle, content, replay = run.lifecycle, chunk.content, log.replay
    known, new = replay.split(chunk, reading.batch) if replay else ({}, reading.batch)
    is_news = bool(new) or not (replay and (known or chunk.time <= replay.until))
    steps, is_console = new.get(log.step_tag or ""), log.source == "console"
    is_judged = log in run.adding_logs and not (is_console and run.pushers and lifecycle.over)
    if is_judged:
        run.read_until = max(run.read_until, chunk.time if content.step is not None or not is_console else 0)
        if log is run.shown:
            _follow_launches(run, log, reading, chunk, known, steps)
        if is_news and not run.ranks:
            _follow(run, reading, chunk, new, steps if log is run.shown else None, now)
        until = replay.until if replay else 0.0
        run.detectors.add_histograms((each for each in content.media if each.time <= until), None)
        run.detectors.add_histograms((each for each in content.media if each.time > until), chunk.our_time)
        _detect(run, log, chunk, known, None)
        _detect(run, log, chunk, new, chunk.our_time)
        if new and not lifecycle.alertable and log.writer.logged_wait.share is not None:
            judge_pace(run, chunk.written)  # A live run is judged as time passes.
    elif steps and is_console and chunk.grown and not (run.ranks or run.is_printed or lifecycle.over):
        # The log that is shown may be flushed seldom. Meanwhile the console shows that the job lives, and any NaN.
        lifecycle.note_activity(chunk.written)
        lifecycle.apply(Progress(chunk.written, now))
        if log.has_loss and not math.isfinite(steps.values[-1]):
            run.detectors.add_early_losses(steps, chunk.our_time, log.run_path)
    has_ended = log.end == "said" or bool(log.tracker and log.tracker.exit)
    # A file with no times of its own may be a fresh copy of an old one, until it is seen to grow.
    is_live = chunk.grown or (content.clock == "absolute" and not copied)
    if is_news and is_live and ((steps and is_judged) or has_ended):
        lifecycle.note_activity(chunk.written)
    if log.tracker:
        log.tracker.seconds_quiet = max(0.0, now - chunk.written)
        if run.tracker:
            lifecycle.set_silence(max(lifecycle.seconds_since_progress, log.tracker.seconds_stuck))
    if is_console and log.run_path != OUTPUT:
        _follow_output(run, log, chunk, now)
    if lifecycle.ended is not None and is_console:
        judge(run, lifecycle.ended)
    elif is_news and has_ended and not run.pushers:
        judge(run, chunk.our_time(content.time or chunk.written))


def on_caught_up(run: Run, run_path: str, now: float) -> None:
    for log in (each for each in run.logs if each.run_path == run_path and not each.stale):
        run.caught_up, log.replay = True, None
    check_timeouts(run, 0, now)
    if run.lifecycle.ended is not None and now - run.lifecycle.ended > run.options.keep_ended:
        run.free_detectors()  # A directory may hold thousands of old runs.


def on_files_gone(run: Run, run_path: str, now: float) -> None:
    """The run is hidden and nothing is concluded, since a directory may come back."""
    for log in (each for each in run.logs if each.run_path == run_path):
        log.stale, log.read = True, {}
    if all(log.stale for log in run.logs if log.location.source or not run.location):
        run.kept_since, run.caught_up = now, bool(run.pushers)


def _open_log(run: Run, chunk: LogChunk) -> Log:
    """A stale or rewritten log is read again from its start, and what was known of it is a replay."""
    known = run.log_of(chunk)
    rewritten = known and chunk.content.rewritten and known.paths.keys() == {chunk.path}
    if known and not (known.stale or rewritten):
        return known
    log = Log(
        chunk.location, chunk.content.source, WriterMetrics(Scalars(run.options)), first_part=chunk.part
    )
    if known:
        log.writer.continue_from(known.writer, counters=False)
        log.output = replace(known.output) if known.stale else known.output  # A copy forgets old errors.
        log.grown, log.modified = known.grown, known.modified
        log.replay = Replay(run.read_until, known.last_point, known.part)
        run.logs[run.logs.index(known)] = log
        if known is run.shown and not run.ranks:
            run.free_detectors()
    else:
        # Release 0.1.0 stored how far a run's files had been read, but none of its logs.
        is_unlisted = run.read_until and not (run.logs or run.caught_up)
        if is_unlisted or any(each.stale or each.replay for each in run.logs):
            log.replay = Replay(run.read_until, None)
        run.logs.append(log)
    run.choose_logs()
    return log


def _follow_launches(
    run: Run, log: Log, reading: Reading, chunk: LogChunk, known: Mapping[str, Series], steps: Series | None
) -> None:
    lifecycle, was_read = run.lifecycle, log.step_tag in known
    if reading.next_training and not run.ranks:
        run.free_detectors()
        if not was_read and (run.launcher or isinstance(chunk.content.restart, NextTraining)):
            lifecycle.findings.keep_critical()
    if reading.steps and chunk.content.clock != "file":
        lifecycle.begin(chunk.our_time(reading.steps.times[0]))
    if reading.relaunched and was_read and not run.ranks:
        run.detectors.restart()  # That attempt was counted when the file was first read.
        return
    # The files that were known may have been replaced.
    is_replaced = log.replay and log.replay.last and not was_read and reading.is_first
    if steps and _is_retry(run, chunk, steps, new_writer=reading.relaunched or bool(is_replaced)):
        end = log.end
        run.retire_ranks()
        run.retire_launcher()
        run.relaunch(chunk.our_time(steps.times[0]))
        log.end, log.writers = end, chunk.writers


def _is_retry(run: Run, chunk: LogChunk, steps: Series, *, new_writer: bool) -> bool:
    """Whether new steps in a run's own log come from a later process than its last ones."""
    lifecycle = run.lifecycle
    if run.pushers:  # They report launches themselves, but the job may have been started again without them.
        if lifecycle.ended is None:
            return False
        if chunk.content.clock == "absolute":
            return chunk.our_time(steps.times[0]) > lifecycle.ended + ERROR_SLACK
        return chunk.written > lifecycle.ended + run.timeout
    if lifecycle.failure and lifecycle.ended:  # A writer's last points may arrive after its error.
        return new_writer or bool(chunk.content.restart) or chunk.our_time(steps.times[-1]) >= lifecycle.ended
    # A console log goes on in the same file, and nothing is printed late after Ctrl-C.
    resumed = lifecycle.stopped_by and run.is_printed and chunk.written > (lifecycle.ended or 0)
    return new_writer or lifecycle.state == "finished" or bool(resumed)


def _follow(
    run: Run, reading: Reading, chunk: LogChunk, new: Mapping[str, Series], steps: Series | None, now: float
) -> None:
    lifecycle = run.lifecycle
    if lifecycle.over and (run.launcher or lifecycle.status != "ended"):
        return
    if steps or reading.overlapping:
        run.detectors.add_writers(reading.overlapping, run.step, chunk.written)
    if steps:
        if chunk.content.source != "console":  # Its gaps are those between any new output.
            lifecycle.timeout().add(steps.times)
        if chunk.content.pace:
            lifecycle.timeout().allow(steps.times[-1], chunk.content.pace)
        lifecycle.switch_activity(chunk.our_time(steps.times[0]), "training")
        run.discard_errors_before(chunk.our_time(steps.times[-1]) - ERROR_SLACK)
        if lifecycle.alertable and lifecycle.state == "running":  # This writer holds points back for so long.
            lifecycle.timeout().allow(steps.times[-1], lifecycle.seconds_since_progress)
    # Other tags may come from a thread that goes on while training hangs.
    moved = chunk.grown and reading.moved and chunk.content.step is not None
    if steps or moved or (any(map(is_evaluation, new)) and not lifecycle.over):
        lifecycle.switch_activity(chunk.written, "training")
        lifecycle.time_spent.note_step(run.step, run.detectors.data_wait.share)
        lifecycle.apply(Progress(chunk.written, now))
    elif lifecycle.last_progress is None:
        lifecycle.set_silence(max(0.0, now - chunk.written))


def _detect(run: Run, log: Log, chunk: LogChunk, batch: Mapping[str, Series], clock: Clock) -> None:
    if not run.pushes_loss:
        run.detectors.add_points(log.writer.scalars, batch, clock, log.run_path)
    steps = batch.get(log.step_tag or "")
    if steps and log is run.shown and not run.ranks and chunk.content.clock != "file":
        run.detectors.add_steps(steps.steps, steps.times, clock)


def _follow_output(run: Run, log: Log, chunk: LogChunk, now: float) -> None:
    lifecycle, content = run.lifecycle, chunk.content
    log.output.add(
        content.output, chunk.written, chunk.offset, rewritten=content.rewritten, grown=chunk.grown
    )
    if chunk.at_end:
        log.replay = None
    if run.has_only(log.run_path):
        run.caught_up |= chunk.at_end
        last, is_new = lifecycle.last_progress, run.repeats.is_news(content.output)
        is_progress = last is None or (is_new and chunk.written >= last and run.error is None)
        if is_progress and lifecycle.apply(Progress(chunk.written, now)):
            lifecycle.timeout().add([chunk.written])
        if chunk.named or chunk.grown:  # A log that was only found may be a fresh copy of an old one.
            lifecycle.note_activity(chunk.written)
    if lifecycle.last_progress is not None:
        buffered = 0.0 if run.ranks else run.options.stall_after  # A writer may hold its points back.
        run.discard_errors_before(lifecycle.last_progress - ERROR_SLACK - buffered)
