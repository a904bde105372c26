"""Splitting bytes into records. A half-written record is waited for, and a damaged one is skipped."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import google_crc32c

BLOCK_BYTES = 2**20
MAX_PAYLOAD_BYTES = 8 * 2**20  # A longer payload, such as a graph or a video, is checked and skipped.
SEARCH_BYTES = 2**12
PEEK_BYTES = 16  # This is enough to validate a header of either format.
CRC_MASK = 0xA282EAD8


def mask(crc: int) -> bytes:
    return (((crc >> 15 | crc << 17) + CRC_MASK) & 0xFFFFFFFF).to_bytes(4, "little")


def masked_crc(data: bytes) -> bytes:
    return mask(google_crc32c.value(data))


_length_crc = lru_cache(maxsize=256)(masked_crc)  # Records have few different lengths.


@dataclass(frozen=True)
class Framing:
    """A record begins with its payload's length in 8 bytes, of which the upper four are zero."""

    header_bytes: int
    crc_bytes: int  # These follow the payload.
    hint: re.Pattern[bytes]  # It matches at those four zeros, and rarely elsewhere.
    is_header: Callable[[bytes], bool]


# A record is `u64 length | u32 length CRC | payload | u32 payload CRC`. The hint ends in a field of Event.
TF_RECORDS = Framing(
    12,
    4,
    re.compile(rb"\0(?=\0\0\0....[\x09\x10\x1a\x22\x2a])", re.DOTALL),
    lambda head: head[8:12] == _length_crc(head[:8]),
)


class Record(NamedTuple):
    end: int
    payload: bytes | None = None  # This is None if there is nothing to decode.
    damaged: bool = False


class Records:
    """One file's records, asked for in order."""

    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._resume_at = -1  # A search stopped here, inside damage that is already counted.
        self._damaged_until = 0  # This is the furthest end that a damaged record claimed.

    def at(self, file: BinaryIO, offset: int, size: int) -> Record | None:
        """Read the record at `offset`, or return None if more bytes must arrive first."""
        framing = self._framing
        file.seek(offset)
        head = file.read(PEEK_BYTES)
        if min(len(head), size - offset) < PEEK_BYTES:
            return None
        if not framing.is_header(head):
            return self._skip_damage(file, offset, size, is_new=offset != self._resume_at)
        length = int.from_bytes(head[:8], "little")
        end = offset + framing.header_bytes + length + framing.crc_bytes
        # A header inside a record shows that a crash cut it short. Amid damage, looking for one first
        # also saves checksumming the same bytes for each false length.
        if end > size or offset < self._damaged_until or not framing.crc_bytes:
            inner = self._next_header(file, offset + 1, min(end, size))
            if inner is not None:
                return Record(inner, damaged=True)
            if end > size:
                return None
        file.seek(offset + framing.header_bytes)
        if length <= MAX_PAYLOAD_BYTES:
            payload = file.read(length)
            if not framing.crc_bytes or masked_crc(payload) == file.read(4):
                return Record(end, payload)
        elif not framing.crc_bytes or _streamed_crc(file, length) == file.read(4):
            return Record(end)
        record = self._skip_damage(file, offset, size, is_new=True)
        if record:
            self._damaged_until = max(self._damaged_until, end)
        return record

    def _skip_damage(self, file: BinaryIO, offset: int, size: int, is_new: bool) -> Record | None:
        resume = self._next_header(file, offset + 1, size)
        if resume is None:
            file.seek(size - 1)
            if file.read(1) in (b"\0", b""):
                return None  # A network file system can show a file's new size before its new bytes.
            resume = self._resume_at = size - PEEK_BYTES + 1  # These last bytes may begin a header.
        return Record(resume, damaged=is_new)

    def _next_header(self, file: BinaryIO, start: int, stop: int) -> int | None:
        for at, piece in _pieces(file, start, stop):
            if piece.count(0) == len(piece):
                continue
            for hint in self._framing.hint.finditer(piece, 4):
                begin = hint.start() - 4
                if at + begin < stop and self._framing.is_header(piece[begin : begin + PEEK_BYTES]):
                    return at + begin
        return None


def _pieces(file: BinaryIO, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
    """Yield pieces that overlap, so that each header is whole in one of them."""
    for at in range(start, stop, SEARCH_BYTES):
        file.seek(at)
        yield at, file.read(min(SEARCH_BYTES, stop - at) + PEEK_BYTES)


def _streamed_crc(file: BinaryIO, length: int) -> bytes:
    crc = 0
    for done in range(0, length, BLOCK_BYTES):
        crc = google_crc32c.extend(crc, file.read(min(BLOCK_BYTES, length - done)))
    return mask(crc)
