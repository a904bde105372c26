"""Wall time from a monotonic clock, since a clock jump would look like a very long step."""

import time

_EPOCH = time.time() - time.monotonic()


def steady_time() -> float:
    return _EPOCH + time.monotonic()
