"""Damage that random bytes would not hit on, and what it costs."""

import io
import struct
import tracemalloc

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from support.events import record, scalars
from support.reading import NOW, PATHS, Reading
from trainmon.sources.logs.events import EventReader
from trainmon.sources.logs.records import masked_crc

FIRST, LAST = scalars(1, NOW, {"loss": 1}), scalars(2, NOW, {"loss": 2})


@pytest.fixture(params=PATHS)
def reading(request, tmp_path):
    return Reading(tmp_path / "tfevents", PATHS[request.param]())


def header(length):
    return struct.pack("<Q", length) + masked_crc(struct.pack("<Q", length))


@pytest.mark.parametrize("arrived", [0, 5, 12, 25])
def test_zeros_at_the_end_are_waited_out(reading, arrived):
    reading.append(FIRST + LAST[:arrived].ljust(len(LAST), b"\0"))
    reading.path.write_bytes(FIRST + LAST)
    assert (reading.poll().values, reading.damaged) == ({"loss": [1, 2]}, 0)


def test_a_damaged_last_record_is_counted_once(reading):
    assert reading.append(FIRST + LAST[:-5] + b"wrong").damaged == 1
    assert (reading.poll().append(LAST).values, reading.damaged) == ({"loss": [1, 2]}, 1)


@pytest.mark.parametrize("length", [2**20, 2**62])
def test_a_long_record_cut_short_does_not_hide_what_follows(reading, length):
    reading.append(FIRST + header(length) + b"\x09 and then a crash" + LAST)
    assert (reading.values, reading.damaged) == ({"loss": [1, 2]}, 1)


def test_a_sound_record_that_is_no_event_is_damage(reading):
    reading.append(FIRST + header(5) + b"\xff" * 5 + masked_crc(b"\xff" * 5) + LAST)
    assert (reading.values, reading.damaged) == ({"loss": [1, 2]}, 1)


def test_a_huge_record_is_passed_over_without_being_held(tmp_path):
    reading = Reading(tmp_path / "tfevents", PATHS["general"]())
    reading.path.write_bytes(FIRST + record(Event(graph_def=b"g" * 20 * 2**20)) + LAST)
    tracemalloc.start()
    reading.poll()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (reading.values, reading.damaged) == ({"loss": [1, 2]}, 0)
    assert peak < 5 * 2**20


class CountingFile(io.BytesIO):
    bytes_read = 0

    def read(self, size):
        data = super().read(size)
        self.bytes_read += len(data)
        return data


@pytest.mark.parametrize("share", [0.5, 2])
@pytest.mark.parametrize("between", [b"", FIRST])
def test_garbage_is_read_in_linear_time(share, between):
    def bytes_read(count):
        unit = header(int(count * 100 * share)) + b"\x09" * (88 - len(between)) + between
        file, reader, offset = CountingFile(unit * count + LAST), EventReader(), 0
        while offset < count * 100:
            _, offset = reader.read(file, offset, count * 100 + len(LAST))
        return file.bytes_read

    assert bytes_read(4000) < 5 * bytes_read(1000)
