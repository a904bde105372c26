"""Calls that the training thread has queued, and entries that the exporter has yet to acknowledge."""

import json
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate, islice, takewhile
from typing import Any, NamedTuple

from trainmon.client.values import InFlight
from trainmon.client.warn import warn_once
from trainmon.model.finding import Finding
from trainmon.model.push_protocol import MAX_TAG_LENGTH

MAX_BYTES = 32 * 2**20
# These estimate what a call takes, which is far cheaper than measuring it.
CALL_BYTES, VALUE_BYTES = 300, 100


class Call(NamedTuple):
    """One call queued by the training thread. A value is a float, or the result of `values.take`."""

    step: int | None
    time: float
    values: dict[Any, Any]
    phase: str
    totals: tuple[float | None, float | None]  # These sum the samples and tokens given as numbers.
    late_counts: tuple[Any, Any] | None = None  # These are the counts given as tensors.
    event: Finding | None = None

    @property
    def arrived(self) -> bool:
        late = (*self.values.values(), *(self.late_counts or ()))
        return InFlight not in map(type, late) or all(each.arrived for each in late if type(each) is InFlight)


class Inbox:
    """One thread adds and another drains. Each counter has one writer, so neither needs a lock."""

    def __init__(self) -> None:
        self.dropped = 0
        self._calls: deque[Call] = deque()
        self._next: Call | None = None  # The draining thread holds it, until a GPU has written its values.
        self._added_bytes = self._drained_bytes = 0

    def add(self, call: Call) -> None:
        """Past the limit, the oldest calls are dropped."""
        calls = self._calls
        calls.append(call)
        self._added_bytes += CALL_BYTES + VALUE_BYTES * len(call.values)
        while self._added_bytes - self._drained_bytes > MAX_BYTES and len(calls) > 2:
            self._added_bytes -= CALL_BYTES + VALUE_BYTES * len(calls.popleft().values)
            self.dropped += 1

    def drain(self, *, waits: bool = True) -> Iterator[Call]:
        """Yield the calls that are here now. If it `waits`, stop at the first whose values have not arrived."""
        for _ in range(len(self)):
            try:
                call = self._next = self._next or self._calls.popleft()
            except IndexError:  # The other thread has dropped some meanwhile.
                return
            if waits and not call.arrived:
                return
            self._drained_bytes += CALL_BYTES + VALUE_BYTES * len(call.values)
            yield call
            self._next = None

    def __len__(self) -> int:
        return len(self._calls) + bool(self._next)

    def waiting(self) -> list[Call]:
        return [*filter(None, [self._next]), *self._calls.copy()]


# Entries that the exporter has yet to acknowledge. Only the sender's thread uses them.
MAX_BUFFER_BYTES = 16 * 2**20
BATCH_BYTES = 2**20
BATCH_ENTRIES = 2000
MAX_VALUES = 4000  # This many values in one call fit a push, even with the longest tags.

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Outbox:
    def __init__(self) -> None:
        self.first = 0  # This is the sequence number of the oldest entry.
        self.dropped = 0
        self._entries: deque[str] = deque()
        self._bytes = 0
        self._late_totals: dict[str, float] = {}
        self._good_tags: set[str] = set()
        self._copy: Outbox | None = None

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def has_full_batch(self) -> bool:
        return len(self._entries) >= BATCH_ENTRIES or self._bytes >= BATCH_BYTES

    def add(self, call: Call) -> dict[str, float]:
        """Queue the call, and return its values as numbers."""
        values = self._numbers(call.values)
        entry: dict[str, Any] = {
            "step": call.step,
            "time": call.time,
            "values": values,
            "phase": call.phase,
            **self._counts(call),
        }
        if call.event:
            entry["event"] = asdict(call.event)
        if not math.isfinite(sum(values.values())):
            entry["values"] = {
                tag: value if math.isfinite(value) else str(value) for tag, value in values.items()
            }
        self._append(_encode(entry))
        return values

    def copy(self) -> "Outbox":
        """Return an outbox that has these entries, and gets all later ones too."""
        self._copy = copy = Outbox()
        copy.first, copy._entries, copy._bytes = self.first, self._entries.copy(), self._bytes
        return copy

    def _append(self, entry: str) -> None:
        if self._copy is not None:
            self._copy._append(entry)
        self._entries.append(entry)
        self._bytes += len(entry)
        while self._bytes > MAX_BUFFER_BYTES:
            self.remove(1, dropped=True)
            warn_once("full", "the buffer is full, so the oldest points are dropped; totals stay right")

    def batch(self) -> list[str]:
        batch, size = [], 0
        for entry in islice(self._entries, BATCH_ENTRIES):
            batch.append(entry)
            if (size := size + len(entry)) > BATCH_BYTES:
                break
        return batch

    def newest(self, max_bytes: int) -> list[str]:
        sizes = accumulate(map(len, reversed(self._entries)))
        count = sum(1 for _ in takewhile(max_bytes.__ge__, sizes))
        return list(islice(reversed(self._entries), count))[::-1]

    def remove(self, count: int, *, dropped: bool = False) -> None:
        self._bytes -= sum(len(self._entries.popleft()) for _ in range(count))
        self.first += count
        if dropped:
            self.dropped += count

    def _numbers(self, values: dict[Any, Any]) -> dict[str, float]:
        if values.keys() <= self._good_tags and set(map(type, values.values())) <= {float}:
            return values
        if len(values) > MAX_VALUES:
            warn_once(
                "many values",
                f"log() keeps {MAX_VALUES} values of a call: the losses, then the shortest tags",
            )
            values = dict(sorted(values.items(), key=_importance)[:MAX_VALUES])
        numbers = {}
        for key, value in values.items():
            try:
                tag = str(key).encode(errors="replace").decode()
                if not 0 < len(tag) <= MAX_TAG_LENGTH:
                    raise ValueError(f"a metric name must have 1 to {MAX_TAG_LENGTH} characters")
                numbers[tag] = float(value)
            except Exception as error:
                warn_once("bad value", f"log() skips {key!r:.80}, and any other bad value: {error}")
        if len(self._good_tags) + len(numbers) <= MAX_VALUES:
            self._good_tags.update(numbers)
        return numbers

    def _counts(self, call: Call) -> dict[str, float]:
        counts = {}
        for unit, total, late in zip(
            ("samples", "tokens"), call.totals, call.late_counts or (None, None), strict=True
        ):
            if late is not None and 0 <= (count := self._numbers({unit: late}).get(unit, -1)) < math.inf:
                self._late_totals[unit] = self._late_totals.get(unit, 0) + count
            if total is not None or unit in self._late_totals:
                counts[unit] = (total or 0) + self._late_totals.get(unit, 0)
        return counts


def _importance(item: tuple[Any, Any]) -> tuple[bool, int]:
    """A call with thousands of values has one for each layer, under longer tags than the run's own figures."""
    tag = str(item[0]).lower()
    return "loss" not in tag and "损失" not in tag, len(tag)
