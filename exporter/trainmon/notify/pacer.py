"""Decides when alerts go out where there is no Alertmanager, as it would. It waits by a clock that nobody can set."""

from collections.abc import Callable, Iterable

from trainmon.model.finding import GATHER_SECONDS
from trainmon.model.runbooks import SHARED_ENDS
from trainmon.notify.alert import Alert
from trainmon.notify.details import RunDetails
from trainmon.notify.notifier import Notifier

QUIET_SECONDS, QUIET_ENDS_SECONDS = 300.0, 20.0  # These are Alertmanager's `group_interval`.


class Pacer:
    def __init__(self, notifier: Notifier) -> None:
        self._notifier = notifier
        self._gathering: dict[tuple[str, str], float] = {}  # Each group has the time of its first news.
        self._quiet_until: dict[tuple[str, str], float] = {}
        self._epoch: float | None = None

    def take(
        self,
        firing: Iterable[Alert],
        details: Callable[[Alert], RunDetails | None],
        now: float,
        clock: float,
        hurries: Callable[[Alert], bool] | None = None,
    ) -> None:
        """Call it often, with all that fires. An alert that `hurries` waits for nothing."""
        announced, current = self._notifier.announced, {alert.key: alert for alert in firing}
        if announced.since is not None and self._epoch is not None:
            # When the time of day is set, our start moves with it.
            announced.since += now - clock - self._epoch
        self._epoch = now - clock
        over = [alert.resolved(now) for key, alert in announced.firing.items() if key not in current]
        news = [*filter(self._notifier.is_news, (*current.values(), *over))]
        self._quiet_until = {group: until for group, until in self._quiet_until.items() if until > clock}
        self._gathering = {group: self._gathering.get(group, clock) for group in map(_group, news)}
        free = {alert.key for alert in news if _group(alert) not in self._quiet_until}
        due = {
            alert.name
            for alert in news
            if alert.key in free and clock >= self._gathering[_group(alert)] + GATHER_SECONDS
        }
        ready = [
            each for each in news if (each.key in free and each.name in due) or (hurries and hurries(each))
        ]
        ready.sort(key=lambda each: each.name in SHARED_ENDS)  # A sweep's end sums up what came before it.
        for alert in self._notifier.tell([(each, details(each)) for each in ready]) if ready else ():
            quiet = QUIET_ENDS_SECONDS if alert.name in SHARED_ENDS else QUIET_SECONDS
            self._quiet_until[_group(alert)] = clock + quiet


def _group(alert: Alert) -> tuple[str, str]:
    return alert.name, "" if alert.name in SHARED_ENDS else alert.get("run_id")
