"""The value of an alert from a user's own rule, which Prometheus does not pass on to Alertmanager."""

import asyncio
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from trainmon.model.runbooks import RUNBOOKS
from trainmon.notify.alert import Alert
from trainmon.sources.prometheus_api import Prometheus, PrometheusError
from trainmon.sources.threads import in_thread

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
