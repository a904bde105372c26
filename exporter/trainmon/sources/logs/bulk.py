"""The fast path: a block's plain scalar events, checked and decoded as arrays.

Such a payload is `09 time | 10 step | summary of one float32`. With those three numbers blanked, all events
of a tag are the same bytes, its pattern, and the general decoder says once what a pattern means.
Whatever is not recognised here, damage included, is left to the general path.
"""

import struct
from array import array
from collections import defaultdict
from functools import lru_cache
from itertools import count, pairwise
from typing import NamedTuple

import google_crc32c
from google.protobuf.message import DecodeError

from trainmon.model.lazy import Array, numpy
from trainmon.model.point import Series
from trainmon.sources.logs.event_schema import Event
from trainmon.sources.logs.reader import LATEST_TIME
from trainmon.sources.logs.records import CRC_MASK, masked_crc
from trainmon.sources.logs.summaries import item_of

HEADER, FRAME, STEP_AT = 12, 16, 9
LENGTH_CRCS = b"".join(masked_crc(struct.pack("<Q", n)) for n in range(256))
PLUGIN_NAME = int.from_bytes(b"\x07scalars", "little")
# This maps the bytes after the plugin's name to the bytes of metadata after a tensor's value.
METADATA_BYTES = {0: 13, 2: 15}
MAX_STEP_BYTES = 8
SCRAMBLE = 0x9E3779B97F4A7C15

# Once glibc has freed this much in one piece, it keeps twice as much in hand. Otherwise it gives each block's
# arrays back to the system, and faulting them in again is a tenth of the cost of reading.
bytes(4 * 2**20)


class Row(NamedTuple):
    """Scalar events that follow one another with no gap."""

    first_tag: str
    last_time: float
    end: int


class BulkScalars:
    """A SeriesBuilder that can also add whole rows of its block."""

    def __init__(self, block: bytes, offset: int) -> None:
        self._ids: dict[str, int] = defaultdict(count().__next__)
        starts, ends = _frame(block)
        ids = numpy.full(len(starts), -1, numpy.int32)
        steps, times, values = (
            numpy.empty(len(ids), numpy.int64),
            numpy.empty(len(ids)),
            numpy.empty(len(ids)),
        )
        layouts = _layouts(block, starts, ends)
        order, cuts = _sort(layouts)
        for group in (order[first:stop] for first, stop in pairwise(cuts)):
            layout = int(layouts[group[0]])
            length, step_bytes, after_value = layout >> 8, layout >> 4 & 15, layout & 15
            payloads = _view(block, f"V{length + 4}")[starts[group] + HEADER].view(numpy.uint8)
            payloads = payloads.reshape(len(group), -1)
            if length and _intact(payloads):
                value_at = length - after_value - 4
                steps[group], times[group], values[group] = _extract(payloads, step_bytes, value_at)
                ids[group] = self._identify(payloads, value_at)
        known = numpy.flatnonzero((ids >= 0) & (times > 0) & (times < LATEST_TIME))
        starts, ends = starts[known] + offset, ends[known] + offset
        self._found: list[Array] = [column[known] for column in (ids, steps, times, values)]
        self._ends = ends
        cuts = [0, *(numpy.flatnonzero(starts[1:] != ends[:-1]) + 1).tolist(), len(known)]
        self._rows = {int(starts[first]): (first, stop) for first, stop in pairwise(cuts) if first < stop}
        self._tags = list(self._ids)
        self._added: list[tuple[int, int, float, float]] = []
        self._order: list[range] = []  # These index the found points, and then the added ones.

    def add_row(self, offset: int) -> Row | None:
        """Add the row that begins at `offset`, if there is one."""
        if offset not in self._rows:
            return None
        first, stop = self._rows[offset]
        self._order.append(range(first, stop))
        ids, _, times, _ = self._found
        return Row(self._tags[ids[first]], float(times[stop - 1]), int(self._ends[stop - 1]))

    def add(self, tag: str, step: int, time: float, value: float) -> None:
        index = len(self._ends) + len(self._added)
        follows = self._added and self._order[-1].stop == index
        self._order.append(range(self._order.pop().start if follows else index, index + 1))
        self._added.append((self._ids[tag], step, time, value))

    def build(self) -> list[Series]:
        if not self._order:
            return []
        columns = self._found
        if self._added:
            pairs = zip(columns, zip(*self._added, strict=True), strict=True)
            columns = [numpy.concatenate([found, numpy.array(added, found.dtype)]) for found, added in pairs]
        order = numpy.concatenate([numpy.arange(part.start, part.stop) for part in self._order])
        ids = columns[0][order]
        by_tag, cuts = _sort(ids)
        in_file = order[by_tag]
        steps = array("q", columns[1][in_file].tobytes())
        times, values = (array("d", column[in_file].tobytes()) for column in columns[2:])
        firsts, tags = by_tag[cuts[:-1]], list(self._ids)
        return [
            Series(tags[id], steps[first:stop], times[first:stop], values[first:stop])
            for _, id, (first, stop) in sorted(
                zip(firsts.tolist(), ids[firsts].tolist(), pairwise(cuts), strict=True)
            )
        ]

    def _identify(self, blanked: Array, value_at: int) -> Array:
        """Return the id of each payload's tag, or -1."""
        patterns = blanked[:, :-4]
        equals = _representatives(patterns[:, STEP_AT:])
        distinct = numpy.flatnonzero(equals == numpy.arange(len(equals)))
        listed = patterns[distinct].view(f"V{patterns.shape[1]}").ravel().tolist()
        tags = [_tag_of(pattern, value_at) for pattern in listed]
        ids = numpy.empty(len(equals), numpy.int32)
        ids[distinct] = [self._ids[tag] if tag else -1 for tag in tags]
        return ids.take(equals)


def _view(block: bytes, dtype: str) -> Array:
    """View the block as overlapping items, one beginning at each byte."""
    return numpy.ndarray(max(0, len(block) - numpy.dtype(dtype).itemsize + 1), dtype, block, strides=(1,))


def _sort(keys: Array) -> tuple[Array, list[int]]:
    """Return the stable order of the keys, and the bounds of each key in it."""
    if not len(keys):
        return keys, []
    keys = keys.astype(numpy.min_scalar_type(keys.max()))  # NumPy uses a radix sort for up to 16 bits.
    order = numpy.argsort(keys, kind="stable")
    ordered = keys.take(order)
    return order, [0, *(numpy.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)]


def _representatives(rows: Array) -> Array:
    """Return for each row the index of an equal row. Equal rows get the same index, unless hashes collide."""
    width = rows.shape[1]
    words = [rows[:, min(at, width - 8) :][:, :8].view("<u8")[:, 0].copy() for at in range(0, width, 8)]
    hashes = numpy.zeros(len(rows), numpy.uint64)
    for word in words:
        hashes = (hashes ^ hashes >> numpy.uint64(32) ^ word) * numpy.uint64(SCRAMBLE)
    slots, own = (hashes >> numpy.uint64(48)).view(numpy.int64), numpy.arange(len(rows))
    table = numpy.empty(2**16, numpy.intp)
    table[slots] = own
    equals = table.take(slots)
    return numpy.where(numpy.logical_and.reduce([word.take(equals) == word for word in words]), equals, own)


def _frame(block: bytes) -> tuple[Array, Array]:
    """Find where the short records with a valid header begin and end."""
    data = _view(block, "u1")
    starts = numpy.flatnonzero(data[HEADER:] == 0x09)
    lengths = data.take(starts)
    ends = starts + FRAME + lengths
    valid = _view(block, "<u8")[starts] == lengths
    valid &= _view(block, "<u4")[starts + 8] == numpy.frombuffer(LENGTH_CRCS, "<u4").take(lengths)
    valid &= (ends <= len(block)) & (lengths >= 20)
    return starts[valid], ends[valid]


def _layouts(block: bytes, starts: Array, ends: Array) -> Array:
    """Pack each payload's length, its step's bytes and the bytes after its value into one number, or 0."""
    data, words = _view(block, "u1"), _view(block, "<u8")
    step_at = starts + HEADER + STEP_AT
    continues = data.take(step_at) == 0x10
    step_bytes = continues.astype(numpy.int64)
    for place in range(1, MAX_STEP_BYTES + 1):
        step_bytes += continues
        continues &= data.take(step_at + place) >= 0x80
        if not continues.any():
            break
    summary_at = step_at + step_bytes
    one_value = data.take(summary_at + 3) == ends - summary_at - 8
    after_value = numpy.zeros(len(starts), numpy.int64)
    for after_name, metadata in METADATA_BYTES.items():
        after_value[words[ends - 12 - after_name] == PLUGIN_NAME] = metadata
    value_at = ends - after_value - 8
    # The byte is a length of 4, or simple_value's key.
    marked = data.take(value_at - 1) == numpy.where(after_value, 0x04, 0x15)
    plain = one_value & marked & ~continues & (value_at > summary_at)
    layouts: Array = ((ends - starts - FRAME) << 8 | step_bytes << 4 | after_value) * plain
    return layouts


def _intact(payloads: Array) -> bool:
    """Check every payload's CRC in one call.

    A CRC is linear, and a payload followed by its own plain CRC leaves the same remainder whatever it holds.
    So valid payloads end to end have the same CRC as any others of their length.
    """
    crcs = payloads[:, -4:].view("<u4")
    rotated = crcs - numpy.uint32(CRC_MASK)
    crcs[:] = rotated << 15 | rotated >> 17
    blank = bytes(payloads.shape[1] - 4)
    valid = (blank + struct.pack("<I", google_crc32c.value(blank))) * len(payloads)
    return bool(google_crc32c.value(payloads.tobytes()) == google_crc32c.value(valid))


def _extract(payloads: Array, step_bytes: int, value_at: int) -> tuple[Array, Array, Array]:
    """Return the steps, times and values, and zero them in the payloads."""
    steps = numpy.zeros(len(payloads), numpy.int64)
    for place in range(step_bytes - 1):
        digits = payloads[:, STEP_AT + 1 + place]
        steps |= (digits & 0x7F).astype(numpy.int64) << 7 * place
        digits &= 0x80
    times, values = payloads[:, 1:STEP_AT].view("<f8")[:, 0], payloads[:, value_at:][:, :4].view("<f4")[:, 0]
    with numpy.errstate(invalid="ignore"):  # A signalling NaN would cause a warning.
        extracted = steps, times.copy(), values.astype(numpy.float64)
    times[:] = values[:] = 0
    return extracted


@lru_cache(maxsize=8192)
def _tag_of(pattern: bytes, value_at: int) -> str | None:
    """Return the pattern's tag, if numbers put into the blanks decode as the time, step and only scalar."""
    step = 1 if pattern[STEP_AT] == 0x10 else 0
    for probe in (1.5, -(2.0**-20) * 1234567):
        payload = bytearray(pattern)
        struct.pack_into("<d", payload, 1, probe)
        payload[STEP_AT + 1] |= step
        struct.pack_into("<f", payload, value_at, probe)
        try:
            event = Event.FromString(bytes(payload))
        except (DecodeError, UnicodeDecodeError):
            return None
        values = event.summary.value
        if (event.wall_time, event.step, list(map(item_of, values))) != (probe, step, [probe]):
            return None
        if values[0].HasField("tensor") and not values[0].metadata.plugin_data.plugin_name:
            return None  # Its meaning depends on an earlier event.
    return str(values[0].tag)
