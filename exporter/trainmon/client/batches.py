"""Timing what a rank waits for: its next batch, and the other ranks."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Generic, TypeVar

from trainmon.client.sender import Sender
from trainmon.client.stack_location import waits_for_peers
from trainmon.client.warn import never_raise

Batch = TypeVar("Batch")


class TimedBatches(Generic[Batch]):
    """It stands in for the iterable: it has its length and its attributes, and can be gone through as often."""

    def __init__(self, batches: Iterable[Batch], add_wait: Callable[[float], None]) -> None:
        self._batches, self._add_wait = batches, add_wait
        self._own: Iterator[Batch] | None = None

    def __iter__(self) -> Iterator[Batch]:
        start = perf_counter()
        iterator = iter(self._batches)  # A DataLoader starts its workers here.
        self._add_wait(perf_counter() - start)
        return _Timed(iterator.__next__, self._add_wait)

    def __next__(self) -> Batch:
        self._own = self._own or iter(self)
        return next(self._own)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]  # It raises as the iterable would.

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


class _Timed(Generic[Batch]):
    """A generator would keep the last batch alive while the next is loaded."""

    __slots__ = ("_add_wait", "_next")

    def __init__(self, fetch: Callable[[], Batch], add_wait: Callable[[float], None]) -> None:
        self._next, self._add_wait = fetch, add_wait

    def __iter__(self) -> "_Timed[Batch]":
        return self

    def __next__(self) -> Batch:
        start = perf_counter()
        batch = self._next()
        self._add_wait(perf_counter() - start)
        return batch


# How much of its time a rank waits for the others. The slow rank of a synchronous job is the one that waits least.
LOOKS_A_SECOND = 20


@never_raise
def look_until_closed(sender: Sender) -> None:
    """Looking needs no hook in the job, and neither a collective nor a wait for the device."""
    chance, looks, waiting = random.Random(), 0, 0  # The job's own generator is left alone.
    while not sender.closed:
        # An even beat could keep time with the steps.
        time.sleep(chance.uniform(0.5, 1.5) / LOOKS_A_SECOND)
        if sender.training_thread and not sender.details.get("phase"):
            found = waits_for_peers(sender.training_thread)
            looks, waiting = looks + (found is not None), waiting + bool(found)
            sender.details["looks"] = looks, waiting
