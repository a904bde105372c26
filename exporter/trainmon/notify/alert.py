"""An alert, as Alertmanager posts it and as the exporter makes it when there is no Alertmanager."""

from datetime import datetime, timezone

import msgspec

# The rules keep a passing event firing for this long. It outlasts the quiet time, so that none falls into it.
EVENT_SECONDS = 600.0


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
        return repr(sorted(self.labels.items()))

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
