"""Noticing that a job was launched again, since it prints all that it printed before its first metrics."""

MIN_LINES = 3  # Fewer may well be an epoch's own heading.
MAX_LINES = 256


class Preamble:
    """Only the whole preamble counts, since a loader's workers repeat the imports' warnings in every epoch."""

    def __init__(self) -> None:
        self.launches = 1
        self.is_open = True  # Lines of it have come since the last metrics.
        self._lines: set[bytes] = set()
        self._again: set[bytes] | None = None

    def add(self, shape: bytes) -> None:
        """Take a line with no metrics, whose digits are all 0. Its numbers may change from launch to launch."""
        line = shape.translate(None, b"0 ")[:200]
        if self._again is None:
            if line and len(self._lines) < MAX_LINES:
                self._lines.add(line)
        elif line in self._lines:
            self._again.add(line)
            self.is_open = True

    def close(self) -> None:
        """A line with metrics has come."""
        self.launches += self._again == self._lines and len(self._lines) >= MIN_LINES
        self._again, self.is_open = set(), False
