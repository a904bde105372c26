"""Takes pieces of console logs into a run."""

from trainmon.model.logs import ConsoleText
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.run import Run


def take_console(run: Run, text: ConsoleText, now: float) -> None:
    if run.told_by == "console" and not run.launcher:
        _follow(run, text, now)
    else:
        _explain(run, text)


def _follow(run: Run, text: ConsoleText, now: float) -> None:
    """The log is all that there is of the run. After a restart it is read again, with its own time."""
    life = run.life
    if life.state == "failed" and text.written > (life.ended or 0) + (0 if text.anew else run.deadline):
        run.relaunch(text.written)
    run.consoles.add(text)
    run.ready = True
    life.notice(text.written)
    news = life.last_progress is None or (text.written > life.last_progress and run.consoles.error is None)
    if news and life.state != "failed":
        life.rhythm().add([text.written])
        life.progress(text.written, now)


def _explain(run: Run, text: ConsoleText) -> None:
    life = run.life
    run.consoles.add(text)
    if life.last_progress is not None:
        held_back = 0.0 if run.ranks else run.options.stall_after  # by a writer that buffers its points
        run.consoles.outlive(life.last_progress - ERROR_SLACK - held_back)
    # A job that is over without a known cause may just have been given one.
    unexplained = life.state != "finished" and (life.failure is None or life.failure.cause == "none")
    if run.consoles.error and life.ended and unexplained:
        run.fail(run.consoles.error[1], life.ended)
