"""Takes pieces of log files into a run."""

from bisect import bisect_right

from trainmon.detect.sharing import shared_logdir
from trainmon.model.logs import LogChunk
from trainmon.model.tags import is_evaluation
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.detectors import Timed
from trainmon.monitor.run.file_log import FileLog, Reading
from trainmon.monitor.run.run import Run


def take_chunk(run: Run, chunk: LogChunk, now: float) -> int:
    """Returns how many points were dropped."""
    life = run.life
    files = run.files = run.files or FileLog(chunk.place, run.options)
    shown = files.track.scalars.last("loss")
    reading = files.add(chunk, owner_gone=not shown or now - chunk.our_time(shown.time) > run.deadline)
    if reading.batch:
        files.paths[chunk.path] = chunk.place
    latest = chunk.content.time or chunk.modified
    known = run.files_known_until
    run.files_read_until, news = max(run.files_read_until, latest), latest > known
    if reading.steps and chunk.content.timed:
        life.begin(chunk.our_time(reading.steps.times[0]))
    if news and reading.steps and life.ended and run.pushers and chunk.written > life.ended + run.deadline:
        run.retire_ranks()  # launched again, this time without the client
        run.retire_launcher()
    if news and not run.ranks:
        _follow(run, chunk, reading, now)
    if not (run.pushers and life.over):
        for change, time in _detect(run, files, chunk, reading):
            again = time <= known if chunk.content.timed else known and life.findings.knows(change)
            if news and not again:
                life.findings.apply(change, chunk.our_time(time))
    if news and reading.finished and not run.pushers and life.state != "finished":
        life.end("finished", chunk.our_time(chunk.content.time or chunk.written))
    return reading.dropped


def _follow(run: Run, chunk: LogChunk, reading: Reading, now: float) -> None:
    life, known = run.life, run.files_known_until
    old = bisect_right(reading.steps.times, known) if reading.steps and known else 0
    steps = reading.steps.tail(old) if reading.steps else None
    if run.launcher:  # which knows of launches and ends at first hand
        if life.over:
            return
    elif (reading.relaunched and not old) or (steps and life.state == "finished"):
        run.relaunch(chunk.our_time(steps.times[0]) if steps else chunk.written)
    elif steps and life.ended and life.state == "failed":
        if chunk.our_time(steps.times[-1]) < life.ended:
            return
        run.relaunch(chunk.written)
    if reading.rivals:
        life.findings.apply(shared_logdir(*reading.rivals, run.step), chunk.written)
    if steps:
        life.rhythm().add(steps.times)
        life.turn(chunk.our_time(steps.times[0]), "training")
        run.consoles.outlive(chunk.our_time(steps.times[-1]) - ERROR_SLACK)
        if life.watched and life.state == "running":
            life.rhythm().allow(steps.times[-1], life.silence)  # how long this writer holds points back
    # Other tags may come from a thread that goes on while training hangs.
    evaluated = any(is_evaluation(tag) and each.times[-1] > known for tag, each in reading.batch.items())
    if steps or (evaluated and not life.over):
        life.turn(chunk.written, "training")
        life.progress(chunk.written, now)
    elif life.last_progress is None:
        life.silence = max(0.0, now - chunk.written)


def _detect(run: Run, files: FileLog, chunk: LogChunk, reading: Reading) -> Timed:
    yield from run.checks.histograms(chunk.content.media)
    if not any(rank.track.scalars.contenders("loss") for rank in run.ranks.values()):
        yield from run.checks.points(files.track.scalars, reading.batch)
    if reading.steps and not run.ranks and chunk.content.timed:
        yield from run.checks.steps(reading.steps.steps, reading.steps.times)
