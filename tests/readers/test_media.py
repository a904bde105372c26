"""Histograms, text and images: summed up in passing, and read again from their offsets."""

import math
import struct
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from torch.utils.tensorboard import SummaryWriter

from support.events import record
from support.reading import NOW, Reading, tensor_event
from trainmon.model.errors import SourceError
from trainmon.model.point import Histogram, Image
from trainmon.sources.logs.formats import format_of, is_log
from trainmon.web.api.run_media import read_media

SAMPLES = Path(__file__).parents[1] / "data/event-logs"
WEIGHTS = np.random.default_rng(0).normal(0.5, 2, 10_000)
HALF_DEAD = np.concatenate([WEIGHTS, np.zeros(10_000)])


def read(tmp_path, data, name="tfevents"):
    return Reading(tmp_path / name, format_of(name).reader()).append(data)


def spread_from_torch(tmp_path, values):
    with SummaryWriter(tmp_path / "run") as writer:
        writer.add_histogram("w", values, 1)
    return read(tmp_path, next((tmp_path / "run").iterdir()).read_bytes()).media[0].spread


def spread_from_tensorflow(tmp_path, values):
    return read(tmp_path, record(Event(wall_time=NOW, summary=histogram_pb("w", values)))).media[0].spread


@pytest.mark.parametrize(
    ("values", "share"), [(WEIGHTS, 0), (HALF_DEAD, 0.5), (np.zeros(9), 1), (np.ones(9), 0)]
)
def test_pytorchs_histograms_are_exact(tmp_path, values, share):
    expected = (values.min(), values.max(), values.mean(), values.std(), share)
    assert spread_from_torch(tmp_path, values) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "share"),
    [(WEIGHTS, None), (HALF_DEAD, None), (WEIGHTS + 99, 0), (WEIGHTS * 1e-9, 1), (np.zeros(9), 1)],
)
def test_coarse_buckets_give_a_share_near_zero_only_where_they_can(tmp_path, values, share):
    spread, bucket = spread_from_tensorflow(tmp_path, values), np.ptp(values) / 30
    assert spread[:2] == pytest.approx((values.min(), values.max()))
    assert spread[2:4] == pytest.approx((values.mean(), values.std()), abs=bucket / 2)
    assert spread.near_zero == share


@pytest.mark.parametrize("rows", [[], [0, 1, 0], [0, 1, -1], [1, 0, 1], [0, math.nan, 1], [0, 1, math.inf]])
def test_a_malformed_histogram_is_left_out(tmp_path, rows):
    event = tensor_event("w", "histograms", [len(rows) // 3, 3], dtype=2, double_val=rows)
    assert read(tmp_path, record(event)).media == []


@pytest.mark.parametrize(
    ("sample", "kinds"),
    [
        ("torch_basic", {"histogram", "text", "image"}),
        ("keras", {"histogram"}),
        ("tf1_metadata_once", {"text"}),
        ("visualdl_mnist", {"histogram", "text", "image"}),
    ],
)
def test_the_samples_media_can_be_read_again(tmp_path, sample, kinds):
    found = set()
    for path in filter(lambda path: is_log(path.name), (SAMPLES / sample).rglob("*")):
        for item in read(tmp_path, path.read_bytes(), path.name).media:
            found.add(item.kind)
            again = read_media(path, item.offset, item.tag)
            assert isinstance(again, {"histogram": Histogram, "text": str, "image": Image}[item.kind])
            if item.kind == "histogram":
                assert again.edges[0] == item.spread.min <= item.spread.mean <= item.spread.max
                assert len(again.edges) == len(again.counts) + 1
            if item.kind == "image":
                assert again.encoded.startswith(b"\x89PNG")
    assert found == kinds


@pytest.mark.parametrize("plugin", ["images", ""])
def test_tensorflows_image_batch_gives_all_its_images(tmp_path, plugin):
    event = tensor_event("x", plugin, [4], dtype=7, string_val=[b"8", b"8", b"first", b"second"])
    assert read_media(read(tmp_path, record(event)).path, 0, "x") == Image(b"first", (b"second",))


def test_an_item_that_is_gone_is_a_clear_error(tmp_path):
    path = read(tmp_path, record(tensor_event("note", "text", dtype=7, string_val=[b"hi"]))).path
    for offset, tag in ((0, "other"), (3, "note"), (999, "note")):
        with pytest.raises(SourceError, match="has changed"):
            read_media(path, offset, tag)
    path.write_bytes(struct.pack("<Q", 2**60) * 9)
    with pytest.raises(SourceError, match="has changed"):
        read_media(path, 0, "note")
    with pytest.raises(SourceError, match="cannot read"):
        read_media(tmp_path / "missing", 0, "note")
