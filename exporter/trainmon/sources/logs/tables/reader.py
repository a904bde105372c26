"""Following a table as it grows, or is written again with more columns."""

import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainmon.model.logs import ParsedBatch, Rewritten
from trainmon.model.run import Plan
from trainmon.model.secrets import safe_settings
from trainmon.sources.logs.reader import LineReader, RowEvents
from trainmon.sources.logs.tables.columns import NotALogError
from trainmon.sources.logs.tables.rows import Entry, History
from trainmon.sources.logs.tables.sniff import Table, history_of, open_table, text_of
from trainmon.sources.logs.tables.trainers import is_trainer_log

HEAD_BYTES = 2**16  # No more is read of a file that is no log.
BLOCK_BYTES = 2**20


class Opened(NamedTuple):
    table: Table
    history: History
    header: bytes  # The file's bytes before its first row.
    columns: frozenset[str]
    first_row: str


class TableReader(LineReader):
    """One reader outlives the rewrites of its file, and says itself when the log begins again."""

    def __init__(self) -> None:
        self._opened: Opened | None = None
        self._is_new = True
        self._events = RowEvents()
        self._rows = 0  # This many rows have been read.
        self._repeats = 0  # After a rewrite, this many rows are still to be skipped as known.
        self._mid_line = False
        self._time: float | None = None  # This is the time of the last row.
        self._created: float | None = None

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[ParsedBatch, int]:
        """Raises NotALogError until the file shows that it is one."""
        descriptor, opened = file.fileno(), self._opened
        modified = os.fstat(descriptor).st_mtime
        if not size:
            self._created = modified
        if offset >= size:
            return ParsedBatch(), offset
        if not (offset and opened and os.pread(descriptor, len(opened.header), 0) == opened.header):
            opened = self._open(os.pread(descriptor, min(size, HEAD_BYTES), 0), Path(file.name), modified)
            offset = len(opened.header)
        block = os.pread(descriptor, max(0, min(BLOCK_BYTES, size - offset)), offset)
        lines = block.splitlines(keepends=True)
        if lines and _is_open(lines[-1]) and len(lines[-1]) < BLOCK_BYTES:
            last = offset + len(block) == size and (self.is_complete(modified) or not opened.header)
            if not (last and opened.table.is_whole(text_of(lines[-1]))):
                lines.pop()
        at_end = offset + len(block) == size
        return self._batch(opened, lines, modified, at_end=at_end), offset + sum(map(len, lines))

    def _open(self, head: bytes, path: Path, modified: float) -> Opened:
        raw = head.splitlines(keepends=True)
        if len(raw) == 1 and head.startswith((b"{", b"[{")) and _is_open(head) and not is_trainer_log(head):
            raise NotALogError("it is one JSON object, such as a final result, and not a line for each step")
        whole = not raw or not _is_open(raw[-1]) or self.is_complete(modified) or raw[-1].endswith(b"}")
        lines = list(map(text_of, raw if whole else raw[:-1]))
        table = open_table(lines, path)
        columns, header = frozenset(table.columns), b"".join(raw[: table.header_lines])
        first = next(filter(None, map(table.row, lines[table.header_lines :])), None)
        if first is None:
            raise NotALogError("the table has no rows")
        first_row, earlier = repr(sorted(first.items())), self._opened
        # Lightning writes all rows again when a column appears. A fresh start has no more columns than before.
        if earlier and header and earlier.columns < columns and earlier.first_row == first_row:
            history, self._repeats = earlier.history, self._rows
        else:
            history, self._is_new, self._rows, self._repeats = history_of(table, path), True, 0, 0
            self._events = RowEvents()
        self._mid_line = False
        self._opened = Opened(table, history, header, columns, first_row)
        return self._opened

    def _batch(self, opened: Opened, lines: list[bytes], modified: float, *, at_end: bool) -> ParsedBatch:
        history, content = opened.history, ParsedBatch(clock="relative")
        new_settings = bool(lines) and history.settings.refresh()
        entries = self._entries(opened, lines, content)
        if not entries:
            return content
        times, events = self._times(entries, modified), self._events
        events.total = history.total
        for entry, moment in zip(entries, times, strict=True):
            events.add(entry.step, moment, entry.values.items(), trains=entry.is_training)
            events.total, events.end = entry.total or events.total, entry.end
        events.end = history.end if at_end else None
        content.events = [Rewritten(), *events.take()] if self._is_new else events.take()
        content.first_tag, content.unit = "", history.unit
        if entries[-1].seconds is None and entries[0].step != entries[-1].step:
            content.clock = "file"
        content.pace = (pace := self._pace(history, entries[-1], modified)) and pace * history.epochs_a_row
        content.time = self._time = times[-1]
        config = safe_settings(history.settings.values) if new_settings or self._is_new else {}
        content.plan = Plan(history.total, config=config) if history.total or config else None
        self._is_new = False
        return content

    def _entries(self, opened: Opened, lines: list[bytes], content: ParsedBatch) -> list[Entry]:
        entries = []
        for line in lines:
            rest, self._mid_line = self._mid_line, _is_open(line)
            row = {} if rest else opened.table.row(text_of(line))
            if row == {}:
                continue
            if self._repeats:
                self._repeats -= 1
                continue
            self._rows += 1
            added = None if row is None else opened.history.add(row)
            # JSON Lines often have a line of settings or of results, which has no step.
            content.damaged += row is None or (added is None and bool(opened.header))
            entries += added or []
        return entries

    def _times(self, entries: list[Entry], modified: float) -> list[float]:
        """The last row is as old as the file. Rows that tell their duration date the ones before them."""
        times, moment, earliest = [], modified, min(modified, self._time or 0.0)
        for entry in reversed(entries):
            times.append(max(moment, earliest))
            moment -= entry.seconds or 0.0
        return times[::-1]

    def _pace(self, history: History, last: Entry, modified: float) -> float | None:
        """Return an epoch's length, which the times of the first rows that we see cannot tell."""
        began = history.settings.modified or self._created
        if last.seconds or not self._is_new or history.unit != "epoch" or not began:
            return last.seconds
        return max(0.0, modified - began) / self._rows


def _is_open(line: bytes) -> bool:
    return not line.endswith((b"\n", b"\r"))
