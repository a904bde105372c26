"""What the relay learns from Prometheus: the values of a user's own rules, and whether it was down."""

import asyncio
import logging
import math
from collections.abc import Sequence

from msgspec.structs import replace

from trainmon.model.runbooks import RUNBOOKS
from trainmon.notify.alert import Alert
from trainmon.sources.poller import in_thread
from trainmon.sources.prometheus_api import Prometheus, PrometheusError

log = logging.getLogger(__name__)

TIMEOUT = 3.0


class OwnRules:
    def __init__(self, prometheus: Prometheus | None) -> None:
        self._prometheus = prometheus

    async def with_values(self, alerts: Sequence[Alert]) -> list[Alert]:
        if not (self._prometheus and any(alert.firing and alert.name not in RUNBOOKS for alert in alerts)):
            return list(alerts)
        try:
            active = (await asyncio.wait_for(in_thread(self._prometheus.get, "alerts"), TIMEOUT))["alerts"]
        except (PrometheusError, asyncio.TimeoutError) as error:
            log.warning("a message goes without its rule's value: %s", str(error) or "Prometheus is slow")
            return list(alerts)
        values = [(each["labels"].items(), float(each["value"])) for each in active]

        def with_value(alert: Alert) -> Alert:
            # Prometheus may have added its external labels on the way.
            value = next((value for labels, value in values if labels <= alert.labels.items()), None)
            if value is None or alert.name in RUNBOOKS:
                return alert
            return replace(alert, annotations={"value": f"{value:.6g}"} | alert.annotations)

        return [*map(with_value, alerts)]


# Outages of Prometheus. During one, Alertmanager expires its alerts and posts them as resolved.
MIN_GAP_SECONDS = 100.0  # No alert expires during a shorter outage.
LEASE_SECONDS = 300.0  # Prometheus sends each alert as valid for four minutes.


class PrometheusLiveness:
    """The times of Prometheus's scrapes. A relay that is never scraped trusts every resolution."""

    def __init__(self) -> None:
        self._last = self._last_before_gap = -math.inf

    def note(self, now: float) -> None:
        if now - self._last > MIN_GAP_SECONDS:
            self._last_before_gap = self._last
        self._last = now

    def may_have_lapsed(self, ended: float) -> bool:
        scrapes = (self._last, self._last_before_gap)
        return any(MIN_GAP_SECONDS < ended - each < LEASE_SECONDS for each in scrapes)
