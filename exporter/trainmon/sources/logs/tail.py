"""Following one file as it grows."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from trainmon.model.logs import ParsedBatch
from trainmon.sources.logs.formats import reader_for

MARK_BYTES = 64
CATCH_UP_SLACK = 600.0  # more than any writer holds back


class Tail:
    def __init__(self, path: Path) -> None:
        self.offset = 0
        self.path = path
        self._reader = reader_for(path.name)
        self._mark = b""  # the bytes just before the offset
        self._caught_up: tuple[float, float] | None = None  # our time and the writer's, at the last record

    def move_to(self, path: Path) -> None:
        """Go on in a file that holds the whole log again, with what has been added."""
        self.path, self.offset, self._mark = path, 0, b""

    def read(self) -> Iterator[tuple[ParsedBatch, float]]:
        """What is new, each stretch with the time it was written on our clock."""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            # Judged by content, since rsync replaces a file with a longer copy of itself.
            if os.pread(file.fileno(), len(self._mark), self.offset - len(self._mark)) != self._mark:
                self.offset, self._mark, self._caught_up = 0, b"", None
                self._reader = reader_for(self.path.name)
            last_time = None
            while True:
                content, end = self._reader.read(file, self.offset, status.st_size)
                if end == self.offset:
                    break
                self.offset = end
                self._mark = os.pread(file.fileno(), min(MARK_BYTES, end), max(0, end - MARK_BYTES))
                last_time = content.time or last_time
                yield content, self._written(content, status.st_mtime)
            if last_time is not None:
                self._caught_up = (time.time(), last_time)

    def _written(self, content: ParsedBatch, modified: float) -> float:
        """A file seen to grow in real time is live whatever its writer's clock says. A copy is not."""
        now = time.time()
        if self._caught_up and content.time is not None:
            ours, theirs = self._caught_up
            if content.time - theirs <= now - ours + CATCH_UP_SLACK:
                return now
        return min(now, modified, content.time or now)
