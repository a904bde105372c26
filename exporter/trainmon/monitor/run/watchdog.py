"""Decides, as time passes, whether a run has stalled, failed or ended."""

from dataclasses import replace
from typing import Literal

from trainmon.detect.hangs import RankSigns, Silence, judge
from trainmon.detect.timeout import PATIENT_FLOORS
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Text, join
from trainmon.monitor.run.run import Run

LAST_WORDS_POLLS = 2  # a process that has exited may have logs that we have yet to read
# A run that may only be in a long evaluation, with an error that it caught, gets this many floors.
ERROR_FLOORS = 1 / 4
REPORT_SECONDS = 15.0  # a client that lives reports more often than this
GIVE_UP_SECONDS = 24 * 3600.0
UNSEEN = Text(
    "trainmon was not running when it stopped, so it may also have finished: see its own output.",
    "任务停止时 trainmon 未在运行，因此它也可能已正常结束：请查看任务自身的输出。",
)


def pass_time(run: Run, seconds: float, now: float) -> None:
    """Count time in which progress would have been seen, and judge the silence."""
    life, options = run.life, run.options
    if not run.ready or life.over:
        return
    life.wait(seconds, now)
    run.resources.pass_time(seconds)
    for pusher in run.pushers:
        pusher.unheard += seconds
    if life.state == "paused" and all(pusher.unheard < run.deadline for pusher in run.pushers):
        life.silence = 0.0
        return
    process = _process(run)
    if run.launcher and run.ranks and process != "gone" and all(rank.end for rank in run.ranks.values()):
        life.silence = min(life.silence, run.launcher.unheard)  # training is over, and the command goes on
    if process != "gone" and life.silence < min(run.deadline, ERROR_FLOORS * options.stall_after):
        return
    if run.consoles.error and _error_was_the_end(run, process):
        since, diagnosis = run.consoles.error
        life.notice(since)
        run.fail(diagnosis, now if life.watched else since)
        return
    silence = _signs(run, process)
    verdict = judge(silence)
    if verdict is None:
        return
    due = now - max(0.0, life.silence - run.deadline)
    doubt = UNSEEN if life.unheard_since_restart and run.pushers else None
    if verdict.finding is None:
        life.end("finished" if verdict.state == "finished" else "ended", due)
    elif process == "gone" and run.pushers:
        run.fail(Diagnosis(), now, doubt)  # it would have said goodbye unless it was killed
    else:
        finding = replace(verdict.finding, message=join(verdict.finding.message, doubt))
        life.stall(finding, now if life.watched else due)
        reporting = any(pusher.unheard < REPORT_SECONDS for pusher in run.pushers)
        if not life.watched or (life.silence > GIVE_UP_SECONDS and process != "alive" and not reporting):
            life.end("ended", due)  # dated back, so that it is not announced


def _process(run: Run) -> Literal["alive", "gone", "unknown"]:
    if not run.resources.processes:
        return "unknown"
    if not run.resources.gone:
        return "alive"
    launcher = run.launcher
    if launcher and (launcher.end.action if launcher.end else launcher.unheard < REPORT_SECONDS):
        return "unknown"  # it has ended the job in order to restart it, or is about to say how the job ended
    return (
        "gone" if run.resources.gone_for >= max(1.0, LAST_WORDS_POLLS * run.options.interval) else "unknown"
    )


def _error_was_the_end(run: Run, process: str) -> bool:
    if process == "gone" or run.life.silence > run.deadline:
        return not run.launcher or run.life.silence > run.deadline
    if process == "alive" or any(pusher.unheard < REPORT_SECONDS for pusher in run.pushers):
        return False
    rhythm = run.life.rhythm()
    return not rhythm.known or run.life.silence > rhythm.deadline(0)


def rank_signs(run: Run) -> list[RankSigns]:
    gpus, states = run.checks.gpus, run.resources.processes
    return [
        RankSigns(
            rank=number,
            step=rank.track.step,
            reporting=rank.unheard < min(REPORT_SECONDS, max(3.0, run.life.silence / 2)),
            status=states[rank.details.process].status if rank.details.process in states else None,
            gpu_idle=gpus.is_idle(rank.details.gpus[0]) if rank.details.gpus else None,
            where=rank.details.where,
            waiting=rank.details.waiting if rank.details.where else None,
        )
        for number, rank in sorted(run.ranks.items())
    ]


def _signs(run: Run, process: Literal["alive", "gone", "unknown"]) -> Silence:
    return Silence(
        seconds=run.life.silence,
        deadline=run.deadline,
        patience=PATIENT_FLOORS * run.options.stall_after,
        told_by=run.told_by,
        step=run.step,
        stride=run.lead.stride if run.lead else 1,
        total=run.total_steps,
        process=process,
        supervised=bool(run.pushers),
        phase=run.phase,
        ranks=rank_signs(run),
        activity=run.resources.activity,
        gpus=run.checks.gpus,
    )
