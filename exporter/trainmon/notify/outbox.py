"""A queue for each chat, so that a failing chat causes no delay and no duplicate in the others."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

from trainmon.model import metrics
from trainmon.model.chats import chat_key
from trainmon.model.metrics import Sample
from trainmon.notify.chat import Answer, Chat
from trainmon.notify.message import Message

log = logging.getLogger(__name__)

MAX_WAITING = 200
FIRST_BACKOFF, MAX_BACKOFF = 1.0, 120.0
GIVE_UP_SECONDS = 24 * 3600.0
MAX_DOUBTFUL_TRIES = 8  # These span two minutes, and the bots count by the minute.


class Outbox:
    def __init__(self, chat: Chat, on_change: Callable[[], None] = lambda: None) -> None:
        self.chat = chat
        self.waiting: deque[Message] = deque()
        self.outcomes = Counter({"sent": 0, "dropped": 0})
        self.failing = False
        self._on_change = on_change
        self._tries: deque[float] = deque(maxlen=max((rate.messages for rate in chat.rates), default=0))
        self._skip_backoff = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None

    @property
    def key(self) -> str:
        return chat_key(self.chat.url)

    def add(self, message: Message) -> None:
        if len(self.waiting) >= MAX_WAITING:
            del self.waiting[1]  # Drop the oldest message that is not being sent.
            self.outcomes["dropped"] += 1
        self.waiting.append(message)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def drain(self, timeout: float | None) -> None:
        """Skip the current backoff, and wait up to `timeout` for the queue to empty."""
        if self._worker and self.waiting:
            self._skip_backoff.set()
            await asyncio.wait([self._worker], timeout=timeout)

    def stop(self) -> None:
        if self._worker:
            self._worker.cancel()

    async def _work(self) -> None:
        while self.waiting:
            delivered = await self._deliver(self.waiting[0])
            self.waiting.popleft()
            self.outcomes["sent" if delivered else "dropped"] += 1
            self._on_change()

    async def _deliver(self, message: Message) -> bool:
        began, backoff, tries, doubts = time.monotonic(), FIRST_BACKOFF, 0, 0
        while True:
            answer, tries = await self._try(message), tries + 1
            self.failing = not answer.delivered
            if answer.delivered:
                return True
            doubts += answer.doubtful
            spent = tries == self.chat.max_tries or doubts == MAX_DOUBTFUL_TRIES
            if not answer.retry or spent or time.monotonic() - began > GIVE_UP_SECONDS:
                log.error("%s did not take a message: %s", self.chat.name, answer.text)
                return False
            if tries == 1:
                log.warning(
                    "%s did not take a message, which will be tried again: %s", self.chat.name, answer.text
                )
            backoff = await self._back_off(backoff)

    async def _back_off(self, backoff: float) -> float:
        """Wait before a retry, and return the next backoff."""
        try:
            await asyncio.wait_for(self._skip_backoff.wait(), backoff)
        except asyncio.TimeoutError:
            return min(2 * backoff, MAX_BACKOFF)
        self._skip_backoff.clear()
        return FIRST_BACKOFF

    async def _try(self, message: Message) -> Answer:
        for rate in self.chat.rates:
            if len(self._tries) >= rate.messages:
                await asyncio.sleep(self._tries[-rate.messages] + rate.seconds - time.monotonic())
        try:
            return await self.chat.send(message)
        except Exception as error:  # Its text or traceback could quote the address.
            return Answer(False, f"sending failed with {type(error).__name__}")
        finally:
            self._tries.append(time.monotonic())


def outbox_samples(outboxes: Sequence[Outbox]) -> Iterator[Sample]:
    yield Sample(metrics.CHATS, {}, len(outboxes))
    for outbox in outboxes:
        labels = {"chat": outbox.chat.name}
        yield Sample(metrics.CHAT_FAILING, labels, int(outbox.failing))
        yield Sample(metrics.CHAT_WAITING, labels, len(outbox.waiting))
        for outcome, count in outbox.outcomes.items():
            yield Sample(metrics.CHAT_MESSAGES, labels | {"outcome": outcome}, count)
