"""Gives a discovered job its run. The kernel says which files it writes, so the runs made of those become one."""

import math
import os
from dataclasses import replace

from trainmon.model.logs import FOUND, FoundJob
from trainmon.model.run import base_name
from trainmon.monitor.registry import Registry, new_id
from trainmon.monitor.run.lifecycle import Progress
from trainmon.monitor.run.run import CERTAIN, Attachment, Run
from trainmon.monitor.run.verdict import evidence_of, judge
from trainmon.sources.host.users import user_name

SETTLING_POLLS = 4  # So many readings show whether a silent job is at work.


def place_job(registry: Registry, job: FoundJob, now: float) -> None:
    """Call it at each poll. It changes nothing once the job and its logs are with one run."""
    known = [run for run in registry.runs.values() if run.job and run.job.process == job.process]
    own = max(
        known, key=lambda run: (run.job and (run.job.is_alive, run.job.training), run.since), default=None
    )
    if own and own.job and own.lifecycle.over and not job.is_alive and own.job.is_read:
        # It stays read, or its next report would be taken for a new job's, and its end be told again.
        own.job, own.caught_up = replace(job, outputs=own.job.outputs | job.outputs, is_read=True), True
        return
    if own and own.job and not own.pushers and own.job.training != job.training and own.job.directories:
        judge(own, now, evidence_of(own, "left"))
        own.job, own = replace(own.job, is_alive=False), None
    paths = (*job.directories, *job.consoles, *job.outputs)
    owners = filter(None, (registry.owner(path, math.inf) for path in paths))
    parts = [run for run in dict.fromkeys(owners) if run is not own and _may_be_of(run, job)]
    # Its log has shown another training.
    if own and own.job and any(each.previous == own.name for each in parts):
        own.job, own = replace(own.job, is_alive=False), None
    parts = sorted(
        [*filter(None, [own]), *parts], key=lambda run: (not _is_of_logdir(run), run.location is None)
    )
    run = _clients_run(registry, job) or next(iter(parts), None)
    if run is None:
        if job.is_under_logdir and not (job.is_asked_for and job.is_read):
            return  # It waits for the run that is made of those files.
        run = registry.create(new_id(job.process, job.training), _free_name(registry, job))
    for other in (each for each in parts if each is not run):
        if run.pushers or not _is_of_logdir(other):
            registry.move_logs(other, run, now, "process")
    for path in paths:
        owner = registry.owner(path, math.inf)
        is_free = owner in (None, run) or (
            owner and owner.job and not (owner.job.is_alive or job.is_under_logdir)
        )
        if path in job.outputs and job.outputs[path].is_mixed:
            registry.detach(run, path)
        elif is_free and run.run_paths.get(path, ("place",))[0] not in CERTAIN:
            registry.attach(
                run, path, Attachment("process", 0 if path in job.outputs else job.process.alive_at - 1)
            )
    is_new = not (run.job and run.job.process == job.process and run.job.is_read)
    if not run.pushers and is_new and job.is_read:
        _adopt(run, job, now)
    if not run.pushers and (
        is_new or (run.job and (run.job.name, run.job.is_named) != (job.name, job.is_named))
    ):
        _rename(registry, run, job)
    run.user = run.user or user_name(os.geteuid())
    run.job = job if is_new else replace(job, is_read=True)
    run.caught_up |= job.is_read  # Its process tells its end, also if its files are gone.


def _may_be_of(run: Run, job: FoundJob) -> bool:
    """A run that was only silent for long when it was first read is not over, if its process lives."""
    if run.pushers or run.undecided or not run.caught_up or run.job:
        return False
    if run.lifecycle.over and not (run.lifecycle.status == "ended" and job.is_alive):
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
    if lifecycle.attempt == 1 and not job.training:
        lifecycle.began = min(job.process.alive_at, lifecycle.began or now)
    if not lifecycle.alertable or not job.is_under_logdir:
        standing = {(kind, each.finding.severity) for kind, each in findings.open.items()}
        findings.last_raised = {key: time for key, time in findings.last_raised.items() if key in standing}
    lifecycle.alertable = True
    run.resources.seconds_to_settle = SETTLING_POLLS * run.options.interval


def _rename(registry: Registry, run: Run, job: FoundJob) -> None:
    """A run keeps the name that --logdir gives it, since people's rules and links know that."""
    if base_name(run.name).removeprefix(f"{run.user}/") != job.run_name and (
        job.is_named or not job.is_under_logdir
    ):
        registry.give_up_name(run, _free_name(registry, job))


def _free_name(registry: Registry, job: FoundJob) -> str:
    """A name means the newest run, unless an older one is still live."""
    name = registry.name_for(job.run_name, user_name(os.geteuid()))
    if (holder := registry.runs.get(name)) and holder.lifecycle.over:
        registry.rename(holder, registry.free_name(name))
    return registry.free_name(name) if name in registry.runs else name
