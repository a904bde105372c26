import json
import os
import time

import pytest
import tensorboardX
from torch.utils.tensorboard import SummaryWriter

from support.events import EventFile
from support.watch import Watch
from trainmon.model.push_protocol import Entry, Push

LAUNCH = "runs/Dec31_07-10-06_host"
RELAUNCH = "runs/Dec31_09-00-00_host"


def train(file, steps, start, tag="loss", seconds=1.0, **more):
    for index, step in enumerate(steps):
        extra = {name.replace("__", "/"): value(step) for name, value in more.items()}
        file.log(step, start + index * seconds, {tag: 1 + 1 / step} | extra)
    return file


def hugging_face(directory, start, pid=1, **args):
    return EventFile(directory, start, pid).text("args", json.dumps({"max_steps": -1} | args), start)


def test_progress_and_time_left_when_the_run_is_set_in_epochs(tmp_path):
    start = time.time() - 40
    file = hugging_face(tmp_path / "sft" / LAUNCH, start, num_train_epochs=3)
    train(file, range(10, 51, 10), start, "train/loss", 10, train__epoch=lambda step: step / 70)
    run = Watch(tmp_path).run
    assert (run["name"], run["state"]) == ("sft", "running")
    expected = {"planned_steps": 210, "progress_ratio": 50 / 210, "eta_seconds": 160, "epoch_progress": 5 / 7}
    assert {name: run["metrics"][name] for name in expected} == pytest.approx(expected)
    assert "samples_per_second" not in run["metrics"]


def test_samples_are_counted_where_the_global_batch_is_known(tmp_path):
    start = time.time() - 10
    file = EventFile(tmp_path, start).text("train_iters", "100", start).text("global_batch_size", "64", start)
    train(file, range(1, 6), start, "lm loss", 2)
    metrics = Watch(tmp_path).run["metrics"]
    assert (metrics["planned_steps"], metrics["samples_total"]) == (100, 320)
    assert metrics["samples_per_second"] == pytest.approx(32)


def test_a_resume_takes_the_step_back_and_no_counter_down(tmp_path):
    start = time.time() - 60
    tokens = {"train__num_input_tokens_seen": lambda step: step * 100}
    train(hugging_face(tmp_path / LAUNCH, start, max_steps=50), range(1, 31), start, "train/loss", **tokens)
    watch = Watch(tmp_path)
    resumed = hugging_face(tmp_path / RELAUNCH, start + 50, 2, max_steps=80)
    train(resumed, range(21, 26), start + 50, "train/loss", **tokens)
    watch.poll()
    for run in (watch.run, Watch(tmp_path).run):
        assert (run["attempt"], run["step"], run["findings"]) == (2, 25, [])
        assert (run["metrics"]["tokens_total"], run["metrics"]["planned_steps"]) == (3400, 80)
        assert run["metrics"]["steps_per_second"] == pytest.approx(1)


def test_the_end_summary_finishes_a_run_and_a_final_evaluation_does_not_restart_it(tmp_path):
    now = time.time()
    file = train(hugging_face(tmp_path / LAUNCH, now - 9, max_steps=99), range(1, 6), now - 9, "train/loss")
    watch = Watch(tmp_path)
    file.log(5, now, {"train/train_runtime": 5, "train/train_loss": 9})
    watch.poll()
    EventFile(tmp_path / LAUNCH, now + 1).log(5, now + 1, {"eval/loss": 2})
    watch.poll()
    run = watch.run
    assert (run["state"], run["attempt"], run["metrics"]["eval_loss"]) == ("finished", 1, 2)
    assert run["metrics"]["loss"] == pytest.approx(1.2)


def test_a_users_own_train_loss_tag_is_no_end_summary(tmp_path):
    train(EventFile(tmp_path, time.time()), [1], time.time(), "train/train_loss")
    run = Watch(tmp_path).run
    assert (run["state"], run["metrics"]["loss"]) == ("running", 2)


def test_pytorchs_default_directories_are_jobs_of_their_own(tmp_path):
    for launch in (LAUNCH, RELAUNCH):
        train(EventFile(tmp_path / launch, time.time()), [1], time.time(), "Loss/train")
    assert set(Watch(tmp_path).runs) == {LAUNCH, RELAUNCH}


@pytest.mark.parametrize("writer_class", [SummaryWriter, tensorboardX.SummaryWriter])
def test_add_scalars_and_add_hparams_stay_in_their_run(tmp_path, writer_class):
    with writer_class(str(tmp_path / "exp")) as writer:
        writer.add_scalars("data/Loss", {"train": 2.0, "val": 3.0}, 7)
        writer.add_hparams({"lr": 0.1}, {"hparam/loss": 9})
    run = Watch(tmp_path).run
    assert (run["name"], run["step"], run["metrics"]["loss"], run["metrics"]["eval_loss"]) == ("exp", 7, 2, 3)


def test_two_live_jobs_in_one_directory_are_not_mixed(tmp_path):
    now = time.time() - 20
    first = EventFile(tmp_path, now, pid=1).log(1, now, {"loss": 1})
    watch = Watch(tmp_path)
    second = EventFile(tmp_path, now + 1, pid=2)
    shown = []
    for turn in range(1, 6):
        second.log(5000 + turn, now + 2 * turn, {"loss": 9})
        watch.poll()
        first.log(1 + turn, now + 2 * turn + 1, {"loss": 1})
        watch.poll()
        shown.append((watch.run["step"], watch.run["metrics"]["loss"]))
    assert shown == [(5000 + turn, 9) for turn in range(1, 6)]
    assert [finding["kind"] for finding in watch.run["findings"]] == ["shared_logdir"]


def test_old_runs_raise_nothing_and_leave_after_the_stated_time(tmp_path):
    start = time.time() - 86400
    file = hugging_face(tmp_path / LAUNCH, start, max_steps=50)
    train(file, range(1, 9), start, "train/loss").log(9, start + 9, {"train/loss": float("nan")})
    watch = Watch(tmp_path)
    assert watch.run["state"] == "ended"
    assert watch.series("training_end_timestamp_seconds") == {}
    assert watch.series("training_last_finding_timestamp_seconds") == {}
    assert not any(watch.series("training_finding_active").values())
    assert watch.series("training_step", time.time() + 3500)
    assert not watch.series("training_step", time.time() + 3700)


def test_live_runs_are_read_first(tmp_path):
    for name, age in (("a", 5000), ("live", 0), ("z", 9000)):
        file = train(EventFile(tmp_path / name, time.time() - age), [1], time.time() - age)
        os.utime(file.path, (time.time() - age,) * 2)
    assert list(Watch(tmp_path).runs) == ["live", "a", "z"]


def test_equal_names_under_two_directories_get_a_prefix(tmp_path):
    for path in ("a/logs/exp", "b/logs/exp", "b/logs/other"):
        train(EventFile(tmp_path / path, time.time()), [1], time.time())
    assert set(Watch(tmp_path / "a/logs", tmp_path / "b/logs").runs) == {"a/logs/exp", "b/logs/exp", "other"}


@pytest.mark.parametrize("host_path", ["/data/my-run", "./my-run/", "~/my-run", "../../my-run"])
def test_under_compose_a_run_has_its_name_on_the_host_and_can_be_claimed(tmp_path, host_path):
    now = time.time()
    EventFile(tmp_path, now).log(1, now, {"loss": 5, "lr": 0.5})
    watch = Watch(tmp_path, host_path=host_path)
    assert list(watch.runs) == ["my-run"]
    entries = [Entry(2, now, {"loss": 4})]
    watch.monitor.ingest_push(Push("pushed", "c", now, now, entries=entries, log_dirs=["/data/my-run"]), now)
    assert watch.series("training_loss") == {("pushed", "0"): 4}
    assert watch.series("training_learning_rate") == {("pushed",): 0.5}


def test_checkpoints_alone_make_one_run_that_follows_the_newest(tmp_path):
    def save(step):
        history = [{"step": at, "loss": 100 / at} for at in range(100, step + 1, 100)]
        (tmp_path / f"out/checkpoint-{step}").mkdir(parents=True)
        state = {"global_step": step, "max_steps": 1200, "log_history": history}
        (tmp_path / f"out/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))

    for step in (1000, 200, 900):
        save(step)
    watch = Watch(tmp_path)
    assert (watch.run["name"], watch.run["step"], watch.run["state"]) == ("out", 1000, "running")
    save(1200)
    (chunk,) = watch.poll()
    assert list(chunk.content.series[0].steps) == [1100, 1200]
    assert (watch.run["attempt"], watch.run["state"]) == (1, "finished")


@pytest.mark.parametrize(
    "form", ["{}\n{}\n", "\ufeff{}\r\n\r\n{}\r\n", "{}\n{}", "{}\r{}\r", "{}\nnot json\n[]\n{}\n{{"]
)
def test_a_trainer_log_as_people_save_it(tmp_path, form):
    lines = [
        json.dumps({"current_steps": step, "total_steps": 100, "loss": 1 / step, "elapsed_time": elapsed})
        for step, elapsed in ((10, "23:59:50"), (20, "1 day, 0:00:10"))
    ]
    (tmp_path / "trainer_log.jsonl").write_text(form.format(*lines), encoding="utf-8")
    metrics = Watch(tmp_path).run["metrics"]
    assert (metrics["step"], metrics["loss"], metrics["eta_seconds"]) == (20, 0.05, pytest.approx(160))


@pytest.mark.parametrize(
    "tags", [("fold0/loss", "fold1/loss"), ("loss", "finetune/loss"), ("train/loss", "loss")]
)
@pytest.mark.parametrize("relaunched", [False, True])
def test_a_run_follows_its_loss_to_a_new_tag(tmp_path, tags, relaunched):
    start = time.time() - 150
    file = train(EventFile(tmp_path, start), range(1, 101), start, tags[0])
    watch = Watch(tmp_path)
    file = EventFile(tmp_path, start + 140, pid=2) if relaunched else file
    for step in range(1, 9):
        train(file, [step], start + 140 + step, tags[1])
        watch.wait(100)
        watch.poll()
    for run in (watch.run, Watch(tmp_path).run):
        assert (run["state"], run["step"], run["metrics"]["loss"], run["findings"]) == (
            "running",
            8,
            1.125,
            [],
        )


def test_an_old_run_is_live_again_when_relaunched_with_other_tags(tmp_path):
    now = time.time()
    train(EventFile(tmp_path, now - 90_000), range(1, 101), now - 90_000)
    train(EventFile(tmp_path, now - 9, pid=2), range(1, 9), now - 9, "box_loss", cls_loss=lambda _: 1.0)
    run = Watch(tmp_path).run
    assert (run["state"], run["step"], run["metrics"]["loss"]) == ("running", 8, 2.125)


@pytest.mark.parametrize("side", ["val", "test"])
def test_one_process_with_a_writer_for_each_side_is_one_run(tmp_path, side):
    start = time.time() - 20
    for job, pid in (("one", 1), ("two", 2)):
        train(EventFile(tmp_path / job / "train", start), range(1, 9), start)
        train(EventFile(tmp_path / job / side, start, pid), [4], start + 9)
    runs = Watch(tmp_path).runs
    assert sorted(runs) == ["one", "two", f"two/{side}"]
    assert (runs["one"]["step"], runs["one"]["metrics"]["loss"], runs["one"]["metrics"]["eval_loss"]) == (
        8,
        1.125,
        1.25,
    )
