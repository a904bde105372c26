"""Whether a run's messages have left. `trainmon run` asks before it stops a job, and before it exits."""

import time
from collections.abc import Iterable, Sequence

import msgspec

from trainmon.model.run import base_name
from trainmon.model.run_status import RunStatus
from trainmon.monitor.run.view import RunView
from trainmon.notify.alert import Alert, Deduplicator
from trainmon.notify.asking import Asker
from trainmon.notify.conditions import run_alerts
from trainmon.notify.outbox import Outbox

USUAL_SECONDS = 60.0  # Where nobody can say, a message has had time to leave after this long.
SLACK_SECONDS = 1.0  # Prometheus keeps its times to the millisecond, and a label to the second.


class Sent(msgspec.Struct):
    """What a sender, the exporter or the relay, says of one run."""

    chats: int
    alerts: list[Alert]  # Every chat has taken these, or refused them for good.


class RunAlerts(msgspec.Struct):
    """The exporter's answer to `trainmon run`."""

    host: str
    has_chat: bool | None  # It is None where someone else's Alertmanager may be sending.
    firing: list[Alert]
    unsent: list[str]  # These are the names of firing alerts.
    run: RunStatus


def sent_of(run: str, announced: Deduplicator, outboxes: Sequence[Outbox]) -> Sent:
    def own(alerts: Iterable[Alert]) -> list[Alert]:
        return [alert for alert in alerts if base_name(alert.labels.get("run", "")) == base_name(run)]

    queued = (alert for outbox in outboxes for message in outbox.waiting for alert in message.alerts)
    waiting = {alert.name for alert in own(queued)}
    return Sent(
        len(outboxes), [alert for alert in own(announced.firing.values()) if alert.name not in waiting]
    )


class Deliveries:
    def __init__(
        self, hostname: str, outboxes: Sequence[Outbox] | None, relay_url: str | None, token: str | None
    ) -> None:
        """`outboxes` is None for an exporter that has been told not to send."""
        self.announced = Deduplicator()
        self._hostname, self._outboxes, self._relay_url = hostname, outboxes, relay_url
        self._asker = Asker(token)

    async def of(self, run: RunView) -> RunAlerts:
        sent, now = await self._sent(run.name), time.time()
        firing = [*run_alerts(run, now)]
        if sent is None:
            unsent = [alert for alert in firing if now - alert.began < USUAL_SECONDS]
        else:
            unsent = [alert for alert in firing if sent.chats and not _is_among(alert, sent.alerts)]
        has_chat = None if sent is None else bool(sent.chats)
        return RunAlerts(self._hostname, has_chat, firing, [alert.name for alert in unsent], run.status())

    async def count_chats(self) -> int | None:
        return sent.chats if (sent := await self._sent("")) else None

    async def _sent(self, run: str) -> Sent | None:
        if self._outboxes or not self._relay_url:
            return None if self._outboxes is None else sent_of(run, self.announced, self._outboxes)
        return await self._asker.ask(f"{self._relay_url.rstrip('/')}/sent", Sent, run=run)


def _is_among(alert: Alert, sent: Sequence[Alert]) -> bool:
    return any(each.name == alert.name and each.began >= alert.began - SLACK_SECONDS for each in sent)
