"""A console log, as text to diagnose and as the metrics that it prints."""

import os
from dataclasses import replace
from typing import BinaryIO

from trainmon.model.logs import ParsedBatch, Restarted
from trainmon.sources.logs.reader import LineReader
from trainmon.sources.printed.lines import start_of
from trainmon.sources.printed.metrics import PrintedMetrics

BLOCK_BYTES = 2**16  # The event loop diagnoses one block at a time.
BACKLOG_BLOCK_BYTES = 2**20
DIAGNOSED_BYTES = 2**20  # Of a backlog, only the end can hold the cause of a failure that matters now.


class ConsoleReader(LineReader):
    def __init__(self) -> None:
        self._metrics = PrintedMetrics()

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        backlog = size - offset - DIAGNOSED_BYTES
        wanted = min(BACKLOG_BLOCK_BYTES, backlog) if backlog > 0 else min(BLOCK_BYTES, size - offset)
        if not (block := os.pread(file.fileno(), max(0, wanted), offset)):
            return ParsedBatch(), offset
        modified, at_end = os.fstat(file.fileno()).st_mtime, offset + len(block) == size
        self._metrics.feed(block, last=at_end and self.is_complete(modified))
        content = self._metrics.take(modified, patient=not at_end)
        if backlog <= 0:
            content.output = block
            _place_restarts(content)
        return content, offset + len(block)


def _place_restarts(content: ParsedBatch) -> None:
    """An error belongs to the training before it. Jobs of one seed begin with the same line, so the search runs backwards."""
    offset = len(content.output)
    for index, event in reversed([*enumerate(content.events)]):
        if isinstance(event, Restarted):
            offset = start_of(event.line, content.output[:offset])
            content.events[index] = replace(event, offset=offset)
