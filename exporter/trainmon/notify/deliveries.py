"""What a job asks of its exporter: its alerts, which chats get them, and whether they have left."""

import asyncio
import time
from collections.abc import Sequence

import msgspec

from trainmon.model.run_status import CardStatus, RunStatus
from trainmon.monitor.run.view import RunView
from trainmon.notify.alert import Alert
from trainmon.notify.asking import Asker
from trainmon.notify.conditions import run_alerts
from trainmon.notify.direct import DirectFeed
from trainmon.notify.notifier import Sent

USUAL_SECONDS = 60.0  # Where nobody can say, a message has had time to leave after this long.
SLACK_SECONDS = 1.0  # Prometheus keeps its times to the millisecond, and a label to the second.
KEYS_SECONDS = 30.0  # The relay is asked for its chats no more often than this.


class RunAlerts(msgspec.Struct):
    """The exporter's answer to `trainmon run`."""

    host: str
    # Only the `trainmon run` of earlier releases reads this. None means that someone's Alertmanager may be sending.
    has_chat: bool | None
    firing: list[Alert]
    unsent: list[str]  # These are the names of firing alerts.
    run: RunStatus
    others: list[RunStatus] = []  # The same command has made these runs.
    chats: list[str] = []  # These are the keys of the exporter's chats.
    cards: list[CardStatus] = []


class Deliveries:
    def __init__(self, hostname: str, relay_url: str | None, token: str | None, *, may_send: bool) -> None:
        self.feed: DirectFeed | None = None  # It is set while the exporter sends by itself.
        self._hostname, self._relay_url, self._may_send = hostname, relay_url, may_send
        self._asker = Asker(token)
        # The chats' keys are kept while the relay is away, since Alertmanager will try it again.
        self._keys: list[str] = []
        self._asking: tuple[float, asyncio.Task[Sent | None]] | None = None

    async def of(self, runs: Sequence[RunView], statuses: list[RunStatus], hurry: bool) -> RunAlerts:
        """The first run is the command's present one. With `hurry`, the job waits, so its alerts wait for no others."""
        now, ids = time.time(), {run.id for run in runs}
        if hurry and self.feed:
            self.feed.send(lambda alert: alert.get("run_id") in ids)
        sent, own = await self._sent(runs[0].name), [*run_alerts(runs[0], now)]
        if sent is None:
            unsent = [alert for alert in own if now - alert.began < USUAL_SECONDS]
        else:
            unsent = [alert for alert in own if sent.chats and not _is_among(alert, sent.alerts)]
        first, *others = statuses
        firing = [*own, *(alert for run in runs[1:] for alert in run_alerts(run, now))]
        has_chat = None if sent is None else bool(sent.chats)
        return RunAlerts(
            self._hostname, has_chat, firing, [each.name for each in unsent], first, others, self._keys
        )

    async def chats(self) -> Sent | None:
        return await self._sent("")

    async def keys(self) -> list[str]:
        """Every push is answered with these, so only the first waits for the relay."""
        if self._asking is None or time.monotonic() > self._asking[0]:
            is_first = self._asking is None
            self._asking = time.monotonic() + KEYS_SECONDS, asyncio.create_task(self.chats())
            if is_first:
                await asyncio.wait([self._asking[1]], timeout=SLACK_SECONDS)
        return self._keys

    async def _sent(self, run: str) -> Sent | None:
        if self.feed:
            sent: Sent | None = self.feed.notifier.sent_of(run)
        elif self._relay_url:
            sent = await self._asker.ask(f"{self._relay_url.rstrip('/')}/sent", Sent, run=run)
        else:
            sent = Sent(0, []) if self._may_send else None
        self._keys = sent.keys if sent else self._keys
        return sent


def _is_among(alert: Alert, sent: Sequence[Alert]) -> bool:
    return any(each.name == alert.name and each.began >= alert.began - SLACK_SECONDS for each in sent)
