"""Turns what a tracker's file holds beside its points into events."""

from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.logs import LogChunk, TrackerExit, TrackerNews
from trainmon.model.tags import is_evaluation
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.file_log import FileLog
from trainmon.monitor.run.lifecycle import Ended, Stopped
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.tracker import Tracker


def ingest_tracker(run: Run, files: FileLog, chunk: LogChunk, now: float, *, live: bool) -> None:
    """With `live`, the chunk is news from a job, and is no copy."""
    news = chunk.content.tracker
    assert news
    _note_life(run, files, chunk, now).holds_back = news.holds_back
    last = files.last_point
    superseded = (last and last.time > chunk.time + ERROR_SLACK) or (
        run.replay and chunk.time < run.replay.until
    )
    if news.exit is None or superseded:
        return
    if run.pushers:  # They report the end themselves, and know better.
        files.finished = news.exit.outcome == "finished" and not _is_short(run, files, news)
        return
    if live:
        run.lifecycle.note_activity(chunk.written)
    _end(run, files, news, news.exit, chunk.our_time(chunk.time))


def _note_life(run: Run, files: FileLog, chunk: LogChunk, now: float) -> Tracker:
    if files.tracker is None or chunk.content.anew:
        files.tracker = Tracker()
    tracker = files.tracker
    tracker.last_record, tracker.seconds_quiet = chunk.time, max(0.0, now - chunk.written)
    for series in chunk.content.series:
        if series.tag == files.step_tag or is_evaluation(series.tag):
            tracker.last_progress = max(tracker.last_progress or 0, series.times[-1])
        if series.tag == files.step_tag:
            tracker.note_steps(series.steps)
    if run.tracker:
        run.lifecycle.set_silence(max(run.lifecycle.seconds_since_progress, tracker.seconds_stuck))
    return tracker


def _end(run: Run, files: FileLog, news: TrackerNews, said: TrackerExit, time: float) -> None:
    """Both trackers record a success after `raise SystemExit(3)` and `finally: finish()`, so one must be plausible."""
    error = _diagnose(news.output_after)
    complete = said.outcome == "finished" and (
        news.trained or (run.total_steps and not _is_short(run, files, news))
    )
    if complete and (error is None or error.cause == "python_exception"):
        run.finish(time)
    elif said.outcome == "stopped" or b"KeyboardInterrupt" in news.output_after:
        run.lifecycle.apply(Stopped(time, "SIGINT"))
    elif said.outcome == "failed":
        logged = run.consoles.error.diagnosis if run.consoles.error else None
        error = error or _diagnose(news.output_before + news.output_after) or logged
        run.fail(error or Diagnosis(evidence=said.evidence), time)
    elif error and (error.cause != "python_exception" or _is_short(run, files, news)):
        run.fail(error, time)
    elif error or said.outcome == "ended" or _is_short(run, files, news):
        run.lifecycle.apply(Ended(time))  # It may as well have stopped early, or survived the exception.
    else:
        run.finish(time)


def _is_short(run: Run, files: FileLog, news: TrackerNews) -> bool:
    """Whether the job would have logged again on the way to its total."""
    total, gap = run.total_steps, files.tracker.widest_gap if files.tracker else 1
    return not news.trained and total is not None and (run.step or 0) + gap < total


def _diagnose(output: bytes) -> Diagnosis | None:
    """A printed NaN is left out, since the points show it and it ends no job."""
    diagnoser = Diagnoser()
    diagnoser.feed(output)
    found = diagnoser.result()
    return None if found.cause == "none" or (found.cause == "nan_loss" and b"Error" not in output) else found
