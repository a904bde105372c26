"""Takes pieces of log files into a run."""

from bisect import bisect_right

from trainmon.detect.sharing import shared_logdir
from trainmon.model.logs import LogChunk
from trainmon.model.tags import is_evaluation
from trainmon.monitor.run.consoles import ERROR_SLACK
from trainmon.monitor.run.detectors import Timed
from trainmon.monitor.run.file_log import FileLog, Reading
from trainmon.monitor.run.run import Run


def ingest_chunk(run: Run, chunk: LogChunk, now: float) -> int:
    """Returns how many points were dropped."""
    lifecycle = run.lifecycle
    files = run.files = run.files or FileLog(chunk.place, run.options)
    shown = files.writer.scalars.last("loss")
    reading = files.add(chunk, owner_gone=not shown or now - chunk.our_time(shown.time) > run.deadline)
    if reading.batch:
        files.paths[chunk.path] = chunk.place
    latest = chunk.content.time or chunk.modified
    known = run.files_known_until
    run.files_read_until, news = max(run.files_read_until, latest), latest > known
    if reading.steps and chunk.content.timed:
        lifecycle.begin(chunk.our_time(reading.steps.times[0]))
    if (
        news
        and reading.steps
        and lifecycle.ended
        and run.pushers
        and chunk.written > lifecycle.ended + run.deadline
    ):
        run.retire_ranks()  # launched again, this time without the client
        run.retire_launcher()
    if news and not run.ranks:
        _follow(run, chunk, reading, now)
    if not (run.pushers and lifecycle.over):
        for change, time in _detect(run, files, chunk, reading):
            again = time <= known if chunk.content.timed else known and lifecycle.findings.knows(change)
            if news and not again:
                lifecycle.findings.apply(change, chunk.our_time(time))
    if news and reading.finished and not run.pushers and lifecycle.state != "finished":
        lifecycle.end("finished", chunk.our_time(chunk.content.time or chunk.written))
    return reading.dropped


def _follow(run: Run, chunk: LogChunk, reading: Reading, now: float) -> None:
    lifecycle, known = run.lifecycle, run.files_known_until
    old = bisect_right(reading.steps.times, known) if reading.steps and known else 0
    steps = reading.steps.tail(old) if reading.steps else None
    if run.launcher:  # which knows of launches and ends at first hand
        if lifecycle.over:
            return
    elif (reading.relaunched and not old) or (steps and lifecycle.state == "finished"):
        run.relaunch(chunk.our_time(steps.times[0]) if steps else chunk.written)
    elif steps and lifecycle.ended and lifecycle.state == "failed":
        if chunk.our_time(steps.times[-1]) < lifecycle.ended:
            return
        run.relaunch(chunk.written)
    if reading.rivals:
        lifecycle.findings.apply(shared_logdir(*reading.rivals, run.step), chunk.written)
    if steps:
        lifecycle.timeout().add(steps.times)
        lifecycle.switch_activity(chunk.our_time(steps.times[0]), "training")
        run.consoles.discard_errors_before(chunk.our_time(steps.times[-1]) - ERROR_SLACK)
        if lifecycle.alertable and lifecycle.state == "running":
            lifecycle.timeout().allow(
                steps.times[-1], lifecycle.silence
            )  # how long this writer holds points back
    # Other tags may come from a thread that goes on while training hangs.
    evaluated = any(is_evaluation(tag) and each.times[-1] > known for tag, each in reading.batch.items())
    if steps or (evaluated and not lifecycle.over):
        lifecycle.switch_activity(chunk.written, "training")
        lifecycle.progress(chunk.written, now)
    elif lifecycle.last_progress is None:
        lifecycle.silence = max(0.0, now - chunk.written)


def _detect(run: Run, files: FileLog, chunk: LogChunk, reading: Reading) -> Timed:
    yield from run.detectors.histograms(chunk.content.media)
    if not any(rank.writer.scalars.contenders("loss") for rank in run.ranks.values()):
        yield from run.detectors.points(files.writer.scalars, reading.batch)
    if reading.steps and not run.ranks and chunk.content.timed:
        yield from run.detectors.steps(reading.steps.steps, reading.steps.times)
