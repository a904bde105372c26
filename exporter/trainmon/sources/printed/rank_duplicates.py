"""Telling other ranks' copies of the lines from a training that begins again.

Ranks that share a file each write a block of lines at a time, so the counter goes back with every block. Where it
goes back to the middle with no other output between, that is a copy. Where it goes back to the start, it may as
well be the next epoch or launch, so the lines are held until what follows tells.
"""

import math

from trainmon.sources.printed.lines import END_LINES, Record
from trainmon.sources.printed.steps import Place, StepCounter

MAX_HELD = 8192
MAX_OTHER_LINES = 2  # A job that resumes prints more than this first.
BLOCK_BYTES = range(3000, 8400)  # The loss lines of one flushed buffer take this much of its 4 or 8 KiB.
# Ranks keep in step, so every rank's first block comes before any rank has written this many.
FIRST_BLOCKS = 3


class RankCopies:
    def __init__(self, counter: StepCounter) -> None:
        self.is_open = False  # The lines that come now may be copies, so each must be sifted.
        self._counter = counter
        self._held: list[tuple[Record, Place | None]] = []
        self._last: tuple[Record, Place] | None = None
        self._seen_at: int | None = None  # Copies were first seen at this step.
        self._alone = False  # Held lines have turned out to be no copies.

    def suspects(self, record: Record, place: Place, skipped: int) -> bool:
        """Take a line that goes back, if it may be a copy. `skipped` is that of the line before."""
        counter = self._counter
        if record.skipped - skipped >= END_LINES:
            return False
        if not counter.is_start(place):
            self.is_open = self._seen_at is not None or record.skipped - skipped <= MAX_OTHER_LINES
            self._seen_at = self._seen_at or (counter.step if self.is_open else None)
        elif self._seen_at is not None:
            self.is_open = counter.step <= FIRST_BLOCKS * self._seen_at
        elif not (self._alone or counter.is_at_length):
            self.is_open, self._held, self._last = True, [(record, place)], (record, place)
        return self.is_open

    def sift(self, record: Record, place: Place | None) -> list[Record]:
        """Return the lines that count now. Only a line of the main kind has a `place`."""
        counter = self._counter
        if not self._held:
            self.is_open = place is None or place <= counter.front
            return [] if self.is_open else [record]
        self._held.append((record, place))
        if place and self._last:
            (earlier, before), self._last = self._last, (record, place)
            is_next_block = place < before and record.skipped - earlier.skipped <= MAX_OTHER_LINES
            if counter.is_continued(before, place) or (is_next_block and not counter.is_start(place)):
                self._seen_at = max(1, counter.step)
                return self._without_copies()
        return self._release() if len(self._held) > MAX_HELD else []

    def settle(self, *, last: bool) -> list[Record]:
        """No more has been written yet. Return the held lines, unless they came as a buffer's block does."""
        if not (self._held and self._last):
            return []
        lines = [(record, place) for record, place in self._held if place]
        blocks = sum(place <= lines[0][1] for _, place in lines) + (self._last[1] > self._counter.front)
        size = sum(len(record.line) + 1 for record, _ in self._held) // blocks
        is_finite = all(math.isfinite(sum(record.values)) for record, _ in lines)
        return [] if size in BLOCK_BYTES and is_finite and not last else self._release()

    def _release(self) -> list[Record]:
        held, self._held, self.is_open, self._alone = self._held, [], False, True
        return [record for record, _ in held]

    def _without_copies(self) -> list[Record]:
        front, kept, is_new = self._counter.front, [], False
        for record, place in self._held:
            if place:
                is_new, front = place > front, max(place, front)
            if is_new:
                kept.append(record)
        self._held, self.is_open = [], False
        # The last line may be a copy, which then opens the next block.
        return kept if is_new else [*kept, record]
