"""VisualDL's records. They have no checksum, so only damage to their structure can be seen."""

import random
import struct
from pathlib import Path

import pytest

from support.reading import Reading
from trainmon.sources.logs.visualdl import VisualDLReader

SAMPLE = next(
    (Path(__file__).parents[1] / "data/event-logs/visualdl_mnist").rglob("vdlrecords*")
).read_bytes()
# From VisualDL 2.5.3: add_scalars("loss", {"train": 0.5, "val": 0.0}, 3, walltime=1700000000123),
# then add_scalar("lr", 0.0, 0, walltime=1700000001).
WRITTEN = bytes.fromhex(
    "1a000000000000000a18120d6d6574615f646174615f7461671880d095ffbc3152001f000000000000000a1d080312046c6f"
    "737318fbd095ffbc31720c0a05747261696e150000003f18000000000000000a16080312046c6f737318fbd095ffbc317205"
    "0a0376616c11000000000000000a0f12026c721881e2cfaa062500000000"
)


def reading(tmp_path, name="vdlrecords"):
    return Reading(tmp_path / name, VisualDLReader())


def records_of(data):
    while data:
        end = 8 + struct.unpack_from("<Q", data)[0]
        yield data[:end]
        data = data[end:]


def test_sub_tags_zeros_and_a_callers_seconds(tmp_path):
    found = reading(tmp_path).append(WRITTEN)
    assert found.points == {
        "loss/train": [(3, 1700000000.123, 0.5)],
        "loss/val": [(3, 1700000000.123, 0.0)],
        "lr": [(0, 1700000001, 0.0)],
    }
    assert found.first_tag == "loss/train"


@pytest.mark.parametrize("seed", range(5))
def test_any_split_into_writes_gives_the_same(tmp_path, seed):
    whole = reading(tmp_path, "whole").append(SAMPLE)
    split = reading(tmp_path).append_in_pieces(SAMPLE, random.Random(seed))
    assert (split.points, split.media, split.damaged) == (whole.points, whole.media, 0)


@pytest.mark.parametrize("seed", range(30))
def test_reading_resumes_after_crashes_zeros_and_false_lengths(tmp_path, seed):
    rng = random.Random(seed)
    records = list(records_of(SAMPLE))
    hit = rng.sample(range(0, len(records) - 1, 2), 10)
    spared = b"".join(each for index, each in enumerate(records) if index not in hit)
    for index in hit:
        sound = records[index]
        cut = sound[: rng.randrange(1, len(sound))]
        records[index] = rng.choice([cut, bytes(5000), rng.randbytes(8) + sound[8:]])
    found = reading(tmp_path).append(b"".join(records))
    assert (found.points, found.damaged) == (reading(tmp_path, "spared").append(spared).points, len(hit))


@pytest.mark.parametrize("seed", range(30))
def test_changed_bytes_never_raise_or_stop_the_reading(tmp_path, seed):
    rng, data = random.Random(seed), bytearray(SAMPLE)
    for _ in range(50):
        data[rng.randrange(len(data))] = rng.randrange(256)
    assert reading(tmp_path).append(data + WRITTEN).values["lr"] == [0.0]
