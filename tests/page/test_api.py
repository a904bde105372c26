import asyncio
import csv
import io
import json
import random
import time

import numpy
import pytest

from support.events import EventFile
from support.exporter import trainmon, wait_for
from support.pushes import Pusher, api
from support.watch import Watch
from trainmon.monitor.run.view import LogPoints
from trainmon.sources.logs.directory import LogDirectory
from trainmon.sources.poller import SourceHealth
from trainmon.storage.history import History
from trainmon.storage.writes import POINT
from trainmon.web.api import file_points
from trainmon.web.api.file_points import means_around, minmax_indices
from trainmon.web.api.run_points import RunPoints, View


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_every_lone_spike_nan_and_resume(seed):
    rng = random.Random(seed)
    count = rng.randrange(5000, 50_000)
    points = numpy.zeros(count, POINT)
    spike, dip, invalid, resume = rng.sample(range(1, count), 4)
    points["step"] = numpy.arange(count) - 500 * (numpy.arange(count) >= resume)
    points["value"] = 1
    points["value"][[spike, dip, invalid]] = 1e30, -9, numpy.nan
    chosen = minmax_indices(points, 100)
    assert {0, spike, dip, invalid, resume - 1, resume, count - 1} <= set(chosen) and len(chosen) < 310
    far = chosen[(abs(chosen - spike) > 7) & (abs(chosen - dip) > 7) & (chosen != invalid)]
    assert set(means_around(points, far, 7)) == {1}


def test_a_zoom_brings_every_step(serve):
    exporter = serve()
    Pusher(exporter).train(range(1, 20_001), lambda step: 50 if step == 12_345 else 1)
    whole = api(exporter, "run/points", name="r", tag="loss", smooth=0.5)
    assert (whole["count"], len(whole["steps"]) < 1300, max(whole["values"]), max(whole["smoothed"]) < 2) == (
        20_000,
        True,
        50,
        True,
    )
    assert api(exporter, "run/points", name="r", tag="loss", **{"from": 100, "to": 200})["steps"] == list(
        range(99, 202)
    )


def test_files_are_followed_and_exported_whole_with_tags_as_text(serve, tmp_path):
    events = EventFile(tmp_path / "logs/r", time.time()).log(
        1, time.time(), {'=cmd|"损失",x': 0.5, "loss": 9}
    )
    exporter = serve("--logdir", tmp_path / "logs")
    wait_for(lambda: api(exporter, "overview")["runs"])
    assert api(exporter, "run/points", name="r", tag="loss")["values"] == [9]
    events.log(2, time.time(), {"loss": float("inf")})
    assert api(exporter, "run/points", name="r", tag="loss")["values"] == [9, "Inf"]
    Pusher(exporter).train([3], lambda _: 7)
    rows = list(csv.reader(io.StringIO(exporter.request("/api/run/csv?name=r")[1].removeprefix("\ufeff"))))
    assert [(tag, step, value) for tag, step, _, value in rows] == [
        ("tag", "step", "value"),
        ("loss", "3", "7.0"),
        ('\'=cmd|"损失",x', "1", "0.5"),
    ]


def test_a_huge_run_is_held_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(file_points, "MAX_POINTS", 1000)
    events = EventFile(tmp_path, 1)
    for step in range(3000):
        events.log(step, 1 + step, {"loss": 99 if step == 77 else 1})
    place = next(iter(LogDirectory(tmp_path).poll())).location
    points = file_points.FilePoints().points(
        LogPoints({str(events.path): (str(events.path), place)}, ()), "loss"
    )
    assert (len(points) <= 1000, points["value"].max(), points["step"][-1]) == (True, 99, 2999)


def test_a_zoom_into_a_thinned_curve_brings_its_points_and_the_true_count(tmp_path, monkeypatch):
    monkeypatch.setattr(file_points, "MAX_POINTS", 1000)
    events = EventFile(tmp_path / "r", 1)
    for step in range(5000):
        events.log(step, 1 + step, {"loss": 1 + step % 7})
    (run,) = Watch(tmp_path).monitor.views()

    async def curves():
        points = RunPoints(History(tmp_path, SourceHealth(1)))
        return [
            await points.curve(run, "loss", None, View("step", *each, 0)) for each in ((0, 1e9), (100, 199))
        ]

    whole, zoomed = asyncio.run(curves())
    assert (whole["count"], zoomed["count"], zoomed["steps"]) == (5000, 100, list(range(100, 200)))


def save_state(folder, history):
    folder.mkdir(parents=True)
    state = {"global_step": history[-1]["step"], "max_steps": 9000, "log_history": history}
    (folder / "trainer_state.json").write_text(json.dumps(state))


def test_an_early_evaluation_stays_at_its_own_step(tmp_path):
    losses = [{"step": step, "loss": 1 / step} for step in (500, 1000)]
    save_state(tmp_path / "saved/checkpoint-1000", [{"step": 0, "eval_loss": 3}, *losses])
    EventFile(tmp_path / "events", 1).log(0, 2, {"eval/loss": 3}).log(500, 60, {"train/loss": 2})

    async def steps(run):
        points = RunPoints(History(tmp_path, SourceHealth(1)))
        return (await points.curve(run, "eval/loss", "train/loss", View("step", 0, 1e9, 0)))["steps"]

    assert [asyncio.run(steps(run)) for run in Watch(tmp_path).monitor.views()] == [[0], [0]]


def test_an_open_chart_drops_the_points_of_a_log_that_was_replaced(tmp_path):
    points, values = file_points.FilePoints(), []
    for step, loss in ((20, 1), (10, 5)):
        save_state(tmp_path / f"r/checkpoint-{step}", [{"step": step, "loss": loss}])
        place = next(iter(LogDirectory(tmp_path).poll())).location
        files = {"log": (str(tmp_path / f"r/checkpoint-{step}/trainer_state.json"), place)}
        values.append(points.points(LogPoints(files, ()), "train/loss")["value"].tolist())
    assert values == [[1], [5]]


def test_bad_requests_name_their_fault(serve):
    exporter = serve()
    Pusher(exporter).train([1])
    for path, body, status, fault in [
        ("run", None, 400, "`name`"),
        ("run?name=nobody", None, 404, "No run"),
        ("run/points?name=r&tag=loss&from=nan", None, 400, "`from`"),
        ("run/points?name=r&tag=loss&axis=value", None, 400, "`axis`"),
        ("run/image?name=r&tag=x", None, 404, "no image"),
        ("run/notes?name=r", b'{"tags": "a", "description": ""}', 400, "$.tags"),
        (
            "run/notes?name=r",
            json.dumps({"tags": ["x" * 999], "description": ""}).encode(),
            400,
            "100 characters",
        ),
    ]:
        answer = exporter.request(f"/api/{path}", body, "PUT" if body else "GET")
        assert (answer[0], fault in answer[1]) == (status, True), answer
    assert exporter.request("/monitor/..%2Fpage.py")[0] == 404


def test_inspect_prints_the_pages_summary(serve, tmp_path):
    events = EventFile(tmp_path / "logs/r", 1000)
    for step, loss in enumerate([3, 1, 2, 2], 1):
        events.log(100 * step, 1000 + 60 * step, {"loss": 1 / step, "val_loss": loss})
    exporter = serve("--logdir", tmp_path / "logs")
    wait_for(lambda: api(exporter, "overview")["runs"])
    summary = api(exporter, "run", name="r")["summary"]
    assert (summary["best_eval_loss"], summary["duration"]) == ({"value": 1, "step": 200}, 180)
    assert (
        json.loads(trainmon("inspect", tmp_path / "logs", "--json").stdout)["runs"][0]["summary"] == summary
    )
    printed = trainmon("inspect", tmp_path / "logs").stdout
    assert "3 min" in printed and "loss: 1, at step 200" in printed and summary["advice"][0] in printed
