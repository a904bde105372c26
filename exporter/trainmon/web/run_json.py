"""Runs as JSON, for `inspect` and the API."""

import math
from typing import Any

from trainmon.model.tags import ROLES
from trainmon.monitor.findings import Episode
from trainmon.monitor.run import Run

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
