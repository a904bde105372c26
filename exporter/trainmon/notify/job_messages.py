"""The messages about one `trainmon run`. It sends them itself if its exporter has no chat and its user has one."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Sequence

from trainmon.model.finding import Localized
from trainmon.model.run_status import RunStatus
from trainmon.notify.alert import Deduplicator
from trainmon.notify.asking import Asker
from trainmon.notify.chat import Chat
from trainmon.notify.deliveries import RunAlerts
from trainmon.notify.details import RunDetails
from trainmon.notify.digest import send_digests
from trainmon.notify.direct import Announcer
from trainmon.notify.message import Links
from trainmon.notify.outbox import Outbox, close_all, send_to_all

log = logging.getLogger(__name__)

TIMEOUT = 5.0
POLL_SECONDS = 1.0
# An exporter that has a chat is asked again only in case it was started again without one.
IDLE_POLL_SECONDS = 30.0
NOTICE_SECONDS = 30.0  # A message that is in no quiet time has left by then.
SENDS_ITSELF = Localized(
    "the exporter has no chat, so this command sends to yours", "exporter 未配置聊天机器人，改由本命令发送"
)
STILL_WAITING = Localized(
    "waiting up to {:.0f} s more for the message to leave", "正在等待消息发出，最多再等 {:.0f} 秒"
)
NO_WORD = Localized("no word that the message has left, after {:.0f} s", "{:.0f} 秒后仍无法确认消息已发出")


class JobMessages:
    def __init__(
        self,
        url: str,
        token: str | None,
        run: Callable[[], str],
        chats: Sequence[Chat],
        language: str,
        links: Links,
    ) -> None:
        """`run` gives the run's current name."""
        self._url, self._run, self._language, self._links = url, run, language, links
        self._asker = Asker(token, TIMEOUT)
        self._outboxes = [Outbox(chat) for chat in chats]
        # An earlier launch under this name has told of its own end.
        self._announcer = Announcer(Deduplicator(since=time.time()), language)
        self._sending = False

    async def follow(self, digest_seconds: float | None) -> None:
        async def poll() -> None:
            while True:
                found = await self._send()
                await asyncio.sleep(POLL_SECONDS if self._sending or found is None else IDLE_POLL_SECONDS)

        async def runs() -> list[RunStatus]:
            return [found.run] if self._sending and (found := await self._ask()) else []

        if self._outboxes:
            digests = (
                [send_digests(digest_seconds, runs, self._outboxes, self._language, self._links)]
                if digest_seconds
                else []
            )
            await asyncio.gather(poll(), *digests)

    async def wait_until_sent(
        self, names: Collection[str], timeout: float, interrupted: Callable[[], bool] = bool
    ) -> None:
        """Wait for the run's alerts of these names. A silenced one never leaves, hence the timeout."""
        deadline, notice_at = time.monotonic() + timeout, time.monotonic() + NOTICE_SECONDS
        while (found := await self._send(last_chance=True)) and time.monotonic() < deadline:
            waiting = any(name in names for name in found.unsent) or any(
                each.waiting for each in self._outboxes
            )
            if not waiting or interrupted():
                return
            if time.monotonic() > notice_at:
                log.info("%s", STILL_WAITING.in_language(self._language).format(deadline - notice_at))
                notice_at = deadline
            await asyncio.sleep(POLL_SECONDS)
        if found:
            log.warning("%s", NO_WORD.in_language(self._language).format(timeout))

    async def close(self) -> None:
        if self._outboxes:
            await self._send(last_chance=True)
            await close_all(self._outboxes)

    async def _send(self, *, last_chance: bool = False) -> RunAlerts | None:
        found = await self._ask()
        if found and found.has_chat is False and self._outboxes:
            if not self._sending:
                log.info("%s", SENDS_ITSELF.in_language(self._language))
            self._sending, details = True, RunDetails(found.host, run=found.run)
            now, clock = time.time(), time.monotonic()
            for message in self._announcer.due(
                found.firing, lambda _: details, self._links, now, clock, last_chance=last_chance
            ):
                send_to_all(self._outboxes, message)
        elif found and found.has_chat:
            self._sending = False
        return found

    async def _ask(self) -> RunAlerts | None:
        return await self._asker.ask(f"{self._url}/api/run/alerts", RunAlerts, name=self._run())
