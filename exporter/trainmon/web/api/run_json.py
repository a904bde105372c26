"""Runs as JSON, for `inspect` and the API."""

import math
from typing import Any

from trainmon.model.push_protocol import RunMetadata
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
    contenders = {role: run.primary.scalars.contenders(role) for role in ROLES} if run.primary else {}
    return {
        "name": run.name,
        "state": run.lifecycle.state,
        "attempt": run.lifecycle.attempt,
        "step": run.step,
        "last_progress": run.lifecycle.last_progress,
        "metrics": {name: number(value) for name, value in metrics.items()},
        "roles": {role: tags[0] for role, tags in contenders.items() if len(tags) == 1},
        "ambiguous": {role: tags for role, tags in contenders.items() if len(tags) > 1},
        "cause": run.lifecycle.failure.cause if run.lifecycle.failure else None,
        "findings": [finding_json(episode) for episode in run.lifecycle.findings.episodes],
    }


def details_json(run: Run, notes: RunMetadata | None) -> dict[str, Any]:
    """`notes` are the tags and description as a user has edited them."""
    lifecycle, about = run.lifecycle, notes or run.about
    # Pushes outrank files, as in /metrics.
    roles = {
        role: tag
        for writer in reversed(run.writers)
        for role in ROLES
        if (tag := writer.scalars.tag_of(role))
    }
    by_tag = run.files.media.by_tag.items() if run.files else ()
    return {
        "roles": roles,
        "tags": about.tags,
        "description": about.description,
        "config": run.plan.config,
        "phase": run.phase,
        "ranks": len(run.ranks),
        "gpus": sorted(lifecycle.usage.gpus),
        "began": lifecycle.began,
        "relaunches": lifecycle.relaunches,
        "ended": lifecycle.ended,
        "stopped": lifecycle.stopped,
        "points_seen": sum(each.count for writer in run.writers for each in writer.scalars.by_tag.values()),
        "scalar_tags": sorted({tag for writer in run.writers for tag in writer.scalars.by_tag}),
        "media": [{"kind": kind, "tag": tag, "steps": index.steps} for (kind, tag), index in by_tag],
        "summary": summary_json(run),
    }


def summary_json(run: Run) -> dict[str, Any] | None:
    if not run.lifecycle.over:
        return None
    summary = summarize(run)
    bests = {"best_eval_loss": summary.best_loss, "best_eval_accuracy": summary.best_accuracy}
    return {name: best and {"value": best.value, "step": best.step} for name, best in bests.items()} | {
        "outcome": run.lifecycle.state,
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
