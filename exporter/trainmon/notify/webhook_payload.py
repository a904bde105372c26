"""Alertmanager's webhook, also as people write it by hand."""

from datetime import datetime, timezone
from typing import Literal
from urllib.parse import parse_qs

import msgspec

from trainmon.model.runbooks import RUNBOOKS
from trainmon.notify.alert import Alert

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
