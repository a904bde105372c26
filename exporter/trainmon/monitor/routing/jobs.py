"""Which run is that of a found job. The kernel says which files it writes, so their runs are one."""

import math

from trainmon.model.logs import FOUND, FoundJob
from trainmon.monitor.registry import Registry, new_id
from trainmon.monitor.run.lifecycle import Progress
from trainmon.monitor.run.run import CERTAIN, Attachment, Run

SETTLING_POLLS = 4  # So many readings show whether a silent job is at work.


def place_job(registry: Registry, job: FoundJob, now: float) -> None:
    """Call it at each poll. It changes nothing once the job and its logs are with one run."""
    known = [run for run in registry.runs.values() if run.job and run.job.process == job.process]
    if known and not job.is_alive:
        return
    paths = (*job.directories, *job.consoles)
    owners = filter(None, (registry.owner(path, math.inf) for path in paths))
    parts = [run for run in dict.fromkeys((*known, *owners)) if _may_be_of(run, job)]
    for earlier in known:
        if earlier not in parts and not (earlier.lifecycle.over or earlier.pushers):
            earlier.job = (
                None  # The job has begun its next training, so this one is judged by its files alone.
            )
    parts.sort(key=lambda run: (not _is_of_logdir(run), run.location is None, run.shown is None))
    run = _clients_run(registry, job) or next(iter(parts), None)
    if run is None and job.is_asked_for and not known:
        run = registry.create(
            new_id(job.process), registry.free_name(job.name) if job.name in registry.runs else job.name
        )
        run.caught_up = True
    if run is None:
        return
    for other in (each for each in parts if each is not run):
        if run.pushers or not _is_of_logdir(other):
            registry.move_logs(other, run, now, "process")
    for path in paths:
        if (
            registry.owner(path, math.inf) in (None, run)
            and run.run_paths.get(path, ("place",))[0] not in CERTAIN
        ):
            registry.attach(run, path, Attachment("process", job.process.alive_at - 1))
    if not run.pushers and run.job is None:
        _adopt(run, job, now)
    if not run.pushers and (run.job is None or run.job.name != job.name or run.job.is_named != job.is_named):
        _rename(registry, run, job)
    run.job = job


def _may_be_of(run: Run, job: FoundJob) -> bool:
    """A run that was only silent for long when it was first read is not over, if its process lives."""
    if run.pushers or run.undecided or not run.caught_up or (run.job and run.job.process != job.process):
        return False
    if run.lifecycle.over and not (run.lifecycle.status == "ended" and run.job is None and job.is_alive):
        return False
    return all(log.run_path in job.directories for log in run.logs if log.location.source)


def _is_of_logdir(run: Run) -> bool:
    return run.location is not None and run.location.source != FOUND


def _clients_run(registry: Registry, job: FoundJob) -> Run | None:
    """The client may have told its end before the job's files were found."""
    runs = [
        run
        for run in registry.runs.values()
        for each in run.pushers
        if (process := each.details.process)
        and process.space == job.process.space
        and process.pid in job.pids
        and each.details.started >= job.process.alive_at - 1
    ]
    if live := {run for run in runs if not run.lifecycle.over}:
        return live.pop() if len(live) == 1 else None
    return max(runs, key=lambda run: run.lifecycle.began or 0, default=None)


def _adopt(run: Run, job: FoundJob, now: float) -> None:
    """What went wrong before we looked is shown, and is news only if it lasts."""
    lifecycle, findings = run.lifecycle, run.lifecycle.findings
    if lifecycle.over:
        lifecycle.apply(Progress(lifecycle.last_progress or now, now))
    lifecycle.begin(job.process.alive_at)
    if not lifecycle.alertable or not job.is_under_logdir:
        standing = {(kind, each.finding.severity) for kind, each in findings.open.items()}
        findings.last_raised = {key: time for key, time in findings.last_raised.items() if key in standing}
    lifecycle.alertable = True
    run.resources.seconds_to_settle = SETTLING_POLLS * run.options.interval


def _rename(registry: Registry, run: Run, job: FoundJob) -> None:
    """A run keeps the name that --logdir gives it, since people's rules and links know that."""
    if run.name == job.name or (job.is_under_logdir and not job.is_named):
        return
    if (holder := registry.runs.get(job.name)) and holder.lifecycle.over:  # A name means the newest run.
        registry.rename(holder, registry.free_name(job.name))
    registry.give_up_name(run, job.name)
