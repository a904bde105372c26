"""Sends from inside the exporter, merged and quiet as Alertmanager would have it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from trainmon.monitor.monitor import Monitor
from trainmon.notify.alert import Alert
from trainmon.notify.conditions import GpuAlerts, run_alerts
from trainmon.notify.deduplicator import Deduplicator
from trainmon.notify.details import RunDetails
from trainmon.notify.links import Links
from trainmon.notify.message import Message
from trainmon.notify.render import render

GATHER_SECONDS = 10.0  # Alertmanager's `group_wait`
QUIET_SECONDS = 300.0  # and its `group_interval`


class DirectNotifier:
    def __init__(
        self,
        monitor: Monitor,
        gpus: GpuAlerts,
        describe: Callable[[str], dict[str, Any] | None],
        language: str,
        announced: Deduplicator,
    ) -> None:
        """`describe` gives a run as the JSON API does, so that both routes send the same message."""
        self._monitor, self._gpus, self._describe, self._language = monitor, gpus, describe, language
        self._announced = announced
        self._gathering: dict[str, float] = {}  # by the alert's name: since when
        self._last_sent: dict[str, float] = {}

    def due(self, now: float, links: Links, *, last_chance: bool = False) -> list[Message]:
        news = self._news(now)
        self._gathering = {name: self._gathering.get(name, now) for name in news}
        messages = []
        for name, alerts in news.items():
            quiet_until = self._last_sent.get(name, -math.inf) + QUIET_SECONDS
            if last_chance or now >= max(self._gathering[name] + GATHER_SECONDS, quiet_until):
                self._announced.note(alerts)
                del self._gathering[name]
                if message := render(self._with_facts(alerts), self._language, links):
                    self._last_sent[name] = now
                    messages.append(message)
        return messages

    def _news(self, now: float) -> dict[str, list[Alert]]:
        of_runs = (alert for run in self._monitor.runs.values() for alert in run_alerts(run, now))
        firing = {alert.key: alert for alert in (*of_runs, *self._gpus.firing(now))}
        # After a restart, nothing is known of a run until its files have been read again.
        unread = {run.name for run in self._monitor.runs.values() if not run.caught_up}
        over = [
            alert.resolved(now)
            for key, alert in self._announced.firing.items()
            if key not in firing and alert.labels.get("run") not in unread
        ]
        news = defaultdict(list)
        for alert in filter(self._announced.is_news, (*firing.values(), *over)):
            news[alert.name].append(alert)
        return news

    def _with_facts(self, alerts: Sequence[Alert]) -> list[tuple[Alert, RunDetails | None]]:
        described = (self._describe(each.labels["run"]) if "run" in each.labels else None for each in alerts)
        return [
            (alert, msgspec.convert(run, RunDetails) if run else None)
            for alert, run in zip(alerts, described, strict=True)
        ]
