"""The alerts of one `trainmon run` or `trainmon watch`, for those of its user's chats that its exporter lacks."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection

from trainmon.model.finding import Localized
from trainmon.model.run_status import RunStatus
from trainmon.notify.alert import Alert
from trainmon.notify.asking import Asker
from trainmon.notify.deliveries import RunAlerts
from trainmon.notify.details import RunDetails
from trainmon.notify.direct import SHUTDOWN_TIMEOUT
from trainmon.notify.notifier import Notifier
from trainmon.notify.pacer import Pacer

log = logging.getLogger(__name__)

TIMEOUT = 5.0
POLL_SECONDS, HURRIED_POLL_SECONDS = 1.0, 0.25
# An exporter that has all our chats is asked again only in case it was started again without them.
IDLE_POLL_SECONDS = 30.0
NOTICE_SECONDS = 30.0
STILL_WAITING = Localized(
    "waiting up to {:.0f} s more for the message to leave", "正在等待消息发出，最多再等 {:.0f} 秒"
)
NO_WORD = Localized("no word that the message has left, after {:.0f} s", "{:.0f} 秒后仍无法确认消息已发出")


class JobMessages:
    def __init__(
        self,
        url: str,
        token: str | None,
        job: Callable[[], dict[str, str]],
        notifier: Notifier,
        language: str,
    ) -> None:
        """`job` gives the run's current `name`, and the id of the `command` if it pushes."""
        self._url, self._job, self._language = url, job, language
        self._asker, self._notifier, self._pacer = Asker(token, TIMEOUT), notifier, Pacer(notifier)
        notifier.announced.since = time.time()  # An earlier launch under this name has told of its own end.
        self._covered: frozenset[str] = frozenset()

    async def follow(self, digest_seconds: float | None) -> None:
        async def poll() -> None:
            while True:
                await self._feed()
                is_covered = all(each.key in self._covered for each in self._notifier.outboxes)
                await asyncio.sleep(IDLE_POLL_SECONDS if is_covered else POLL_SECONDS)

        async def runs() -> list[RunStatus]:
            return [found.run, *found.others] if (found := await self._feed()) else []

        if self._notifier.outboxes:
            await asyncio.gather(
                poll(), self._notifier.send_digests(digest_seconds, runs, lambda: self._covered)
            )

    async def wait_until_sent(
        self, names: Collection[str], timeout: float, interrupted: Callable[[], bool] = bool
    ) -> None:
        """Wait for the run's alerts of these names. A silenced one never leaves, hence the timeout."""
        deadline, notice_at = time.monotonic() + timeout, time.monotonic() + NOTICE_SECONDS
        while (found := await self._feed(hurry=True)) and time.monotonic() < deadline:
            is_queued = any(each.waiting for each in self._notifier.outboxes)
            if interrupted() or not (is_queued or any(name in names for name in found.unsent)):
                return
            if time.monotonic() > notice_at:
                log.info("%s", STILL_WAITING.in_language(self._language).format(deadline - notice_at))
                notice_at = deadline
            await asyncio.sleep(HURRIED_POLL_SECONDS)
        if found:
            log.warning("%s", NO_WORD.in_language(self._language).format(timeout))

    async def close(self) -> None:
        if self._notifier.outboxes:
            await self._feed(is_last=True)
            await self._notifier.close(SHUTDOWN_TIMEOUT)

    async def _feed(self, *, hurry: bool = False, is_last: bool = False) -> RunAlerts | None:
        """With `hurry`, the exporter too sends at once."""
        query = self._job() | ({"hurry": "1"} if hurry else {})
        found = await self._asker.ask(f"{self._url}/api/run/alerts", RunAlerts, **query)
        if found and self._notifier.outboxes:
            self._covered, runs = frozenset(found.chats), {each.id: each for each in found.others}

            def details(alert: Alert) -> RunDetails:
                run = runs.get(alert.get("run_id"), found.run)
                return RunDetails(found.host, run=run, cards=found.cards, covered=self._covered)

            self._pacer.take(
                found.firing, details, time.time(), time.monotonic(), bool if hurry or is_last else None
            )
        return found
