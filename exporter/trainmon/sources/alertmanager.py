"""The alerts that Alertmanager holds, for the page."""

import urllib.request
from collections.abc import Iterator
from datetime import datetime

import msgspec

from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.errors import SourceError

TIMEOUT = 5.0
NON_CRITICAL = ("warning", "info", "none")  # Any other severity reaches a chat.
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class _Alert(msgspec.Struct, rename="camel"):
    fingerprint: str
    starts_at: datetime
    labels: dict[str, str]
    annotations: dict[str, str] = {}


def poll_alerts(url: str) -> Iterator[list[AlertmanagerAlert]]:
    try:
        with _direct.open(
            f"{url.rstrip('/')}/api/v2/alerts?silenced=false&inhibited=false", timeout=TIMEOUT
        ) as answer:
            alerts = msgspec.json.decode(answer.read(), type=list[_Alert])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SourceError(f"cannot ask Alertmanager for its alerts: {error}") from None
    yield [
        AlertmanagerAlert(
            id=f"{each.fingerprint}/{each.starts_at.timestamp()}",
            name=each.labels.get("alertname", ""),
            severity=severity if (severity := each.labels.get("severity")) in NON_CRITICAL else "critical",
            run=each.labels.get("run") or each.annotations.get("run", ""),
            gpu=each.labels.get("UUID", ""),
            details=each.annotations | each.labels,
            message=each.annotations.get("description") or each.annotations.get("summary", ""),
            time=each.starts_at.timestamp(),
        )
        for each in alerts
    ]
