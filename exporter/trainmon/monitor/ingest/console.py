"""Turns pieces of console logs into points and events."""

from trainmon.model.logs import ConsoleText
from trainmon.monitor.ingest.files import ingest_chunk
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.lifecycle import Progress, Stopped
from trainmon.monitor.run.run import Run


def ingest_console(run: Run, text: ConsoleText, now: float) -> None:
    only_source, lifecycle = run.has_only(text.path), run.lifecycle
    if text.points and not run.pushes_loss and not (run.pushers and lifecycle.over):
        ingest_chunk(run, text.points, now)
    run.consoles.add(text)
    if only_source:
        if text.at_end:
            run.caught_up, run.replay = True, None
        _count_as_progress(run, text, now)
        # A log that was only found may be a fresh copy of an old one.
        if text.named or (text.grown and not text.anew):
            lifecycle.note_activity(text.written)
    if run.files or not only_source:
        explain_end(run)


def _count_as_progress(run: Run, text: ConsoleText, now: float) -> None:
    last = run.lifecycle.last_progress
    new_lines = run.consoles.repeats.is_news(text.data)
    news = last is None or (new_lines and text.written >= last and run.consoles.error is None)
    if news and run.lifecycle.apply(Progress(text.written, now)):
        run.lifecycle.timeout().add([text.written])


def explain_end(run: Run) -> None:
    """Let the console logs say how a run has ended, if nothing else has."""
    lifecycle = run.lifecycle
    if lifecycle.last_progress is not None:
        buffered = 0.0 if run.ranks else run.options.stall_after  # A writer may hold its points back.
        run.consoles.discard_errors_before(lifecycle.last_progress - ERROR_SLACK - buffered)
    # A job that is over without a known cause may just have been given one.
    unexplained = lifecycle.state != "finished" and (
        not lifecycle.failure or lifecycle.failure.cause == "none"
    )
    if lifecycle.ended is None or not unexplained:
        return
    if run.interrupted_at:
        lifecycle.apply(Stopped(lifecycle.ended, "SIGINT"))
    elif error := run.fatal_error:
        run.fail(error.diagnosis, lifecycle.ended)
    elif run.complete and not run.pushers:
        run.finish(lifecycle.ended)
