"""Runs as JSON, for `inspect` and the API."""

import math
from typing import Any

from trainmon.model.push_protocol import About
from trainmon.model.tags import ROLES
from trainmon.monitor.run.findings import Episode
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.summary import summarize

SUMMED_OVER_RANKS = ("samples_total", "samples_per_second", "tokens_total", "tokens_per_second")


def number(value: float) -> float | str:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"


def run_json(run: Run) -> dict[str, Any]:
    metrics: dict[str, float] = {}
    for _, values, _ in run.measurements():
        for name, value in values.items():
            if name in SUMMED_OVER_RANKS:
                metrics[name] = metrics.get(name, 0) + value
            else:
                metrics.setdefault(name, value)
    contenders = {role: run.lead.scalars.contenders(role) for role in ROLES} if run.lead else {}
    return {
        "name": run.name,
        "state": run.life.state,
        "attempt": run.life.attempt,
        "step": run.step,
        "last_progress": run.life.last_progress,
        "metrics": {name: number(value) for name, value in metrics.items()},
        "roles": {role: tags[0] for role, tags in contenders.items() if len(tags) == 1},
        "ambiguous": {role: tags for role, tags in contenders.items() if len(tags) > 1},
        "cause": run.life.failure.cause if run.life.failure else None,
        "findings": [finding_json(episode) for episode in run.life.findings.episodes],
    }


def details_json(run: Run, notes: About | None) -> dict[str, Any]:
    """`notes` are the tags and description as a user has edited them."""
    life, about = run.life, notes or run.about
    # Pushes outrank files, as in /metrics.
    roles = {
        role: tag for track in reversed(run.tracks) for role in ROLES if (tag := track.scalars.tag_of(role))
    }
    shelves = run.files.media.shelves.items() if run.files else ()
    return {
        "roles": roles,
        "tags": about.tags,
        "description": about.description,
        "config": run.plan.config,
        "phase": run.phase,
        "ranks": len(run.ranks),
        "gpus": sorted(life.usage.gpus),
        "began": life.began,
        "relaunches": life.relaunches,
        "ended": life.ended,
        "stopped": life.stopped,
        "points_seen": sum(each.count for track in run.tracks for each in track.scalars.by_tag.values()),
        "scalar_tags": sorted({tag for track in run.tracks for tag in track.scalars.by_tag}),
        "media": [{"kind": kind, "tag": tag, "steps": shelf.steps} for (kind, tag), shelf in shelves],
        "summary": summary_json(run),
    }


def summary_json(run: Run) -> dict[str, Any] | None:
    if not run.life.over:
        return None
    summary = summarize(run)
    bests = {"best_eval_loss": summary.best_loss, "best_eval_accuracy": summary.best_accuracy}
    return {name: best and {"value": best.value, "step": best.step} for name, best in bests.items()} | {
        "outcome": run.life.state,
        "duration": summary.duration,
        "seconds": summary.seconds,
        "joules": summary.joules,
        "advice": [advice.en for advice in summary.advice],
        "zh": {"advice": [advice.zh for advice in summary.advice]},
    }


def finding_json(episode: Episode) -> dict[str, Any]:
    finding = episode.finding
    return {
        "kind": finding.kind,
        "step": finding.step,
        "severity": finding.severity,
        "time": episode.time,
        "active": episode.cleared is None,
        "message": finding.message.en,
        "evidence": finding.evidence,
        "advice": [advice.en for advice in finding.advice],
        "action": finding.action and finding.action.en,
        "zh": {
            "message": finding.message.zh,
            "advice": [advice.zh for advice in finding.advice],
            "action": finding.action and finding.action.zh,
        },
    }


def raw_scalars(run: Run) -> list[dict[str, Any]]:
    return [
        {
            "dir": directory,
            "tag": tag,
            "count": scalar.count,
            "last_step": scalar.last.step,
            "last_value": number(scalar.last.value),
        }
        for (directory, tag), scalar in sorted(run.files.raw.items() if run.files else ())
    ]
