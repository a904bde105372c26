"""The time of day, on a clock that cannot be set: a jump would pass for a very long step."""

import time

_EPOCH = time.time() - time.monotonic()


def steady_time() -> float:
    return _EPOCH + time.monotonic()
