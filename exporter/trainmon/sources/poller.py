"""Runs a source that can block on a thread of its own, hands what it reads to the event loop, and keeps its health."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from trainmon.model.errors import SourceError

STALE_POLLS = 5
MIN_STALE_SECONDS = 2.0  # With a very short interval, a busy moment would otherwise look like a fault.


class SourceId(NamedTuple):
    kind: str
    path: str = ""


@dataclass
class SourceHealth:
    """Times are monotonic."""

    interval: float
    last_read: float | None = None
    duration: float | None = None
    error: str | None = None

    def age(self, clock: float) -> float | None:
        return None if self.last_read is None else clock - self.last_read

    def fresh(self, clock: float) -> bool:
        age = self.age(clock)
        return age is not None and age <= max(STALE_POLLS * self.interval, MIN_STALE_SECONDS)

    def up(self, clock: float) -> bool:
        return self.error is None and self.fresh(clock)


Result = TypeVar("Result")


async def in_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Unlike `asyncio.to_thread`, it is on a daemon, so a hung mount cannot hold up the exit."""
    done: Future[Result] = Future()

    def work() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(function(*arguments))
            except Exception as error:
                done.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(done)


log = logging.getLogger(__name__)
Update = TypeVar("Update")

QUEUE_LENGTH = 4
TURNS = 16


class Poller(Generic[Update]):
    def __init__(
        self,
        name: str,
        poll: Callable[[], Iterable[Update]],
        apply: Callable[[Update], None],
        health: SourceHealth,
        turn: int = 0,
    ) -> None:
        """Pollers take turns within the interval, since threads that run together waste their time on the GIL."""
        self._phase = health.interval * (turn + 1) / TURNS  # Pushes arrive at the phase 0.
        self._name = name
        self._poll = poll
        self._apply = apply
        self._health = health
        self._loop = asyncio.get_running_loop()
        self._room = threading.Semaphore(QUEUE_LENGTH)
        self._stopped, self._woken = threading.Event(), threading.Event()
        self._flushes: deque[asyncio.Event] = deque()

    def start(self) -> None:
        # The thread is a daemon, since a call into a hung driver or mount can be neither cancelled nor waited for.
        threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def poll_now(self) -> None:
        self._woken.set()

    def flush(self) -> asyncio.Event:
        """Poll at once. The event is set when all that the source had at this call has been applied."""
        self._flushes.append(done := asyncio.Event())
        self._woken.set()
        return done

    def _work(self) -> None:
        while not self._stopped.is_set():
            self._woken.clear()
            start, flushes = time.monotonic(), [self._flushes.popleft() for _ in range(len(self._flushes))]
            interval = self._health.interval
            to_next_turn = interval - (time.time() - self._phase) % interval
            error: Exception | None = None
            try:
                for update in self._poll():
                    self._room.acquire()
                    self._hand_over(self._deliver, update)
            except Exception as raised:
                error = raised
            duration = time.monotonic() - start
            self._hand_over(self._report, error, duration)
            for done in flushes:
                self._hand_over(done.set)
            self._woken.wait(max(to_next_turn - duration, interval / 10))

    def _hand_over(self, callback: Callable[..., None], *arguments: object) -> None:
        try:
            self._loop.call_soon_threadsafe(callback, *arguments)
        except RuntimeError:  # The loop has closed.
            self.stop()

    def _deliver(self, update: Update) -> None:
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
