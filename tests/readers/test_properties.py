"""Seeded properties of the event reader. Points are compared by `repr`, which tells NaN, -0.0 and types."""

import math
import random

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

from support.events import record, scalars
from support.reading import NOW, PATHS, TAGS, Reading, random_events, tensor_event
from trainmon.sources.logs import events as event_files
from trainmon.sources.logs.records import Records


def tensorboards_points(path):
    plugins, points = {}, {}
    for event in EventFileLoader(str(path)).Load():
        for value in event.summary.value:
            if plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name) == "scalars":
                point = (event.step, event.wall_time, make_ndarray(value.tensor).item())
                points.setdefault(value.tag, []).append(point)
    return points


def summary_of(reading):
    return repr({name: value for name, value in vars(reading).items() if name not in ("path", "reader")})


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("seed", range(10))
def test_any_split_into_writes_gives_tensorboards_answer(tmp_path, path, seed):
    rng = random.Random(seed)
    data = b"".join(map(record, random_events(rng, 300)))
    reading = Reading(tmp_path / "tfevents", PATHS[path]()).append_in_pieces(data, rng)
    assert repr(reading.points) == repr(tensorboards_points(reading.path))
    assert (reading.damaged, reading.offset) == (0, len(data))


@pytest.mark.parametrize("seed", range(40))
def test_the_fast_and_general_paths_agree(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(event_files, "BLOCK_BYTES", rng.choice([100, 1000, 10_000, 2**20]))
    events = random_events(rng, 400)
    for event in rng.sample(events[1:], 10):
        event.wall_time = rng.choice([0, -1, math.nan, math.inf, 1e18])
    data = bytearray(b"".join(map(record, events)))
    for _ in range(seed % 4):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    fast, general = (Reading(tmp_path / name, reader()).append(data) for name, reader in PATHS.items())
    assert summary_of(fast) == summary_of(general)


def test_the_fast_path_takes_the_scalars_of_pytorch_and_keras(tmp_path, monkeypatch):
    monkeypatch.setattr(Records, "at", lambda *_: pytest.fail("took the general path"))
    data = b"".join(
        scalars(step, NOW, dict.fromkeys(TAGS[:-1], 0.5))
        + record(tensor_event("new", "scalars", step=step, dtype=1, float_val=[0.5]))
        + record(tensor_event("keras", "scalars", [], step=step, dtype=1, tensor_content=b"\0\0\0\x3f"))
        for step in (0, 1, 200, 2**40)
    )
    reading = Reading(tmp_path / "tfevents", PATHS["fast"]()).append(data)
    assert reading.values == {tag: [0.5] * 4 for tag in [*TAGS[:-1], "new", "keras"]}


def damage(data, rng):
    at = rng.randrange(len(data))
    return rng.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[: rng.randrange(1, len(data) - 3)],  # a crash
            data[: rng.randrange(len(data) - 3)] + bytes(rng.choice([30, 5000])),
            rng.randbytes(rng.choice([1, 20, 5000])),
            rng.randbytes(8) + data[8:],  # a false length
        ]
    )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("seed", range(30))
def test_damage_costs_only_the_damaged_records_and_each_counts_once(tmp_path, path, seed):
    rng = random.Random(seed)
    records = list(map(record, random_events(rng, 200)))
    hit = rng.sample(range(0, len(records) - 1, 2), 12)
    data = b"".join(damage(each, rng) if index in hit else each for index, each in enumerate(records))
    spared = b"".join(each for index, each in enumerate(records) if index not in hit)
    expected = Reading(tmp_path / "spared", PATHS["general"]()).append(spared)
    whole = Reading(tmp_path / "whole", PATHS[path]()).append(data)
    split = Reading(tmp_path / "split", PATHS[path]()).append_in_pieces(data, rng)
    assert repr(whole.points) == repr(split.points) == repr(expected.points)
    assert whole.damaged == split.damaged == len(hit)


def test_thousands_of_tags_of_one_length_stay_apart(tmp_path):
    values = {f"layer{number:04}": float(number) for number in range(3000)}
    data = b"".join(scalars(step, NOW, values) for step in (1, 2, 3))
    reading = Reading(tmp_path / "tfevents", PATHS["fast"]()).append(data)
    assert list(reading.values.items()) == [(tag, [value] * 3) for tag, value in values.items()]
