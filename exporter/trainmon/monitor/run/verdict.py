"""Gathers a run's evidence, and lets the table of outcomes decide. No other place ends a run that is watched."""

import signal
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.console.last_words import with_last_words
from trainmon.detect.outcome import Evidence, Quiet, Verdict, cause_of, outcome
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized
from trainmon.model.host import ProcessState
from trainmon.model.logs import EndProof
from trainmon.model.push_protocol import End
from trainmon.monitor.run.lifecycle import Ended, Stopped
from trainmon.monitor.run.log import Log
from trainmon.monitor.run.output import ERROR_SLACK
from trainmon.monitor.run.run import Run

KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


def judge(
    run: Run, time: float, seen: Evidence | None = None, remark: Localized | None = None
) -> Verdict | None:
    """End the run at that time, if the evidence says so. A stall is only returned."""
    seen, lifecycle = seen or evidence_of(run), run.lifecycle
    verdict = outcome(seen)
    if verdict == "finished":
        run.finish(time)
    elif verdict == "stopped":
        lifecycle.apply(Stopped(time, seen.stopped_by or "SIGINT"))
    elif verdict == "ended":
        lifecycle.apply(Ended(time))
    elif verdict == "failed":
        cause, known = with_last_words(cause_of(seen), run.last_output), lifecycle.failure
        if known and known.traceback == cause.traceback:
            cause = replace(cause, versions=known.versions or cause.versions)
        if cause != known:
            run.fail(cause, time, remark)
    elif verdict == "stalled":  # The stall must not count for its speed and its time left.
        for writer in run.writers:
            writer.restart(relaunched=False)
    if lifecycle.over and not run.pushers:
        run.exit_status = seen.exit_status
    return verdict


def evidence_of(run: Run, quiet: Quiet | None = None, *, output_is_final: bool = False) -> Evidence:
    """The last lines of a job's output count only once no more are expected, since it may have caught an error."""
    lifecycle, logs = run.lifecycle, run.logs_with_the_end
    error = run.fatal_error
    # Long after a finish, an error in the same log is another program's.
    is_late = error and lifecycle.state == "finished" and error.time > (lifecycle.ended or 0) + run.timeout
    known = [lifecycle.failure, error.diagnosis if error and not is_late else None]
    is_final = output_is_final or lifecycle.over
    ends = {log.end for log in logs} | ({"reached"} if run.complete else set())
    if error or (run.resources.processes and not (quiet or is_final)):
        ends = {"reached" if end == "said" else end for end in ends}  # It may yet fail in its last save.
    seen = Evidence(
        stopped_by="SIGINT" if is_final and run.interrupted_at else None,
        error=_best(known) if is_final else None,
        end=next((end for end in get_args(EndProof) if end in ends), None),
        step=run.step,
        total=run.total_steps,
        stride=run.primary.stride if run.primary else 1,
        quiet=quiet or ("overdue" if lifecycle.over else None),
        fault=run.gpu_usage.fault,
        room=run.gpu_usage.room,
    )
    if run.pushers:
        return _with_reports(seen, run)
    exits = run.resources.exits
    status = (
        exits[0] if quiet == "gone" and len(set(exits)) == 1 else run.exit_status if lifecycle.over else None
    )
    seen = replace(seen, exit_status=status, indirect=True)
    shares_output = run.job and any(each.is_mixed for each in run.job.outputs.values())
    if quiet == "gone" and (shares_output or not any(log.source == "console" for log in run.logs)):
        seen = _with_last_output(seen, run.resources.processes.values())
    for log in run.recent_logs:
        seen = _with_tracker(seen, run, log)
    return seen


def _with_reports(seen: Evidence, run: Run) -> Evidence:
    """A launcher has the last word. But one failed rank fails the run at once, unless the job is being stopped."""
    launcher, ranks = run.launcher, [rank for _, rank in sorted(run.ranks.items())]
    ends = [rank.end for rank in ranks if rank.end]
    final = launcher.end if launcher else None
    if launcher and launcher.details.stopping and not final:
        was_killed = seen.quiet == "gone" or not launcher.reporting  # The user found it too slow to stop.
        return replace(seen, stopped_by="SIGTERM" if was_killed else None, error=None, supervised=True)
    comes_back = launcher and final and final.action and final.outcome != "failed" and not launcher.is_later
    if comes_back and run.lifecycle.state == "stalled":
        return replace(seen, error=None, supervised=True)  # It stays stalled until its relaunch.
    if launcher and final and final.outcome == "finished" and not (ends or seen.is_at_total):
        # The 0 of a program says nothing of a worker that it has started, and that has not reported.
        own = launcher.details.process and launcher.details.process.pid
        is_others = all(rank.details.lineage[:1] not in ([], [own]) for rank in ranks)
        final = replace(final, unknown=True) if ranks and is_others else final
    if final and not final.unknown:
        ends, is_whole = [final], True
        seen = replace(seen, error=None)  # It has read the same output, and knew the exit status too.
    else:
        is_whole = len(ends) == len(ranks) and bool(ends) and (final is not None or launcher is None)
    known = run.resources.processes
    states = [known[rank.details.process] for rank in ranks if rank.details.process in known]
    if seen.quiet == "gone" or (final and final.unknown):
        seen = replace(
            seen, exit_status=next((each.exit_status for each in states if each.exit_status), None)
        )
    if seen.quiet == "gone" and not (launcher or is_whole):
        seen = _with_last_output(seen, states)
    if final and final.unknown and run.shown and not (ranks or run.is_certain(run.shown.run_path)):
        seen = replace(seen, end=None, total=None)  # A guessed log proves no success.
    if failures := [end for end in ends if end.outcome == "failed"]:
        return with_failure(seen, run, failures[-1])
    return replace(
        seen,
        stopped_by=next((end.stopped_by for end in ends if end.stopped_by and (final or not launcher)), None),
        said=ends[0].outcome if is_whole else None,  # Often only the first rank calls `finish`.
        quiet="left" if final else seen.quiet,
        end=seen.end or ("reached" if final and final.outcome == "finished" else None),
        supervised=not is_whole and (bool(ranks) or final is None),
    )


def _with_last_output(seen: Evidence, states: Iterable[ProcessState]) -> Evidence:
    """An abort leaves its cause only in the standard error. After a kill or a success, an error there is another job's."""
    if seen.error or seen.exit_status == 0 or seen.signal_number in KILLS:
        return seen
    return replace(seen, error=_best([_diagnose(each.last_output) for each in states]))


def with_failure(seen: Evidence, run: Run, end: End) -> Evidence:
    logged = run.error.diagnosis if run.error else None
    return replace(seen, said="failed", error=_best([end.diagnosis, logged, run.lifecycle.failure]))


def _with_tracker(seen: Evidence, run: Run, log: Log) -> Evidence:
    """Both trackers record a success after `raise SystemExit(3)` and `finally: finish()`, so one must be plausible."""
    tracker, last = log.tracker, run.shown and run.shown.last_point
    if not (tracker and (exit := tracker.exit)) or (last and last.time > tracker.last_record + ERROR_SLACK):
        return seen
    error = _diagnose(exit.output_after)
    is_short = (
        not exit.trained and seen.total is not None and (seen.step or 0) + tracker.widest_gap < seen.total
    )
    is_complete = exit.outcome == "finished" and (exit.trained or seen.total) and not is_short
    if not is_complete and (exit.outcome == "stopped" or b"KeyboardInterrupt" in exit.output_after):
        return replace(seen, stopped_by="SIGINT")
    if exit.outcome == "failed":
        logged = run.error.diagnosis if run.error else None
        found = [error, _diagnose(exit.output_before + exit.output_after), logged]
        return replace(seen, said="failed", error=_best(found) or Diagnosis(evidence=exit.evidence))
    if error and (error.cause != "python_exception" or is_short):
        return replace(seen, error=error)
    # Otherwise it may as well have stopped early, or survived the exception.
    is_plausible = is_complete or (exit.outcome == "finished" and not (error or is_short))
    return replace(seen, end="said") if is_plausible else replace(seen, said="ended")


def _best(diagnoses: list[Diagnosis | None]) -> Diagnosis | None:
    """Return the first that names a cause, or else the first."""
    return min(filter(None, diagnoses), key=lambda each: each.cause == "none", default=None)


def _diagnose(output: bytes) -> Diagnosis | None:
    """A printed NaN is left out, since the points show it and it ends no job."""
    diagnoser = Diagnoser()
    diagnoser.feed(output)
    found = diagnoser.result()
    return None if found.cause == "none" or (found.cause == "nan_loss" and b"Error" not in output) else found
