"""Which runs leave memory for the history, and what deleted runs have left in their directories."""

import math
from collections import Counter
from typing import NamedTuple

from trainmon.model.logs import Idle, LogChunk, RunFiles
from trainmon.monitor.registry import Registry
from trainmon.monitor.run.run import Run

MAX_ENDED = 200
SCRAPED_SECONDS = 30.0  # By then Prometheus has seen an end.
MIN_KEPT_SECONDS = 5.0  # A run is loaded from the history just before its news is applied.
# Up to the first number of old runs all stay in memory, and so in /metrics. Of more, only the newest do.
MAX_OLD_RUNS, KEPT_OLD_RUNS = 1000, 200
MIN_ARCHIVED = 50  # Looking for fewer is not worth the time.
OLD_SECONDS = 86_400.0
OPENED_SECONDS = 600.0  # An old run that someone has opened stays for so long.
MAX_DELETED_PATHS = 50_000


def without_files(registry: Registry, now: float) -> dict[Run, RunFiles]:
    """Return the runs that are long over, or have lost their files. A run with a log would come back."""
    idle = [
        run
        for run in registry.runs.values()
        if (run.lifecycle.over or not run.caught_up)
        and not any(log.read for log in run.logs)
        and run.name not in registry.undecided
    ]
    idle.sort(key=lambda run: -(run.lifecycle.ended or math.inf))
    due = {}
    # A sweep's trials stay until it has been summed up.
    ends = sorted((run.lifecycle.ended or now, key) for run in registry.runs.values() for key in run.sweeps)
    latest = {key: ended for ended, key in ends}
    for location, run in enumerate(idle):
        age = now - max(run.lifecycle.ended or 0, run.kept_since, *map(latest.__getitem__, run.sweeps))
        awaits_logs = any(log.stale for log in run.logs)
        surplus = location >= MAX_ENDED and age > SCRAPED_SECONDS and run.caught_up and not awaits_logs
        if surplus or age > max(registry.options.keep_ended, MIN_KEPT_SECONDS):
            due[run] = RunFiles(tuple(run.run_paths))
    return due


def surplus_of_old(
    registry: Registry, directory: Idle, opened: dict[str, float], now: float
) -> dict[Run, RunFiles]:
    """Return the old runs that are too many, as far as all their files lie in that directory.

    A pushed run is shown before its files have been read, so it stays until all are.
    """
    runs, least = registry.runs.values(), KEPT_OLD_RUNS + MIN_ARCHIVED
    if len(runs) < least or len(runs) + len(registry.archived) <= MAX_OLD_RUNS:
        return {}
    old = [run for run in runs if now - opened.get(run.id, 0) > OPENED_SECONDS and _is_old(run, now)]
    skipped = sum(bool(each.files.modified) for each in registry.archived.values())
    if len(old) < least or len(old) + skipped <= MAX_OLD_RUNS:
        return {}
    old.sort(key=lambda run: -(run.lifecycle.ended or 0))
    users, due = Counter(run_path for run in runs for run_path in run.run_paths), {}
    for run in old[KEPT_OLD_RUNS:]:
        files = {file: modified for log in run.logs for file, modified in log.read.items()}
        is_alone = all(users[run_path] == 1 for run_path in run.run_paths)
        if (
            is_alone
            and all(file.startswith(directory.prefix) for file in files)
            and (directory.all_read or not run.pushers)
        ):
            due[run] = RunFiles(tuple(run.run_paths), directory.source, files)
    return due


def _is_old(run: Run, now: float) -> bool:
    ended, times = run.lifecycle.ended, [modified for log in run.logs for modified in log.read.values()]
    if not (run.caught_up and times) or ended is None or run.undecided or run.provisional:
        return False
    is_recent = run.lifecycle.alertable and now - ended < max(OLD_SECONDS, run.options.keep_ended)
    return not is_recent and now - max(times) > OLD_SECONDS


class Deletion(NamedTuple):
    """A deleted run's files stay, and must not make the run again. The history stores it."""

    since: float  # This and `until` are on the writer's clock.
    until: float  # The next run there began then, if there is one.
    time: float

    def covers(self, written: float, modified: float) -> bool:
        """A file that changes after the deletion is a new job's, or shows that the old one goes on."""
        return self.since <= written < self.until and (self.until < math.inf or modified <= self.time)


class Deleted:
    def __init__(self) -> None:
        self.by_path: dict[str, list[Deletion]] = {}

    def add(self, run: Run, registry: Registry, now: float) -> None:
        for run_path, own in run.run_paths.items():
            later = (each.since for other, each in registry.attachments_at(run_path) if other is not run)
            until = min((since for since in later if since > own.since), default=math.inf)
            # A file server's clock may be ahead of ours.
            self.by_path[run_path] = [
                *self.by_path.pop(run_path, ()),
                Deletion(own.since, until, max(now, run.read_until)),
            ]
        while len(self.by_path) > MAX_DELETED_PATHS:
            del self.by_path[next(iter(self.by_path))]

    def covers(self, chunk: LogChunk) -> bool:
        deletions = (each for run_path in chunk.run_paths for each in self.by_path.get(run_path, ()))
        return any(each.covers(chunk.job_time, chunk.modified) for each in deletions)
