import random

import pytest

from support.reading import NOW, Reading
from support.trackers import BLOCK, SWANLAB_HEADER, framed, row
from trainmon.sources.logs.trackers import framing, swanlab
from trainmon.sources.logs.trackers.swanlab import SwanLabReader
from trainmon.sources.logs.trackers.wandb import WandbReader


def random_rows(rng):
    values = [rng.random() for _ in range(120)]
    sizes = [0, 0, 0, 1, 50, 3000, 3000, 70_000]
    rows = [
        row(NOW + step, step, {"loss": value, "note": "x" * rng.randint(0, rng.choice(sizes))})
        for step, value in enumerate(values)
    ]
    return values, *framed(rows)


@pytest.mark.parametrize("seed", range(8))
def test_records_in_random_pieces_give_the_same_points(tmp_path, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(framing, "STRETCH_BYTES", rng.choice([1, 32]) * BLOCK)
    values, data, _ = random_rows(rng)
    whole = Reading(tmp_path / "whole", WandbReader()).append(data)
    pieces = Reading(tmp_path / "pieces", WandbReader()).append_in_pieces(data, rng)
    assert whole.values == {"loss": values}
    assert (pieces.points, pieces.damaged) == (whole.points, 0)


@pytest.mark.parametrize("seed", range(4))
def test_a_swanlab_row_that_arrives_in_pieces_keeps_its_real_step(tmp_path, seed):
    records = [
        swanlab.Record(scalar={"key": key, "step": own, "value": {"number": value}})
        for own in range(200)
        for key, value in ((b"loss", own / 2), (b"global_step", 10 * own), (b"__swanlab__.cpu", 3))
    ]
    data, _ = framed([each.SerializeToString() for each in records], SWANLAB_HEADER)
    points = Reading(tmp_path / "log", SwanLabReader()).append_in_pieces(data, random.Random(seed)).points
    assert {tag: [(step, value) for step, _, value in each] for tag, each in points.items()} == {
        "loss": [(10 * own, own / 2) for own in range(200)]
    }


@pytest.mark.parametrize("seed", range(40))
def test_damage_loses_only_its_block(tmp_path, seed):
    rng = random.Random(seed)
    values, data, blocks = random_rows(rng)
    at, broken = rng.randrange(7, len(data) - BLOCK), bytearray(data)
    broken[at] ^= rng.randrange(1, 256)
    reading, cut = Reading(tmp_path / "log", WandbReader()), rng.randrange(len(data))
    reading.append(broken[:cut]).append(broken[cut:])
    found = {step: value for step, _, value in reading.points["loss"]}
    lost = set(range(len(values))) - found.keys()
    assert all(values[step] == value for step, value in found.items())
    assert all(blocks[step][0] <= at // BLOCK <= blocks[step][1] for step in lost)
    assert reading.damaged == bool(lost)


@pytest.mark.parametrize(("reader", "header"), [(WandbReader, ()), (SwanLabReader, (SWANLAB_HEADER,))])
def test_nonsense_with_a_right_checksum_is_counted(tmp_path, reader, header):
    rng = random.Random(0)
    payloads = [bytearray(row(NOW, 1, {"loss": 1.0, "a": {"b": 2}})) for _ in range(3000)]
    for payload in payloads:
        payload[rng.randrange(len(payload))] = rng.randrange(256)
    assert Reading(tmp_path / "log", reader()).append(framed(payloads, *header)[0]).damaged > 0


def test_a_record_that_is_too_large_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "MAX_RECORD_BYTES", 2 * BLOCK)
    data, _ = framed([row(NOW, 0, {"loss": 1, "note": "x" * 4 * BLOCK}), row(NOW, 1, {"loss": 2})])
    reading = Reading(tmp_path / "log", WandbReader()).append(data)
    assert (reading.values, reading.damaged) == ({"loss": [2]}, 1)
