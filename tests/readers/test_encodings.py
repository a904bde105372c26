"""Each way of writing a scalar, and what only looks like one."""

import math

import pytest
import torch
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event

from support.events import record, scalars
from support.reading import NOW, PATHS, Reading, tensor_event


@pytest.fixture(params=PATHS)
def reading(request, tmp_path):
    return Reading(tmp_path / "tfevents", PATHS[request.param]())


@pytest.mark.parametrize(
    ("dtype", "torch_dtype", "field", "listed", "number"),
    [
        ("FLOAT", "float32", "float_val", -1.5, -1.5),
        ("DOUBLE", "float64", "double_val", 0.1, 0.1),
        ("HALF", "float16", "half_val", 0xBE00, -1.5),
        ("BFLOAT16", "bfloat16", "half_val", 0xBFC0, -1.5),
        ("BOOL", "bool", "bool_val", True, True),
        ("INT8", "int8", "int_val", -3, -3),
        ("INT16", "int16", "int_val", -300, -300),
        ("INT32", "int32", "int_val", -(2**30), -(2**30)),
        ("INT64", "int64", "int64_val", -(2**40), -(2**40)),
        ("UINT8", "uint8", "int_val", 200, 200),
        ("UINT16", "uint16", "int_val", 60_000, 60_000),
        ("UINT32", "uint32", "uint32_val", 2**31, 2**31),
        ("UINT64", "uint64", "uint64_val", 2**63, 2**63),
    ],
)
def test_tensors_of_every_dtype(reading, dtype, torch_dtype, field, listed, number):
    raw = bytes(torch.tensor([number], dtype=getattr(torch, torch_dtype)).view(torch.uint8).tolist())
    for fields in ({field: [listed]}, {"tensor_content": raw}):
        reading.append(
            record(tensor_event("x", "scalars", dtype=getattr(types_pb2, f"DT_{dtype}"), **fields))
        )
    assert repr(reading.values) == repr({"x": [float(number)] * 2})


def test_what_is_no_scalar(reading):
    events = [
        tensor_event("vector", "scalars", [2], dtype=1, float_val=[1, 2]),
        tensor_event("filled", "scalars", [2], dtype=1, float_val=[1]),
        tensor_event("short", "scalars", dtype=2, tensor_content=b"1234"),
        tensor_event("complex", "scalars", dtype=8, tensor_content=b"12345678"),
        tensor_event("empty", "scalars", dtype=1),
        tensor_event("word", "scalars", dtype=7, string_val=[b"1"]),
        tensor_event("foreign", "custom", dtype=1, float_val=[1]),
        tensor_event("foreign", dtype=1, float_val=[2]),
    ]
    reading.append(b"".join(map(record, events)))
    assert (reading.points, reading.media, reading.damaged) == ({}, [], 0)


def test_the_first_tag_is_of_any_kind(reading):
    hparams = {"tag": "_hparams_/experiment", "metadata": {"plugin_data": {"plugin_name": "hparams"}}}
    reading.append(record(Event(wall_time=NOW, summary={"value": [hparams]})) + scalars(1, NOW + 1, {"a": 1}))
    assert (reading.first_tag, reading.time) == ("_hparams_/experiment", NOW + 1)


@pytest.mark.parametrize("absurd", [math.nan, math.inf, -1, 0, 1e300])
def test_an_absurd_time_gives_way_to_the_one_before_or_the_files(reading, absurd):
    reading.append(b"".join(scalars(1, time, {"a": 1}) for time in (absurd, NOW, absurd)))
    assert [time for _, time, _ in reading.points["a"]] == [reading.path.stat().st_mtime, NOW, NOW]
    assert reading.time == NOW


def test_a_very_long_text_is_noted_and_not_held(reading):
    for tag, text in (("long", b"x" * 2**20), ("args", b"old"), ("args", b"new")):
        reading.append(record(tensor_event(tag, "text", dtype=7, string_val=[text])))
    assert reading.texts == {"args": "new"}
    assert [item.tag for item in reading.media] == ["long", "args", "args"]
