"""Small files in the shapes that the heavy frameworks write."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from support.watch import Watch
from trainmon.model.logs import RunLocation
from trainmon.monitor.run.view import LogPoints
from trainmon.web.api.file_points import FilePoints

FAILING = Path(__file__).parents[1] / "data/failing"
YOLO = "epoch,time,train/box_loss,train/cls_loss,metrics/mAP50(B),metrics/mAP50-95(B),val/box_loss,val/cls_loss,lr/pg0\n"
HOUR = 3600
PLACE = RunLocation("", "run", "run", "", ".")


def write(path, text, age=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)
    if age:
        os.utime(path, (time.time() - age,) * 2)
    return path


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def yolo_row(epoch, box=1.0, map50=None, fitness=None, seconds=60):
    fitness = fitness or epoch / 100
    return f"{epoch},{epoch * seconds},{box},0.5,{map50 or fitness},{fitness},2,0.25,0.01\n"


def yolo(tmp_path, rows, settings="epochs: 10\n", age=0):
    write(tmp_path / "detect/train/args.yaml", settings)
    return write(tmp_path / "detect/train/results.csv", YOLO + "".join(rows), age)


def kinds(run):
    return [finding["kind"] for finding in run["findings"]]


def test_ultralytics_has_a_summed_loss_a_total_and_an_end(tmp_path):
    table = yolo(tmp_path, map(yolo_row, range(1, 10)), "epochs: 10\napi_key: hunter2\n")
    watch = Watch(tmp_path)
    run, metrics = watch.run, watch.run["metrics"]
    assert (run["name"], run["state"], run["loss_source"]["unit"]) == ("detect/train", "running", "epoch")
    assert (metrics["loss"], metrics["eval_loss"], metrics["planned_steps"]) == (1.5, 2.25, 10)
    assert metrics["eta_seconds"] == pytest.approx(60)
    config = watch.monitor.views()[0].config
    assert config["epochs"] == 10
    assert config["api_key"] != "hunter2"
    write(table, yolo_row(10))
    watch.poll()
    assert watch.run["state"] == "finished"


def test_a_long_second_epoch_is_no_stall_but_a_missing_one_is(tmp_path):
    yolo(tmp_path, [yolo_row(1, seconds=5 * HOUR)])
    watch = Watch(tmp_path)
    watch.wait(18 * HOUR)  # Three epochs may be rolled back.
    assert (watch.run["state"], kinds(watch.run)) == ("running", [])
    watch.wait(6 * HOUR)
    assert kinds(watch.run) == ["stall"]


def test_timm_takes_an_epochs_length_from_its_settings_file_and_counts_from_zero(tmp_path):
    write(tmp_path / "args.yaml", "epochs: 2\nsched: cosine\ncooldown_epochs: 1\n", age=5 * HOUR)
    table = write(tmp_path / "summary.csv", "epoch,train_loss,eval_loss\n0,3,4\n")
    watch = Watch(tmp_path)
    watch.wait(6 * HOUR)
    assert (watch.run["state"], watch.run["metrics"]["planned_steps"]) == ("running", 3)
    write(table, "epoch,train_loss,eval_loss\n1,2,3\n2,1,2\n")
    watch.poll()
    assert (watch.run["state"], watch.run["step"], watch.run["metrics"]["loss"]) == ("finished", 2, 1)


@pytest.mark.parametrize(("map50", "state"), [(0.1, "finished"), (0.9, "ended")])
def test_patience_ends_a_run_and_doubt_about_it_is_no_stall(tmp_path, map50, state):
    rows = [yolo_row(1, fitness=0.2), yolo_row(2, fitness=0.19, map50=map50), yolo_row(3, fitness=0.1)]
    yolo(tmp_path, rows, "epochs: 100\npatience: 2\n", age=24 * HOUR)
    run = Watch(tmp_path).run
    assert (run["state"], kinds(run)) == (state, [])


@pytest.mark.parametrize(("epochs", "age"), [(2, 0), (10, 0), (10, 24 * HOUR)])
def test_a_nan_row_was_not_rolled_back_and_counts(tmp_path, epochs, age):
    yolo(tmp_path, [yolo_row(1), yolo_row(2, "nan")], f"epochs: {epochs}\n", age)
    assert "non_finite" in kinds(Watch(tmp_path).run)


def test_ultralytics_events_alone_get_a_loss_and_a_total(tmp_path):
    shutil.copytree(FAILING / "ultralytics-healthy", tmp_path / "run")
    run = Watch(tmp_path).run
    assert (run["roles"]["loss"], run["step"], run["metrics"]["planned_steps"]) == ("train/loss", 20, 100)
    events = next((tmp_path / "run").glob("events*"))
    assert len(FilePoints().points(LogPoints({"log": (str(events), PLACE)}, ()), "train/loss")) == 20


def test_the_pages_curve_has_each_point_once_after_a_rewrite(tmp_path):
    table = write(tmp_path / "metrics.csv", "loss,step\n3,0\n2,1\n")
    page, files = FilePoints(), LogPoints({"log": (str(table), PLACE)}, ())
    for text in table.read_text(), "loss,st", "loss,step,val_loss\n3,0,\n2,1,\n1,2,\n":
        table.write_text(text)
        values = page.points(files, "loss")["value"].tolist()
    assert values == [3, 2, 1]


def test_mmengine_is_one_run_whose_validation_lies_at_the_training_step(tmp_path):
    job, ran = tmp_path / "rtmdet/20260101_120000", tmp_path / "ran"
    write(
        job / "vis_data/config.py", f"x = open('{ran}', 'w')\ntrain_cfg = dict(max_epochs=3, type='Loop')\n"
    )
    write(job / "20260101_120000.log", "Epoch(train) [1][50/120]  lr: 1e-3  loss: 9.0\n" * 5)
    epochs = [
        lines(
            {"lr": 0.1, "data_time": 0.1, "loss": 1 / step, "epoch": epoch + 1, "iter": step, "step": step}
            for step in (120 * epoch + 50, 120 * epoch + 100)
        )
        + lines([{"accuracy/top1": 70 + epoch, "data_time": 0.1, "step": epoch + 1}])
        for epoch in range(3)
    ]
    for name in "scalars.json", "20260101_120000.json":
        write(job / "vis_data" / name, "".join(epochs[:2]))
    watch = Watch(tmp_path)
    run, metrics = watch.run, watch.run["metrics"]
    assert (run["name"], run["state"], run["step"]) == ("rtmdet/20260101_120000", "running", 220)
    assert (metrics["planned_steps"], metrics["eval_accuracy"], metrics["loss"]) == (360, 71, 1 / 220)
    write(job / "vis_data/scalars.json", epochs[2])
    (chunk,) = watch.poll()
    assert [each.last.step for each in chunk.content.series if each.tag == "val/accuracy/top1"] == [340]
    assert watch.run["state"] == "finished"
    assert not ran.exists()


def test_detectron2_shows_its_total_loss(tmp_path):
    rows = [{"iteration": step, "loss_cls": 1, "loss_box_reg": 2, "total_loss": 3} for step in (19, 39)]
    write(tmp_path / "metrics.json", lines([*rows, {"bbox/AP": 70.1, "iteration": 40}]))
    run = Watch(tmp_path).run
    assert (run["step"], run["metrics"]["loss"]) == (39, 3)


def test_each_verl_file_is_a_run_and_its_null_is_nan(tmp_path):
    for name, last in ("a", 0.1), ("b", None):
        rows = [{"step": step, "data": {"actor/pg_loss": loss}} for step, loss in ((1, 0.2), (2, last))]
        write(tmp_path / f"grpo/{name}.jsonl", lines(rows))
    write(tmp_path / "grpo/prompts.jsonl", lines({"step": step, "loss": 1} for step in range(5)))
    watch = Watch(tmp_path)
    assert {name: run["metrics"]["loss"] for name, run in watch.runs.items()} == {
        "grpo/a": 0.1,
        "grpo/b": "NaN",
    }
    (tmp_path / "grpo/b.jsonl").unlink()
    watch.poll()
    assert list(watch.runs) == ["grpo/a"]


def test_batches_that_count_anew_each_epoch_make_one_axis(tmp_path):
    rows = "1,10,train,4\n1,20,train,3\n1,,val,3.5\n2,10,train,2\n2,20,train,1\n2,,val,1.5\n"
    write(tmp_path / "log.csv", "epoch,batch,phase,loss\n" + rows)
    run = Watch(tmp_path).run
    assert (run["step"], run["metrics"]["loss"], run["metrics"]["eval_loss"]) == (40, 1, 1.5)


@pytest.mark.parametrize(
    "text",
    [
        "id,text,label\n1,good,1\n2,bad,0\n",
        "lr,epochs,loss\n0.1,1,3\n0.2,2,2\n",
        "lr,epoch,val_loss\n0.1,12,3\n0.2,7,2\n0.3,30,1\n",
        "lr,epoch,val_loss\n0.1,10,3\n0.2,10,2\n",
        "lr,epoch,val_loss\n0.1,10,3\n",
        "model,epoch,loss\na,1,3\na,2,2\nb,1,3\nb,2,1\n",
    ],
)
def test_a_data_set_or_a_sweep_is_no_run_and_adds_no_points(tmp_path, text):
    write(tmp_path / "sweep/results.csv", text)
    write(tmp_path / "job/results.csv", text)
    log = write(tmp_path / "job/history.csv", "epoch,loss,val_loss\n0,2,NA\n1,1,NA\n")
    watch = Watch(tmp_path)
    assert (watch.run["name"], watch.run["step"], watch.run["roles"].get("eval_loss")) == ("job", 1, None)
    assert not any(watch.monitor.unreadable.values())
    log.unlink()
    watch.poll()
    assert not watch.runs


def test_a_half_written_rewrite_is_waited_out_and_a_fresh_start_is_not_taken_for_one(tmp_path):
    table = write(tmp_path / "metrics.csv", "loss,step\n3,0\n2,1\n1,2\n")
    watch = Watch(tmp_path)
    table.write_text("")
    steps = []
    for letter in "loss,step,val_loss\n3,0,\n2,1,\n1,2,\n,2,4\n0.5,3,\n":
        write(table, letter)
        steps += [
            each.last.step for chunk in watch.poll() for each in chunk.content.series if each.tag == "loss"
        ]
    assert (steps, watch.run["attempt"], watch.run["metrics"]["eval_loss"]) == ([3], 1, 4)
    table.write_text("loss,step\n3,0\n")
    assert [chunk.content.rewritten for chunk in watch.poll()] == [True]
