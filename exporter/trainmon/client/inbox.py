"""Calls on their way from the training thread to a thread of ours, in bounded memory."""

from collections import deque
from collections.abc import Iterator

from trainmon.client.outbox import Call

MAX_BYTES = 32 * 2**20
# These estimate what a call takes, which is far cheaper than measuring it.
CALL_BYTES, VALUE_BYTES = 300, 100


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

    def drain(self) -> Iterator[Call]:
        """Yield the calls that are here now, up to the first whose values have not arrived."""
        for _ in range(len(self._calls) + bool(self._next)):
            try:
                call = self._next = self._next or self._calls.popleft()
            except IndexError:  # The other thread has dropped some meanwhile.
                return
            if not call.arrived:
                return
            self._drained_bytes += CALL_BYTES + VALUE_BYTES * len(call.values)
            yield call
            self._next = None

    def waiting(self) -> list[Call]:
        return [*filter(None, [self._next]), *self._calls.copy()]
