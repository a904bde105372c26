"""The parts of a console log that are kept: the lines around an error, and the end."""

from collections.abc import Iterable
from typing import NamedTuple

from trainmon.detect.console.lines import plain
from trainmon.model.secrets import mask

SIDE_BYTES = 2**15  # This much is kept before an error, and as much after it.


class Excerpt(NamedTuple):
    before: bytes
    line: bytes
    after: bytes = b""


class Excerpts:
    """A line's position is `start`, as it was when its block was read, plus its index in that block."""

    def __init__(self) -> None:
        self.start = 0
        self._tail = b""
        self._kept: dict[int, Excerpt] = {}

    def add(self, block: bytes, wanted: Iterable[int]) -> None:
        """Take a block of whole lines, and keep the excerpts at the wanted positions only."""
        self._kept = {position: self.at(position, block) for position in wanted}
        self._tail = (self._tail + block[-SIDE_BYTES:] + b"\n")[-SIDE_BYTES:]
        self.start += len(block) + 1

    def at(self, position: int, block: bytes | None) -> Excerpt:
        """Return the excerpt as it would be with this next block, if there is one."""
        if position < self.start:
            kept = self._kept[position]
            if block is None or len(kept.after) == SIDE_BYTES:
                return kept
            return kept._replace(after=(kept.after + block + b"\n")[:SIDE_BYTES])
        *earlier, rest = (block or b"").split(b"\n", position - self.start)
        line, _, after = (rest + b"\n").partition(b"\n")
        before = self._tail + b"\n".join([*earlier, b""])
        return Excerpt(before[-SIDE_BYTES:], line, after[:SIDE_BYTES])


MAX_BYTES = 2**14
MAX_SEARCHED_BYTES = 2**18  # Progress bars may take this much room, and still leave the lines before them.


def end_of_log(data: bytes) -> bytes:
    """Return the last lines. More output may be added to the result, and the whole be cut again."""
    data = data[-MAX_SEARCHED_BYTES:]
    if b"\r" in data:  # Only the last state of a line that was written over is kept.
        data = b"\n".join(line[line.rstrip(b"\r").rfind(b"\r") + 1 :] for line in data.split(b"\n"))
    if len(data) <= MAX_BYTES:
        return data
    # Half a line could hold a secret without the name by which it is recognised.
    data = data[-MAX_BYTES:]
    return data[data.find(b"\n", 0, -1) + 1 :]


def readable(end: bytes) -> str:
    return mask("\n".join(map(plain, end.split(b"\n"))).strip("\n"))
