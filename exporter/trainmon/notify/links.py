"""Where a message's link leads."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from trainmon.notify.alert import Alert

MAX_NAME = 600  # This counts percent-encoded bytes. WeCom allows 2,048 bytes for the whole message.


class Links(NamedTuple):
    page: str | None  # This is the exporter's address.
    grafana: str | None = None

    def to(self, alerts: Sequence[Alert]) -> str | None:
        runs = {quote(alert.labels.get("run", ""), safe="") for alert in alerts}
        run = runs.pop() if len(runs) == 1 and len(min(runs)) <= MAX_NAME else ""
        if self.grafana:
            board = "gpus" if all("gpu" in alert.labels for alert in alerts) else "overview"
            return f"{self.grafana.rstrip('/')}/d/trainmon-" + (f"run?var-run={run}" if run else board)
        return self.page and f"{self.page.rstrip('/')}/monitor" + (f"#/run/{run}" if run else "")
