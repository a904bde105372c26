"""Sends without Alertmanager, merged and quiet as Alertmanager would have it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping

from trainmon.model.runbooks import FOR_END
from trainmon.monitor.monitor import Monitor
from trainmon.notify.alert import MAX_REMEMBERED, Alert, Deduplicator
from trainmon.notify.cards import merge_faults
from trainmon.notify.conditions import GpuAlerts, run_alerts
from trainmon.notify.details import OwnMessages, RunDetails
from trainmon.notify.message import Links, Message
from trainmon.notify.render import render

GATHER_SECONDS = 10.0  # This is Alertmanager's `group_wait`.
QUIET_SECONDS = 300.0  # This is its `group_interval`.


class Announcer:
    """Decides when news goes out. It waits by a clock that nobody can set."""

    def __init__(self, announced: Deduplicator, language: str) -> None:
        self.announced, self._language = announced, language
        self._gathering: dict[tuple[str, str], float] = {}  # Each group has the time of its first news.
        self._quiet_until: dict[tuple[str, str], float] = {}
        self._epoch: float | None = None
        self._own_messages = OwnMessages()
        # A clock that is set back makes past events look recent again.
        self._past: deque[str] = deque(maxlen=MAX_REMEMBERED)
        self._faults: deque[tuple[str, str, float]] = deque(maxlen=MAX_REMEMBERED)

    def due(
        self,
        firing: Iterable[Alert],
        details: Callable[[Alert], RunDetails | None],
        links: Links,
        now: float,
        clock: float,
        *,
        last_chance: bool = False,
    ) -> list[Message]:
        self._follow_clock(now - clock)
        news = self._news({alert.key: alert for alert in firing}, now)
        self._quiet_until = {group: until for group, until in self._quiet_until.items() if until > clock}
        self._gathering = {group: self._gathering.get(group, clock) for group in map(_group, news)}
        free = [alert for alert in news if last_chance or _group(alert) not in self._quiet_until]
        by_name = defaultdict(list)
        for alert in free:
            by_name[alert.name].append(alert)
        ready = [
            alert
            for alerts in by_name.values()
            if last_chance or clock >= min(self._gathering[_group(each)] for each in alerts) + GATHER_SECONDS
            for alert in alerts
        ]
        self.announced.note(ready)
        self._past.extend(each.key for each in ready if not each.firing and each.get("episode"))
        known = [(alert, self._own_messages.untold(alert, details(alert))) for alert in ready]
        messages, known = merge_faults(known, self._faults, self._language, links)
        for name in by_name:
            group = [each for each in known if each[0].name == name]
            if message := render(group, self._language, links):
                self._quiet_until |= dict.fromkeys(
                    (_group(alert) for alert, _ in group), clock + QUIET_SECONDS
                )
                messages.append(message)
        return messages

    def _follow_clock(self, epoch: float) -> None:
        """When the time of day is set, the moment of our start moves with it."""
        if self.announced.since is not None and self._epoch is not None:
            self.announced.since += epoch - self._epoch
        self._epoch = epoch

    def _news(self, current: Mapping[str, Alert], now: float) -> list[Alert]:
        announced = self.announced.firing
        # A run that was set aside keeps the alerts that were sent under its former name.
        former = {
            _event(alert): alert
            for key, alert in announced.items()
            if key not in current and alert.get("episode")
        }
        kept = (each if key in announced else former.get(_event(each), each) for key, each in current.items())
        firing = {alert.key: alert for alert in kept}
        over = [alert.resolved(now) for key, alert in announced.items() if key not in firing]
        return [
            alert
            for alert in (*firing.values(), *over)
            if self.announced.is_news(alert) and not (alert.firing and alert.key in self._past)
        ]


class DirectNotifier:
    """Sends the exporter's own alerts."""

    def __init__(self, monitor: Monitor, gpus: GpuAlerts, hostname: str, announcer: Announcer) -> None:
        self._monitor, self._gpus, self._hostname, self._announcer = monitor, gpus, hostname, announcer

    def due(self, links: Links, now: float, clock: float, *, last_chance: bool = False) -> list[Message]:
        monitor, announced = self._monitor, self._announcer.announced.firing.values()
        firing = [alert for run in monitor.views() for alert in run_alerts(run, now)]
        # Until a run's files have been read again, what was said of it stands.
        firing += [alert for alert in announced if monitor.is_being_read(alert.labels.get("run", ""))]
        firing += self._gpus.firing(now)
        return self._announcer.due(firing, self._details, links, now, clock, last_chance=last_chance)

    def _details(self, alert: Alert) -> RunDetails | None:
        run = self._monitor.view(alert.labels.get("run", ""))
        if run is None and "gpu" not in alert.labels:
            return None
        return RunDetails(
            self._hostname, run=run.status() if run else None, cards=self._monitor.card_statuses()
        )


def _group(alert: Alert) -> tuple[str, str]:
    """Each run's trouble or stop has a quiet time of its own. Other ends share one, since a sweep has many."""
    shared = alert.get("severity") == "info" and alert.name != FOR_END["stopped"]
    return alert.name, "" if shared else alert.labels.get("run", "")


def _event(alert: Alert) -> tuple[str, str, str]:
    return alert.name, alert.get("run_id"), alert.get("episode")
