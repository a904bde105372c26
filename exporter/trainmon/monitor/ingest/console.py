"""Takes pieces of console logs into a run."""

from trainmon.model.logs import ConsoleText
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.run import Run


def ingest_console(run: Run, text: ConsoleText, now: float) -> None:
    if run.progress_source == "console" and not run.launcher:
        _follow(run, text, now)
    else:
        _explain(run, text)


def _follow(run: Run, text: ConsoleText, now: float) -> None:
    """The log is all that there is of the run. After a restart it is read again, with its own time."""
    lifecycle = run.lifecycle
    if lifecycle.state == "failed" and text.written > (lifecycle.ended or 0) + (
        0 if text.anew else run.deadline
    ):
        run.relaunch(text.written)
    run.consoles.add(text)
    run.caught_up = True
    lifecycle.notice(text.written)
    news = lifecycle.last_progress is None or (
        text.written > lifecycle.last_progress and run.consoles.error is None
    )
    if news and lifecycle.state != "failed":
        lifecycle.timeout().add([text.written])
        lifecycle.progress(text.written, now)


def _explain(run: Run, text: ConsoleText) -> None:
    lifecycle = run.lifecycle
    run.consoles.add(text)
    if lifecycle.last_progress is not None:
        held_back = 0.0 if run.ranks else run.options.stall_after  # by a writer that buffers its points
        run.consoles.discard_errors_before(lifecycle.last_progress - ERROR_SLACK - held_back)
    # A job that is over without a known cause may just have been given one.
    unexplained = lifecycle.state != "finished" and (
        lifecycle.failure is None or lifecycle.failure.cause == "none"
    )
    if run.consoles.error and lifecycle.ended and unexplained:
        run.fail(run.consoles.error[1], lifecycle.ended)
