"""What is kept after its source has forgotten it: Alertmanager's alerts, and the driver's XIDs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from trainmon.model.alertmanager_alert import AlertmanagerAlert
from trainmon.model.gpu import Gpu, XidEvent, XidUpdate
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


class XidCount(NamedTuple):
    count_so_far: int
    last: XidEvent


class XidLog:
    def __init__(self) -> None:
        self.counts: dict[tuple[str, int], XidCount] = {}  # Keyed by UUID and code.
        self._last_codes: dict[str, int] = {}
        self._watched: frozenset[Gpu] = frozenset()

    def take(self, update: XidUpdate) -> None:
        self._watched = update.watched
        for event in update.events:
            key = event.gpu.uuid, event.code
            earlier = self.counts[key].count_so_far if key in self.counts else 0
            self.counts[key] = XidCount(earlier + 1, event)
            self._last_codes[event.gpu.uuid] = event.code

    def last_code(self, gpu: Gpu) -> int | None:
        """Return the GPU's last XID. With none, return 0 if the GPU is watched and None if it is not."""
        return self._last_codes.get(gpu.uuid, 0 if gpu in self._watched else None)
