"""Sends from inside the exporter, merged and quiet as Alertmanager would have it."""

import math
from collections import defaultdict
from collections.abc import Sequence

from trainmon.model.run import base_name
from trainmon.monitor.monitor import Monitor
from trainmon.notify.alert import Alert
from trainmon.notify.conditions import GpuAlerts, run_alerts
from trainmon.notify.deduplicator import Deduplicator
from trainmon.notify.details import RunDetails
from trainmon.notify.links import Links
from trainmon.notify.message import Message
from trainmon.notify.render import render

GATHER_SECONDS = 10.0  # This is Alertmanager's `group_wait`.
QUIET_SECONDS = 300.0  # This is its `group_interval`.


class DirectNotifier:
    def __init__(
        self,
        monitor: Monitor,
        gpus: GpuAlerts,
        hostname: str,
        language: str,
        announced: Deduplicator,
    ) -> None:
        self._monitor, self._gpus, self._hostname, self._language = monitor, gpus, hostname, language
        self._announced = announced
        self._gathering: dict[str, float] = {}  # Each alert's name has the time of its first news.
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
                if message := render(self._with_details(alerts), self._language, links):
                    self._last_sent[name] = now
                    messages.append(message)
        return messages

    def _news(self, now: float) -> dict[str, list[Alert]]:
        announced = self._announced.firing
        current = {alert.key: alert for run in self._monitor.views() for alert in run_alerts(run, now)}
        # A run that was set aside keeps the alerts that were sent under its former name.
        former = {_event(alert): alert for key, alert in announced.items() if key not in current}
        kept = (each if key in announced else former.get(_event(each), each) for key, each in current.items())
        firing = {alert.key: alert for alert in kept}
        firing |= {alert.key: alert for alert in self._gpus.firing(now)}
        over = [
            alert.resolved(now)
            for key, alert in announced.items()
            if key not in firing and not self._monitor.is_being_read(alert.labels.get("run", ""))
        ]
        news = defaultdict(list)
        for alert in filter(self._announced.is_news, (*firing.values(), *over)):
            news[alert.name].append(alert)
        return news

    def _with_details(self, alerts: Sequence[Alert]) -> list[tuple[Alert, RunDetails | None]]:
        runs = (self._monitor.view(alert.labels.get("run", "")) for alert in alerts)
        return [
            (alert, RunDetails(self._hostname, run=run.status()) if run else None)
            for alert, run in zip(alerts, runs, strict=True)
        ]


def _event(alert: Alert) -> tuple[str, str, str]:
    return alert.name, base_name(alert.get("run")), alert.get("episode")
