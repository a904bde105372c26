"""Runs and their alerts as JSON, for `inspect` and the API."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.point import json_number
from trainmon.model.run import GIT_COMMIT
from trainmon.model.run_status import Notes
from trainmon.model.runbooks import RUNBOOKS
from trainmon.monitor.run.view import RunView


def alert_json(alert: AlertmanagerAlert) -> dict[str, Any]:
    found: dict[str, Any] = msgspec.to_builtins(alert) | {"title": alert.name, "advice": []}
    # Without its episode, a silence also holds when the same trouble comes back.
    found["labels"] = {name: value for name, value in alert.labels.items() if name != "episode"}
    if runbook := RUNBOOKS.get(alert.name):
        found |= {"title": runbook.title.en, "advice": [check.en for check in runbook.checks]}
        found["zh"] = {"title": runbook.title.zh, "advice": [check.zh for check in runbook.checks]}
        if runbook.problem:
            with suppress(KeyError):  # Someone's own rule may have taken one of our names.
                found["zh"]["message"] = runbook.problem.zh.format_map(alert.details)
    return found


def alerts_of(run: RunView, alerts: Iterable[AlertmanagerAlert]) -> Iterator[AlertmanagerAlert]:
    """Yield the alerts that name the run, and those about its GPUs or about no run at all that came while it ran."""
    for alert in alerts:
        meanwhile = run.began and run.began <= alert.time <= (run.last_alive or alert.time)
        concerns = alert.gpu in run.resources.gpu_usage.gpus if alert.gpu else not alert.run
        if alert.run == run.name or (meanwhile and concerns):
            yield alert


def run_json(run: RunView) -> dict[str, Any]:
    return dict(msgspec.to_builtins(run.status()))


def details_json(run: RunView, notes: Notes) -> dict[str, Any]:
    return notes_json(run, notes) | {
        "git_commit": run.setup.get(GIT_COMMIT),
        "logs": run.attached,
        "setup": run.setup,
        "config": run.config,
        "phase": run.phase,
        "ranks": len(run.rank_progress),
        "gpus": sorted(run.resources.gpu_usage.gpus),
        "began": run.began,
        "relaunches": run.relaunches,
        "stopped": run.last_alive,
        "points_seen": sum(scalar.count for _, scalar in run.scalars()),
        "scalar_tags": sorted({tag for tag, _ in run.scalars()}),
        "media": [
            {"kind": kind, "tag": tag, "steps": index.steps, "thinned": index.is_thinned}
            for (kind, tag), index in run.media.items()
        ],
        "summary": summary_json(run),
        "loss_note": loss_note(run),
        "account": run.account
        if run.tells_phases or run.account.keys() - {"starting", "training", "unseen"}
        else {},
        "goodput": run.goodput,
        "waits": [{"rank": each.rank, "data": each.data_wait, "peers": each.peer_wait} for each in run.paces],
    }


def notes_json(run: RunView, notes: Notes) -> dict[str, Any]:
    return {
        "title": notes.title,
        "tags": run.metadata.tags if notes.tags is None else notes.tags,
        "description": run.metadata.description if notes.description is None else notes.description,
    }


def loss_note(run: RunView) -> dict[str, str] | None:
    note = run.loss_note
    return note and note._asdict()


def summary_json(run: RunView) -> dict[str, Any] | None:
    if (summary := run.summary) is None:
        return None
    bests = {
        "best_eval_loss": summary.best_loss,
        "best_eval_accuracy": summary.best_accuracy,
        "best_score": summary.best_score,
    }
    return {name: best and {"value": best.value, "step": best.step} for name, best in bests.items()} | {
        "outcome": run.state,
        "duration": summary.duration,
        "seconds": summary.seconds,
        "account": summary.account,
        "goodput": summary.goodput,
        "lost_gpu_hours": summary.lost_gpu_hours,
        "joules": summary.joules,
        "advice": [advice.en for advice in summary.advice],
        "zh": {"advice": [advice.zh for advice in summary.advice]},
    }


def raw_scalars(run: RunView) -> list[dict[str, Any]]:
    return [
        {
            "dir": directory,
            "tag": tag,
            "count": scalar.count,
            "last_step": scalar.last.step,
            "last_value": json_number(scalar.last.value),
        }
        for (directory, tag), scalar in sorted(run.raw_scalars.items())
    ]
