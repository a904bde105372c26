"""Decides, as time passes, whether a run has stalled, failed or ended."""

from dataclasses import replace
from typing import Literal

from trainmon.detect.hangs import RankSigns, Silence, judge
from trainmon.detect.timeout import PHASE_TIMEOUT_FACTOR
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized, join
from trainmon.monitor.run.run import Run

EXIT_GRACE_POLLS = 2  # a process that has exited may have logs that we have yet to read
# A run that may only be in a long evaluation, with an error that it caught, gets this many floors.
ERROR_TIMEOUT_FACTOR = 1 / 4
HEARTBEAT_TIMEOUT = 15.0  # a client that lives reports more often than this
GIVE_UP_SECONDS = 24 * 3600.0
UNSEEN = Localized(
    "trainmon was not running when it stopped, so it may also have finished: see its own output.",
    "任务停止时 trainmon 未在运行，因此它也可能已正常结束：请查看任务自身的输出。",
)


def check_timeouts(run: Run, seconds: float, now: float) -> None:
    """Count time in which progress would have been seen, and judge the silence."""
    lifecycle, options = run.lifecycle, run.options
    if not run.caught_up or lifecycle.over:
        return
    lifecycle.wait(seconds, now)
    run.resources.pass_time(seconds)
    for pusher in run.pushers:
        pusher.seconds_since_heartbeat += seconds
    if lifecycle.state == "paused" and all(
        pusher.seconds_since_heartbeat < run.deadline for pusher in run.pushers
    ):
        lifecycle.silence = 0.0
        return
    process = _process(run)
    if run.launcher and run.ranks and process != "gone" and all(rank.end for rank in run.ranks.values()):
        lifecycle.silence = min(lifecycle.silence, run.launcher.seconds_since_heartbeat)
    if process != "gone" and lifecycle.silence < min(
        run.deadline, ERROR_TIMEOUT_FACTOR * options.stall_after
    ):
        return
    if run.consoles.error and _error_was_the_end(run, process):
        since, diagnosis = run.consoles.error
        lifecycle.notice(since)
        run.fail(diagnosis, now if lifecycle.alertable else since)
        return
    silence = _signs(run, process)
    verdict = judge(silence)
    if verdict is None:
        return
    due = now - max(0.0, lifecycle.silence - run.deadline)
    doubt = UNSEEN if lifecycle.unheard_since_restart and run.pushers else None
    if verdict.finding is None:
        lifecycle.end("finished" if verdict.state == "finished" else "ended", due)
    elif process == "gone" and run.pushers:
        run.fail(Diagnosis(), now, doubt)  # it would have said goodbye unless it was killed
    else:
        finding = replace(verdict.finding, message=join(verdict.finding.message, doubt))
        lifecycle.stall(finding, now if lifecycle.alertable else due)
        reporting = any(pusher.seconds_since_heartbeat < HEARTBEAT_TIMEOUT for pusher in run.pushers)
        if not lifecycle.alertable or (
            lifecycle.silence > GIVE_UP_SECONDS and process != "alive" and not reporting
        ):
            lifecycle.end("ended", due)  # dated back, so that it is not announced


def _process(run: Run) -> Literal["alive", "gone", "unknown"]:
    if not run.resources.processes:
        return "unknown"
    if not run.resources.gone:
        return "alive"
    launcher = run.launcher
    if launcher and (
        launcher.end.action if launcher.end else launcher.seconds_since_heartbeat < HEARTBEAT_TIMEOUT
    ):
        return "unknown"  # it has ended the job in order to restart it, or is about to say how the job ended
    return (
        "gone" if run.resources.gone_for >= max(1.0, EXIT_GRACE_POLLS * run.options.interval) else "unknown"
    )


def _error_was_the_end(run: Run, process: str) -> bool:
    if process == "gone" or run.lifecycle.silence > run.deadline:
        return not run.launcher or run.lifecycle.silence > run.deadline
    if process == "alive" or any(
        pusher.seconds_since_heartbeat < HEARTBEAT_TIMEOUT for pusher in run.pushers
    ):
        return False
    rhythm = run.lifecycle.timeout()
    return not rhythm.known or run.lifecycle.silence > rhythm.deadline(0)


def rank_signs(run: Run) -> list[RankSigns]:
    gpus, states = run.detectors.gpus, run.resources.processes
    return [
        RankSigns(
            rank=number,
            step=rank.writer.step,
            reporting=rank.seconds_since_heartbeat
            < min(HEARTBEAT_TIMEOUT, max(3.0, run.lifecycle.silence / 2)),
            status=states[rank.details.process].status if rank.details.process in states else None,
            gpu_idle=gpus.is_idle(rank.details.gpus[0]) if rank.details.gpus else None,
            where=rank.details.where,
            waiting=rank.details.waiting if rank.details.where else None,
        )
        for number, rank in sorted(run.ranks.items())
    ]


def _signs(run: Run, process: Literal["alive", "gone", "unknown"]) -> Silence:
    return Silence(
        seconds=run.lifecycle.silence,
        deadline=run.deadline,
        patience=PHASE_TIMEOUT_FACTOR * run.options.stall_after,
        progress_source=run.progress_source,
        step=run.step,
        stride=run.primary.stride if run.primary else 1,
        total=run.total_steps,
        process=process,
        supervised=bool(run.pushers),
        phase=run.phase,
        ranks=rank_signs(run),
        activity=run.resources.activity,
        gpus=run.detectors.gpus,
    )
