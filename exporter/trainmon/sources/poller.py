"""Runs a source that can block on a thread of its own, and hands what it reads to the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from trainmon.model.errors import SourceError
from trainmon.sources.health import SourceHealth

log = logging.getLogger(__name__)
Update = TypeVar("Update")

QUEUE_LENGTH = 4


class Poller(Generic[Update]):
    def __init__(
        self,
        name: str,
        poll: Callable[[], Iterable[Update]],
        apply: Callable[[Update], None],
        health: SourceHealth,
    ) -> None:
        self._name = name
        self._poll = poll
        self._apply = apply
        self._health = health
        self._loop = asyncio.get_running_loop()
        self._room = threading.Semaphore(QUEUE_LENGTH)
        self._stopped = threading.Event()

    def start(self) -> None:
        # A daemon, since a call into a hung driver or mount can be neither cancelled nor waited for.
        threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _work(self) -> None:
        while not self._stopped.is_set():
            start = time.monotonic()
            error: Exception | None = None
            try:
                for update in self._poll():
                    self._room.acquire()
                    self._hand_over(self._take, update)
            except Exception as raised:
                error = raised
            duration = time.monotonic() - start
            self._hand_over(self._report, error, duration)
            self._stopped.wait(max(self._health.interval - duration, self._health.interval / 10))

    def _hand_over(self, callback: Callable[..., None], *arguments: object) -> None:
        try:
            self._loop.call_soon_threadsafe(callback, *arguments)
        except RuntimeError:  # the loop has closed
            self.stop()

    def _take(self, update: Update) -> None:
        self._room.release()
        self._health.last_read = time.monotonic()
        self._apply(update)

    def _report(self, error: Exception | None, duration: float) -> None:
        health = self._health
        reason = None if error is None else str(error) or repr(error)
        if reason is None:
            health.last_read = time.monotonic()
            if health.error:
                log.info("%s: working again", self._name)
        elif reason != health.error:
            log.warning(
                "%s: %s", self._name, reason, exc_info=None if isinstance(error, SourceError) else error
            )
        health.error, health.duration = reason, duration
