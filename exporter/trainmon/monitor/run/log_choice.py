"""Which of a run's logs speak for it: for its curve, and for its end."""

from collections.abc import Callable, Sequence

from trainmon.model.logs import COPY_SECONDS, OUTPUT, SOURCES
from trainmon.monitor.run.log import Log

SAME_LAUNCH_SECONDS = 3 * 3600.0  # A log that has been still for longer than this is from an earlier launch.


def shown_of(logs: Sequence[Log], is_doubtful: Callable[[Log], bool]) -> list[Log]:
    """The best kind of log that holds the loss comes first, and worse kinds add no points."""
    found = [log for log in logs if log.step_tag or log.source != "console"]
    if len(found) < 2:
        return found
    found.sort(key=lambda log: (is_doubtful(log), _order(log, logs), log.run_path != OUTPUT))
    if not (with_loss := [log for log in found if log.has_loss]):
        return sorted(found, key=lambda log: log.step_tag is None)
    best = next(log for log in with_loss if _is_current(log, with_loss))
    return [best, *(log for log in found[: found.index(best)] if not log.has_loss)]


def _order(log: Log, logs: Sequence[Log]) -> float:
    if log.source != "console" or log.writer.sample.unit == "line":
        return SOURCES.index(log.source)
    # A checkpoint has every digit, but the console is live and goes on after the last one.
    saved = max((each.writer.step or 0 for each in logs if each.source == "checkpoint"), default=0)
    return SOURCES.index(log.source) - 1.5 * (log.grown or (log.writer.step or 0) > saved)


def _is_current(log: Log, logs: Sequence[Log]) -> bool:
    """Each rank may have a console, so one gives way to a later one only when it has fallen silent."""
    newest = max(each.modified for each in logs)
    later = max(each.modified for each in logs if each.source == log.source) - log.modified
    return newest - log.modified < SAME_LAUNCH_SECONDS and (later < COPY_SECONDS or log.run_path == OUTPUT)


def level_with(shown: Log, logs: Sequence[Log], is_certain: Callable[[str], bool]) -> list[Log]:
    """Return the others that may tell the end. One that is behind, or older, ended with an earlier launch."""

    def is_level(log: Log) -> bool:
        # A log that is only guessed to be the job's may tell its end only if its points agree.
        is_own = log.run_path == shown.run_path or is_certain(log.run_path)
        if log.writer.step is None or log.writer.sample.unit != shown.writer.sample.unit:
            return log.writer.step is not None or is_own
        gap = log.writer.step - (shown.writer.step or 0)
        return gap >= -1 and (gap <= shown.writer.stride + 1 or is_own)

    since = shown.modified - COPY_SECONDS
    return [log for log in logs if log is not shown and log.modified > since and is_level(log)]
