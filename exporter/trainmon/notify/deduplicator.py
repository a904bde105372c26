"""What has been announced. Alertmanager repeats a whole group when any of it changes; a person wants the news."""

from collections.abc import Iterable

from trainmon.notify.alert import EVENT_SECONDS, Alert

MAX_REMEMBERED = 5000


class Deduplicator:
    def __init__(self, firing: Iterable[Alert] = (), since: float | None = None) -> None:
        """What began before `since` is never news."""
        self.firing = {alert.key: alert for alert in firing}
        self.since = since

    def is_news(self, alert: Alert) -> bool:
        known = self.firing.get(alert.key)
        if not alert.firing:
            return known is not None
        if self.since is not None and alert.began < self.since:
            return False
        # Alertmanager holds back the end of a silenced alert, so a much later start is a new occurrence.
        return known is None or alert.began > known.began + EVENT_SECONDS

    def note(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts:
            self.firing.pop(alert.key, None)
            if alert.firing:
                self.firing[alert.key] = alert
        for key in list(self.firing)[:-MAX_REMEMBERED]:
            del self.firing[key]
