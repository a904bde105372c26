"""Timing the wait for each batch."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Generic, TypeVar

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
