"""TFRecord framing: `u64 length | u32 CRC of the length | payload | u32 CRC of the payload`."""

import struct
from typing import BinaryIO

import google_crc32c

BLOCK_BYTES = 2**20
HEADER = struct.Struct("<QI")


def masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_records(file: BinaryIO, offset: int, size: int) -> tuple[list[bytes], int, int]:
    """About a block of payloads, the count of damaged ones, and the offset to go on from."""
    payloads, damaged, stop = [], 0, offset + BLOCK_BYTES
    file.seek(offset)
    while offset < stop and len(header := file.read(HEADER.size)) == HEADER.size:
        length, crc = HEADER.unpack(header)
        if crc != masked_crc(header[:8]) or offset + length + 16 > size:
            break  # half written
        payload = file.read(length)
        if file.read(4) == masked_crc(payload).to_bytes(4, "little"):
            payloads.append(payload)
        else:
            damaged += 1
        offset += length + 16
    return payloads, damaged, offset
