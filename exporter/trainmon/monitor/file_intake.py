"""Takes pieces of log files and console logs into a run."""

from trainmon.detect.sharing import shared_logdir
from trainmon.model.logs import ConsoleText, LogChunk
from trainmon.model.tags import is_evaluation
from trainmon.monitor.checks import Timed
from trainmon.monitor.file_log import FileLog, Reading
from trainmon.monitor.run import Run

# An error and the last point before it reach us in either order.
ERROR_SLACK = 5.0


def take_chunk(run: Run, chunk: LogChunk, now: float) -> int:
    """Returns how many points were dropped."""
    life = run.life
    files = run.files = run.files or FileLog(chunk.place, run.options)
    shown = files.track.scalars.last("loss")
    reading = files.add(chunk, owner_gone=not shown or now - chunk.our_time(shown.time) > run.deadline)
    if reading.batch:
        files.paths[chunk.path] = chunk.place
    latest = chunk.content.time or chunk.modified
    run.files_read_until, news = max(run.files_read_until, latest), latest > run.files_known_until
    if reading.steps and chunk.content.timed and life.began is None:
        life.began = chunk.our_time(reading.steps.times[0])
    if news and reading.steps and life.ended and run.pushers and chunk.written > life.ended + run.deadline:
        run.retire_ranks()  # launched again, this time without the client
        run.retire_launcher()
    if news and not run.ranks:
        _follow(run, chunk, reading, now)
    if not (run.pushers and life.over):
        for change, time in _detect(run, files, chunk, reading):
            if news and (time > run.files_known_until or not chunk.content.timed):
                life.findings.apply(change, chunk.our_time(time))
    if news and reading.finished and not run.pushers and life.state != "finished":
        life.end("finished", chunk.our_time(chunk.content.time or chunk.written))
    return reading.dropped


def _follow(run: Run, chunk: LogChunk, reading: Reading, now: float) -> None:
    life, steps = run.life, reading.steps
    if run.launcher:  # which knows of launches and ends at first hand
        if life.over:
            return
    elif (reading.relaunched and not (steps and steps.times[0] <= run.files_known_until)) or (
        steps and life.state == "finished"
    ):
        run.relaunch(chunk.our_time(steps.times[0]) if steps else chunk.written)
    elif steps and life.ended and life.state == "failed":
        if chunk.our_time(steps.times[-1]) < life.ended:
            return
        run.relaunch(chunk.written)
    if reading.rivals:
        life.findings.apply(shared_logdir(*reading.rivals, run.step), chunk.written)
    if steps:
        life.rhythm().add(steps.times)
        run.consoles.outlive(chunk.our_time(steps.times[-1]) - ERROR_SLACK)
        if life.watched and life.state == "running":
            life.rhythm().allow(steps.times[-1], life.silence)  # how long this writer holds points back
    # Other tags may come from a thread that goes on while training hangs.
    if steps or (not life.over and any(map(is_evaluation, reading.batch))):
        life.progress(chunk.written, now)
    elif life.last_progress is None:
        life.silence = max(0.0, now - chunk.written)


def _detect(run: Run, files: FileLog, chunk: LogChunk, reading: Reading) -> Timed:
    yield from run.checks.histograms(chunk.content.media)
    if not any(rank.track.scalars.contenders("loss") for rank in run.ranks.values()):
        yield from run.checks.points(files.track.scalars, reading.batch)
    if reading.steps and not run.ranks and chunk.content.timed:
        yield from run.checks.steps(reading.steps.steps, reading.steps.times)


def take_console(run: Run, text: ConsoleText, now: float) -> None:
    life = run.life
    if run.told_by == "console" and not run.launcher:
        if life.state == "failed" and (text.anew or text.written > (life.ended or 0) + run.deadline):
            run.relaunch(text.written)
        run.consoles.add(text)
        run.ready = True
        life.notice(text.written)
        if life.state != "failed" and (run.consoles.error is None or life.last_progress is None):
            life.rhythm().add([text.written])
            life.progress(text.written, now)
        return
    run.consoles.add(text)
    if life.last_progress is not None:
        run.consoles.outlive(life.last_progress - ERROR_SLACK - _holds_back(run))
    error = run.consoles.error
    # A job that is over without a known cause has just been given one.
    if (
        error
        and life.ended
        and life.state != "finished"
        and (life.failure is None or life.failure.cause == "none")
    ):
        run.fail(error[1], life.ended)


def _holds_back(run: Run) -> float:
    """How long after it was made a point may have reached us."""
    return 0.0 if run.ranks else run.options.stall_after
