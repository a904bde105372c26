"""Alertmanager's alerts as the page shows them, with their runbooks' words."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from trainmon.model.alertmanager_alert import AlertmanagerAlert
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
