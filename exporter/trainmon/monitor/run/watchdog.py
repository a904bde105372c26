"""Turns the passing of time into events: a stall, a silent end, or the death of a process."""

from dataclasses import replace

from trainmon.detect.console.last_words import stop_in
from trainmon.detect.hangs import (
    ProcessStatus,
    RankSigns,
    Silence,
    collective_verdict,
    is_overdue,
    is_stuck,
    shows_work,
    stall_finding,
)
from trainmon.detect.outcome import Quiet, is_near
from trainmon.detect.timeout import PHASE_TIMEOUT_FACTOR
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized, join
from trainmon.monitor.run.lifecycle import Ended, Progress, Stalled
from trainmon.monitor.run.pushers import HEARTBEAT_TIMEOUT
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.verdict import evidence_of, judge

EXIT_GRACE_POLLS = 2  # A process that has exited may have logs that we have yet to read.
# A run with an error in its log may have caught it, so it gets this share of --stall-after.
ERROR_TIMEOUT_FACTOR = 1 / 4
# A job is stuck for good after so many of its timeouts, and at least so many times --stall-after.
STUCK_TIMEOUTS, STUCK_FACTOR = 2, 5
CRASH_SECONDS = 60.0  # A process exits within this time of its traceback.
GIVE_UP_SECONDS = 24 * 3600.0
UNSEEN = Localized(
    "trainmon was not running when it stopped, so it may also have finished: see its own output.",
    "任务停止时 trainmon 未在运行，因此它也可能已正常结束：请查看任务自身的输出。",
)


def check_timeouts(run: Run, seconds: float, now: float) -> None:
    """Count time in which progress would have been seen, and judge the silence."""
    lifecycle, stall_after = run.lifecycle, run.options.stall_after
    if not run.caught_up or lifecycle.over:
        return
    lifecycle.wait(seconds, now)
    run.resources.pass_time(seconds)
    if tracker := run.tracker:
        tracker.seconds_quiet += seconds
    for pusher in run.pushers:
        pusher.seconds_since_heartbeat += seconds
        pusher.seconds_since_entry += seconds
    if lifecycle.state == "paused":  # It owes no progress, but it still owes heartbeats.
        waits = (each.seconds_since_heartbeat for each in run.pushers if each.end is None)
        lifecycle.set_silence(max(waits, default=0.0))
    process, silent = _process(run), lifecycle.seconds_since_progress
    timeout = max(stall_after, HEARTBEAT_TIMEOUT) if lifecycle.state == "paused" else run.timeout
    if run.resources.seconds_to_settle > 0 and process != "gone":
        return
    if run.is_blind and process == "alive" and shows_work(_silence(run, process, timeout)):
        lifecycle.apply(Progress(now, now))
    elif crash := _crash_among_writers(run, now):
        lifecycle.note_activity(now)
        judge(run, now, replace(evidence_of(run), error=crash))
    elif process == "gone" or silent >= min(timeout, ERROR_TIMEOUT_FACTOR * stall_after):
        _judge_silence(run, _silence(run, process, timeout), now)


def _judge_silence(run: Run, silence: Silence, now: float) -> None:
    lifecycle, pushers, process = run.lifecycle, run.pushers, silence.process
    quiet: Quiet | None = "gone" if process == "gone" else "overdue" if is_overdue(silence) else None
    is_lost = False  # Nothing will tell how it has ended.
    if (tracker := run.tracker) and process != "gone":
        # The file would hold an exit record if the job had finished, so no silence means that.
        patience = max(silence.timeout, silence.phase_timeout if tracker.holds_back else 0)
        if not pushers:
            silence = replace(silence, seconds=tracker.seconds_stuck, supervised=True)
            quiet = "overdue" if is_overdue(silence) else None
            is_lost = not quiet and tracker.seconds_quiet > patience
        elif tracker.seconds_stuck <= silence.timeout and silence.seconds <= patience:
            quiet = None  # The launcher sees the process, so it needs only to wait for the writer.
    doubt = UNSEEN if pushers and not any(each.heard_since_restart for each in pushers) else None
    is_lost |= bool(
        quiet and doubt and process == "unknown" and is_near(run.step, silence.total, silence.stride)
    )
    is_final = _output_is_final(run, process, silence.timeout)
    seen = evidence_of(run, quiet, output_is_final=is_final)
    seen = replace(
        seen,
        said=seen.said or ("ended" if is_lost else None),
        supervised=seen.supervised or (silence.supervised and not pushers),
    )
    time = due = now - max(0.0, lifecycle.seconds_since_progress - silence.timeout)
    error = run.fatal_error if is_final else None
    if error and error.grown:
        lifecycle.note_activity(error.time)
    if said_at := (error.time if error else is_final and run.interrupted_at):
        time = now if lifecycle.alertable else said_at
    elif pushers or process == "gone":
        time = now if lifecycle.alertable else due
    if judge(run, time, seen, doubt if process == "gone" and not error else None) != "stalled":
        return
    stall = stall_finding(silence)
    if run.step is None and not silence.fault and (stop := stop_in(run.last_output)):
        stall = replace(stall, advice=(stop[0].fix, *stall.advice), evidence=stop[1])
    lifecycle.apply(
        Stalled(now if lifecycle.alertable else due, replace(stall, message=join(stall.message, doubt)))
    )
    no_sign = process != "alive" and not any(each.reporting for each in pushers)
    if not lifecycle.alertable or (no_sign and lifecycle.seconds_since_progress > GIVE_UP_SECONDS):
        lifecycle.apply(Ended(due))  # It is dated back, so that it is not announced.


def _crash_among_writers(run: Run, now: float) -> Diagnosis | None:
    """Two jobs may append to one `nohup.out`. The lines of one then follow the other's traceback."""
    resources, error = run.resources, run.shown and run.shown.output.last_error
    if run.pushers or resources.gone or not error or resources.seconds_gone < _grace(run):
        return None
    has_failed = any(status != 0 for status in resources.exits)
    return (
        error.diagnosis if has_failed and now - resources.seconds_gone - error.time < CRASH_SECONDS else None
    )


def how_stuck(run: Run) -> float:
    """Return a stall's length as a share of what it takes to give the job up, or 0 while anything shows work."""
    if run.lifecycle.state != "stalled" or not is_stuck(_silence(run, _process(run), run.timeout)):
        return 0.0
    limit = max(STUCK_TIMEOUTS * run.timeout, STUCK_FACTOR * run.options.stall_after)
    return run.lifecycle.seconds_since_progress / limit


def _process(run: Run) -> ProcessStatus:
    if not run.resources.processes:
        return "unknown"
    if not run.resources.gone:
        return "alive"
    launcher = run.launcher
    if launcher and (launcher.end.action if launcher.end else launcher.reporting):
        return "unknown"  # The launcher is restarting the job, or is about to say how it ended.
    return "gone" if run.resources.seconds_gone >= _grace(run) else "unknown"


def _grace(run: Run) -> float:
    return max(1.0, EXIT_GRACE_POLLS * run.options.interval)


def _output_is_final(run: Run, process: ProcessStatus, timeout: float) -> bool:
    silent = run.lifecycle.seconds_since_progress
    if process == "gone" or silent > timeout:
        return not run.launcher or silent > timeout
    if process == "alive" or any(pusher.reporting for pusher in run.pushers):
        return False
    gaps = run.lifecycle.timeout()
    return not gaps.known or silent > gaps.seconds(0)


def rank_signs(run: Run) -> list[RankSigns]:
    gpus, states = run.detectors.gpus, run.resources.processes
    heartbeat_timeout = min(HEARTBEAT_TIMEOUT, max(3.0, run.lifecycle.seconds_since_progress / 2))
    ranks = [
        RankSigns(
            rank=number,
            step=rank.writer.step,
            reporting=rank.seconds_since_heartbeat < heartbeat_timeout,
            status=states[rank.details.process].status if rank.details.process in states else None,
            gpu_idle=gpus.is_idle(rank.details.gpus[0]) if rank.details.gpus else None,
            where=rank.details.where,
            waiting=rank.details.waiting if rank.details.where else None,
            collectives=rank.details.collectives or (),
            world=rank.details.world,
        )
        for number, rank in sorted(run.ranks.items())
        if not run.training_over
    ]
    suspects = verdict.suspects if (verdict := collective_verdict(ranks)) else ()
    return [rank._replace(at_fault=True) if rank.rank in suspects else rank for rank in ranks]


def _silence(run: Run, process: ProcessStatus, timeout: float) -> Silence:
    launcher = run.launcher
    # The job's last step is printed too, so only output from well after it counts.
    recent = min(run.options.stall_after, run.lifecycle.seconds_since_progress / 2)
    printing = launcher is not None and launcher.seconds_since_entry < recent
    return Silence(
        seconds=run.lifecycle.seconds_since_progress,
        timeout=timeout,
        phase_timeout=PHASE_TIMEOUT_FACTOR * run.options.stall_after,
        progress_source=run.progress_source,
        step=run.step,
        stride=run.primary.stride if run.primary else 1,
        total=run.total_steps,
        process=process,
        # The process of a found job will tell its end, so silence before that is a hang.
        supervised=bool(run.pushers or (run.job and process == "alive" and not run.complete)),
        reporting=any(pusher.reporting for pusher in run.pushers),
        phase=run.phase,
        ranks=rank_signs(run),
        # The exporter may not see the traffic that the job's own command does.
        activity=max(
            filter(None, (run.resources.activity, launcher.details.activity if launcher else None)),
            default=None,
        ),
        gpus=run.detectors.gpus,
        complete=run.complete,
        starting=not run.lifecycle.timeout().known,
        moving=printing or any(each.details.working and each.reporting for each in run.pushers),
        is_blind=run.is_blind,
        fault=run.gpu_usage.fault,
    )
