"""The framing that W&B and SwanLab share: LevelDB's log, with a header and a plain CRC-32."""

import errno
import struct
import zlib
from typing import BinaryIO, NamedTuple

BLOCK_BYTES = 2**15
STRETCH_BYTES = 32 * BLOCK_BYTES
MAX_RECORD_BYTES = 16 * 2**20
HEADER_BYTES = 7
CHUNK = struct.Struct("<IHB")  # These are its checksum, its length and its type.
WHOLE, FIRST, MIDDLE, LAST = range(1, 5)
_TYPE_CHECKSUMS = {kind: zlib.crc32(bytes([kind])) for kind in (WHOLE, FIRST, MIDDLE, LAST)}


class Header(NamedTuple):
    product: str
    magic: bytes
    versions: tuple[int, ...]

    def opens(self, head: bytes) -> bool:
        return head.startswith(self.magic)

    def check(self, head: bytes) -> None:
        """The formats are private, so another version may hold anything."""
        if not self.opens(head):
            raise OSError(errno.ENOTSUP, f"it does not begin as a {self.product} run file does")
        if (version := head[len(self.magic)]) not in self.versions:
            raise OSError(
                errno.ENOTSUP,
                f"it is version {version} of {self.product}'s run file, which trainmon cannot read",
            )


class Records(NamedTuple):
    payloads: list[bytes]
    end: int
    damaged: int
    last: bool  # The file holds no further whole chunk yet.


class Framing:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._begun: bytearray | None = None  # This record lacks its last chunk.
        self._resume_at = 0  # What lies before this is damaged.

    def read(self, file: BinaryIO, offset: int, size: int) -> Records:
        stop = min(size, offset - offset % BLOCK_BYTES + STRETCH_BYTES)
        file.seek(offset)
        data = file.read(max(0, stop - offset))
        if offset == 0:
            if len(data) < HEADER_BYTES:
                return Records([], 0, 0, True)
            self._header.check(data)
        payloads: list[bytes] = []
        at, damaged = max(HEADER_BYTES, offset, self._resume_at) - offset, 0
        while at + CHUNK.size <= len(data):
            block_end = at + BLOCK_BYTES - (offset + at) % BLOCK_BYTES
            if block_end - at < CHUNK.size:
                at = block_end  # This is padding.
                continue
            checksum, length, kind = CHUNK.unpack_from(data, at)
            end = at + CHUNK.size + length
            plausible = kind in _TYPE_CHECKSUMS and end <= block_end
            if plausible and end > len(data):
                break  # It is half written.
            payload = data[at + CHUNK.size : end]
            if plausible and zlib.crc32(payload, _TYPE_CHECKSUMS[kind]) == checksum:
                damaged += self._join(kind, payload, payloads)
                at = end
            elif stop == size and not data[at:].strip(b"\0"):
                break  # A network file system may show the new length before the new bytes.
            else:
                at, damaged = block_end, damaged + 1
                self._begun, self._resume_at = None, offset + block_end
        if stop < size:
            at = len(data)  # A stretch ends with a block, so only padding can be left.
        return Records(payloads, offset + min(at, len(data)), damaged, stop == size)

    def _join(self, kind: int, payload: bytes, payloads: list[bytes]) -> bool:
        """Return whether a record was lost. The rest of one that has been counted is passed over."""
        if kind in (WHOLE, FIRST):
            unfinished = self._begun is not None
            self._begun = bytearray(payload) if kind == FIRST else None
            if kind == WHOLE:
                payloads.append(payload)
            return unfinished
        if self._begun is None:
            return False
        self._begun += payload
        if len(self._begun) > MAX_RECORD_BYTES:
            self._begun = None
            return True
        if kind == LAST:
            payloads.append(bytes(self._begun))
            self._begun = None
        return False
