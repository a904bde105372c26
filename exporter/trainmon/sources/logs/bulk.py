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
LENGTH_CRCS = numpy.frombuffer(b"".join(masked_crc(struct.pack("<Q", n)) for n in range(256)), "<u4")
PLUGIN_NAME = numpy.uint64(int.from_bytes(b"\x07scalars", "little"))
# This maps the bytes after the plugin's name to the bytes of metadata after a tensor's value.
METADATA_BYTES = {0: 13, 2: 15}
HIGH_BITS, ONE = numpy.uint64(0x8080808080808080), numpy.uint64(1)
SCRAMBLE = numpy.cumprod(numpy.full(40, 0x9E3779B97F4A7C15, numpy.uint64))  # A record has fewer words.

# Once glibc has freed this much in one piece, it keeps twice as much in hand. Otherwise it gives each block's
# arrays back to the system, and faulting them in again is a tenth of the cost of reading.
bytes(8 * 2**20)


class Row(NamedTuple):
    """Scalar events that follow one another with no gap."""

    first_tag: str
    last_time: float
    end: int


class BulkScalars:
    """A SeriesBuilder that can also add whole rows of its block."""

    def __init__(self, block: bytes, offset: int) -> None:
        self._ids: dict[str, int] = defaultdict(count().__next__)
        starts, lengths = _frame(block)
        ends, ids = starts + FRAME + lengths, numpy.full(len(starts), -1, numpy.int32)
        steps, times, values = (numpy.empty(len(ids), each) for each in (numpy.int64, float, float))
        order, cuts = _sort(lengths)
        for group in (order[first:stop] for first, stop in pairwise(cuts)):
            # Whole words are faster to copy and compare, so each row begins with the end of its header.
            size = int(lengths[group[0]]) + 4
            lead = -size % 8
            rows = _rows_at(block, starts.take(group) + (HEADER - lead), lead + size)
            if _intact(rows, lead):
                payloads = rows[:, lead:-4]
                steps[group], times[group] = _take_steps(payloads), _take_times(payloads)
                values[group], values_at = _take_values(payloads)
                ids[group] = self._identify(payloads, _representatives(rows.view("<u8")), values_at)
        known = (ids >= 0) & (times > 0) & (times < LATEST_TIME)
        kept = slice(None) if known.all() else known.nonzero()
        starts, ends = starts[kept] + offset, ends[kept] + offset
        self._found: list[Array] = [column[kept] for column in (ids, steps, times, values)]
        self._ends = ends
        cuts = [0, *(numpy.flatnonzero(starts[1:] != ends[:-1]) + 1).tolist(), len(ends)]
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

    def _identify(self, patterns: Array, equals: Array, values_at: Array) -> Array:
        """Return the id of each pattern's tag, or -1."""
        distinct = numpy.flatnonzero(equals == numpy.arange(len(equals)))
        listed = patterns[distinct].view(f"V{patterns.shape[1]}").ravel().tolist()
        tags = map(_tag_of, listed, values_at[distinct].tolist())
        ids = numpy.empty(len(equals), numpy.int32)
        ids[distinct] = [self._ids[tag] if tag else -1 for tag in tags]
        return ids.take(equals)


def _rows_at(block: bytes, starts: Array, width: int) -> Array:
    """Copy so many bytes from each start."""
    overlapping: Array = numpy.ndarray(max(0, len(block) - width + 1), f"V{width}", block, strides=(1,))
    return overlapping[starts].view(numpy.uint8).reshape(-1, width)


def _column(rows: Array, at: int, dtype: str) -> Array:
    """View the number that begins at this byte of each row."""
    return rows[:, at:][:, : numpy.dtype(dtype).itemsize].view(dtype)[:, 0]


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
    slots = ((rows @ SCRAMBLE[: rows.shape[1]]) >> numpy.uint64(48)).view(numpy.int64)
    table, own = numpy.empty(2**16, numpy.intp), numpy.arange(len(rows))
    table[slots] = own
    equals = table.take(slots)
    collided = numpy.flatnonzero(rows.take(equals, axis=0) != rows) // rows.shape[1]
    equals[collided] = collided
    return equals


def _frame(block: bytes) -> tuple[Array, Array]:
    """Find where the short records with a valid header begin, and the lengths of their payloads."""
    data = numpy.frombuffer(block, numpy.uint8)
    starts = numpy.flatnonzero(data[HEADER:-4] == 0x09)
    lengths, heads = data.take(starts), _rows_at(block, starts, FRAME)
    valid = (_column(heads, 0, "<u8") == lengths) & (_column(heads, 8, "<u4") == LENGTH_CRCS.take(lengths))
    valid &= (starts + lengths <= len(block) - FRAME) & (lengths >= 20)
    return starts[valid], lengths[valid]


def _intact(rows: Array, lead: int) -> bool:
    """Check every payload's CRC in one call, and blank it. All rows have the same `lead` bytes before their payloads.

    A CRC is linear, and a payload followed by its own plain CRC leaves the same remainder whatever it holds.
    So valid payloads end to end have the same CRC as any others of their length.
    """
    crcs = _column(rows, -4, "<u4")
    rotated = crcs - numpy.uint32(CRC_MASK)
    crcs[:] = rotated << 15 | rotated >> 17
    found, blank = google_crc32c.value(rows.tobytes()), bytes(rows.shape[1] - lead - 4)
    crcs[:] = 0
    valid = rows[0, :lead].tobytes() + blank + struct.pack("<I", google_crc32c.value(blank))
    return bool(found == google_crc32c.value(valid * len(rows)))


def _take_times(payloads: Array) -> Array:
    """Like the next two functions, it blanks in the payloads what it returns."""
    column = _column(payloads, 1, "<f8")
    times, column[:] = column.copy(), 0
    return times


def _take_steps(payloads: Array) -> Array:
    """A step has seven bits in each byte, and ends with the first byte whose high bit is clear. Step 0 is left out."""
    column = _column(payloads, STEP_AT + 1, "<u8")
    words = column.copy()
    last_bytes = ~words & HIGH_BITS
    bits = words & (last_bytes ^ (last_bytes - ONE)) & ~HIGH_BITS
    bits[payloads[:, STEP_AT] != 0x10] = 0
    column[:] = words ^ bits
    digits, steps = bits.view(numpy.int64), numpy.zeros(len(bits), numpy.int64)
    for place in range(int(digits.max()).bit_length() // 8 + 1):
        steps |= (digits >> place) & (0x7F << 7 * place)
    return steps


def _take_values(payloads: Array) -> tuple[Array, Array]:
    """Return the values and their places. A value comes last, unless it is a tensor's with metadata after it."""
    last = payloads.shape[1] - 4
    places, values = numpy.full(len(payloads), last), numpy.empty(len(payloads))
    for after_name, metadata in METADATA_BYTES.items():
        places[_column(payloads, -8 - after_name, "<u8") == PLUGIN_NAME] = last - metadata
    for after in (0, *METADATA_BYTES.values()):
        if (chosen := places == last - after).any():
            column = _column(payloads, last - after, "<f4")
            with numpy.errstate(invalid="ignore"):  # A signalling NaN would cause a warning.
                numpy.copyto(values, column, where=chosen)
            numpy.copyto(column, 0, where=chosen)
    return values, places


@lru_cache(maxsize=8192)
def _tag_of(pattern: bytes, value_at: int) -> str | None:
    """Return the pattern's tag, if numbers put into the blanks decode as the time, step and only scalar."""
    has_step = pattern[STEP_AT] == 0x10
    for step, probe in ((1 * has_step, 1.5), (2 * has_step, -(2.0**-20) * 1234567)):
        payload = bytearray(pattern)
        struct.pack_into("<d", payload, 1, probe)
        payload[STEP_AT + 1] |= step
        struct.pack_into("<f", payload, value_at, probe)
        try:
            event = Event.FromString(bytes(payload))
        except (DecodeError, UnicodeDecodeError):
            return None
        values = event.summary.value
        if len(values) != 1 or (event.wall_time, event.step, item_of(values[0])) != (probe, step, probe):
            return None
        if values[0].HasField("tensor") and not values[0].metadata.plugin_data.plugin_name:
            return None  # Its meaning depends on an earlier event.
    return str(values[0].tag)
