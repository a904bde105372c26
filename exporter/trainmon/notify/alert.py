"""Alerts as Alertmanager posts them or the exporter makes them, and which of them have been announced."""

from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Literal
from urllib.parse import parse_qs

import msgspec

from trainmon.model.runbooks import EVENT_SECONDS, RUNBOOKS


def at(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


class Alert(msgspec.Struct, frozen=True, rename="camel"):
    labels: dict[str, str]
    annotations: dict[str, str] = {}
    status: str = "firing"
    starts_at: datetime = msgspec.field(default_factory=lambda: datetime.now(timezone.utc))
    ends_at: datetime | None = None
    fingerprint: str = ""

    @property
    def name(self) -> str:
        return self.labels.get("alertname", "Alert")

    @property
    def firing(self) -> bool:
        return self.status != "resolved"

    @property
    def key(self) -> str:
        """The exporter's own alerts have the run's id, so they stay the same when the run's name changes."""
        run_id = self.annotations.get("run_id")
        return repr(sorted((self.labels | {"run": run_id} if run_id else self.labels).items()))

    def get(self, name: str) -> str:
        """What could change while an alert fires is an annotation, since a new label makes a new alert."""
        return self.labels.get(name) or self.annotations.get(name, "")

    @property
    def began(self) -> float:
        return self.starts_at.timestamp()

    @property
    def ended(self) -> float:
        return max(self.began, self.ends_at.timestamp() if self.ends_at else 0)

    @property
    def event_time(self) -> float:
        """When a run ended, which the rules put into the `episode` label of an alert about its end."""
        try:
            return float(self.get("episode"))
        except ValueError:
            return self.began

    def number(self, name: str) -> int | None:
        text = self.get(name)
        return int(text) if text.isdecimal() and len(text) < 10 else None

    def standing(self, since: float) -> "Alert":
        return msgspec.structs.replace(self, status="firing", starts_at=at(since), ends_at=None)

    def resolved(self, now: float) -> "Alert":
        return msgspec.structs.replace(self, status="resolved", ends_at=at(now))


MAX_REMEMBERED = 5000


class Deduplicator:
    """What has been announced. Alertmanager repeats a whole group when any of it changes; a person wants the news."""

    def __init__(self) -> None:
        self.firing: dict[str, Alert] = {}
        self.since: float | None = None  # What began before this is never news.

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


Status = Literal["firing", "resolved"]


class _PostedAlert(msgspec.Struct, rename="camel"):
    labels: dict[str, str]
    annotations: dict[str, str] | None = None
    status: Status | None = None
    starts_at: datetime | None = None
    ends_at: datetime | None = None
    fingerprint: str = ""
    generator_url: str = msgspec.field(default="", name="generatorURL")


class _Posted(msgspec.Struct, rename="camel"):
    alerts: list[_PostedAlert]
    status: Status = "firing"
    common_labels: dict[str, str] = {}
    common_annotations: dict[str, str] = {}


def posted_alerts(body: bytes) -> list[Alert]:
    """Parse a webhook's body. A field that an alert omits comes from its group."""
    group = msgspec.json.decode(body.decode("utf-8-sig"), type=_Posted)
    return [
        Alert(
            group.common_labels | each.labels,
            _expression(each) | group.common_annotations | (each.annotations or {}),
            each.status or group.status,
            _known(each.starts_at) or datetime.now(timezone.utc),
            _known(each.ends_at),
            each.fingerprint,
        )
        for each in group.alerts
    ]


def _expression(alert: _PostedAlert) -> dict[str, str]:
    """Prometheus links each alert to a graph of its rule's expression."""
    found = parse_qs(alert.generator_url.partition("?")[2]).get("g0.expr")
    return {"expression": found[0]} if found and alert.labels.get("alertname") not in RUNBOOKS else {}


def _known(time: datetime | None) -> datetime | None:
    """Return None for the year 1, which means "unknown", and for 9999, which means "never"."""
    return time.astimezone(timezone.utc) if time and 1970 < time.year < 9000 else None
