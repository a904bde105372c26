"""Alertmanager's alerts, kept after it has forgotten them."""

from collections.abc import Iterable
from dataclasses import replace

from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.runbooks import FOR_END, FOR_KIND

MAX_ALERTS = 500
# These alerts repeat the exporter's own findings and run endings, with less detail.
DUPLICATES = {*FOR_KIND.values(), *FOR_END.values()}


def merged(
    known: Iterable[AlertmanagerAlert], firing: Iterable[AlertmanagerAlert]
) -> list[AlertmanagerAlert]:
    alerts = {alert.id: replace(alert, active=False) for alert in known}
    for alert in firing:
        # A silenced duplicate is kept, since nothing else records that no message was sent.
        if alert.severity != "none" and (alert.silence or alert.name not in DUPLICATES):
            alerts[alert.id] = alert
        else:
            alerts.pop(alert.id, None)
    return sorted(alerts.values(), key=lambda alert: (alert.active, alert.time))[-MAX_ALERTS:]
