"""A run's headline metric, its best value, and the advice that follows from it."""

import json
import os
import time

import pytest

import trainmon
from support.cluster import Job
from support.events import EventFile
from support.pushes import api
from support.watch import Watch
from trainmon.detect.same_points import LossSample
from trainmon.jobs.logs import JobLogs
from trainmon.model.push_protocol import End
from trainmon.model.tags import TagRules
from trainmon.monitor.run.view import RunView
from trainmon.web.api.run_json import summary_json

STEPS = range(100, 1300, 100)
LOSS = [0.6, 0.5, 0.4, 0.42, 0.46, 0.5, 0.55, 0.6, 0.66, 0.72, 0.8, 0.9]
F1 = [0.5, 0.6, 0.7, 0.72, 0.74, 0.76, 0.77, 0.78, 0.79, 0.8, 0.81, 0.805]


def trainer(directory, evaluations, *, saved=(1200,), after=(), **state):
    history = []
    for index, step in enumerate(STEPS):
        history += [{"step": step - back, "loss": 30 / (step - back)} for back in range(90, -1, -10)]
        history += [
            {"step": step} | {key: values[index] for key, values in each.items()} for each in evaluations
        ]
    history += [{"step": 1200, "train_runtime": 4321.0}, *({"step": 1200} | each for each in after)]
    for step in saved:
        (directory / f"checkpoint-{step}").mkdir()
    (directory / "trainer_state.json").write_text(
        json.dumps({"global_step": 1200, "max_steps": 1200, "log_history": history, **state})
    )
    return result(directory)


def result(directory, **options):
    watch = Watch(directory, **options)
    (view,) = watch.monitor.views()
    run, summary = watch.run, summary_json(view)
    best = (
        run["roles"].get("score"),
        run["metrics"].get("best_score"),
        run["metrics"].get("best_score_step"),
    )
    return best, [each["kind"] for each in run["findings"]], summary


def test_the_evaluation_loss_is_the_score_and_advice_names_a_checkpoint_that_exists(tmp_path):
    best, found, summary = trainer(tmp_path, [{"eval_loss": LOSS, "eval_f1": F1}], saved=(500, 1000))
    assert (best, found, summary["duration"]) == (("eval/loss", 0.4, 300), ["overfitting"], 4321)
    assert "step 300, which has no checkpoint; the nearest is checkpoint-500" in summary["advice"][0]


def test_the_trainers_own_choice_decides_best_and_overfitting(tmp_path):
    best, found, _ = trainer(tmp_path, [{"eval_loss": LOSS, "eval_f1": F1}], best_metric=0.81)
    assert (best, found) == (("eval/f1", 0.81, 1100), [])


def test_of_two_evaluation_sets_the_chosen_or_the_held_out_one_counts(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    falling = [1 / step for step in range(1, 13)]
    assert trainer(tmp_path / "a", [{"eval_train_loss": falling}, {"eval_validation_loss": LOSS}])[0][1:] == (
        0.4,
        300,
    )
    assert (
        trainer(tmp_path / "b", [{"eval_x_loss": falling}, {"eval_y_loss": LOSS}], best_metric=0.4)[0][0]
        == "eval/y_loss"
    )


def test_a_test_set_after_training_is_not_the_best(tmp_path):
    assert trainer(tmp_path, [{"eval_loss": LOSS}], after=[{"eval_loss": 0.1}])[0] == ("eval/loss", 0.4, 300)


def test_dpo_is_not_told_to_go_on_while_its_chosen_answers_collapse(tmp_path):
    falling = [1 / step for step in range(1, 13)]
    advice = trainer(
        tmp_path, [{"eval_loss": falling, "eval_rewards/chosen": [-step for step in range(12)]}]
    )[2]["advice"]
    assert ["far less likely" in each for each in advice] == [True]


def events(directory, evaluate, began, losses=lambda step: 30 / step):
    file = EventFile(directory, began, pid=int(began) % 9999 + 1)
    for index, step in enumerate(STEPS):
        for each in range(step - 90, step + 1, 10):
            file.log(each, began + each / 10, {"train/loss": losses(each)})
        for batch, values in enumerate(evaluate(index)):
            file.log(step, began + step / 10 + (batch + 1) / 100, values)
    os.utime(file.path, (began + 121,) * 2)
    return file


def test_an_evaluation_logged_batch_by_batch_is_best_by_its_mean(tmp_path):
    events(
        tmp_path, lambda at: [{"val/loss": LOSS[at] + each * at / 40} for each in (-1, 1)], time.time() - 9000
    )
    assert result(tmp_path)[0] == ("val/loss", pytest.approx(0.4), 300)


def test_overfitting_is_seen_in_the_accuracy_alone_and_below_zero(tmp_path):
    began = time.time() - 9000
    events(tmp_path / "a", lambda at: [{"val/acc": 1 - LOSS[at] / 3}], began)
    events(tmp_path / "b", lambda at: [{"val/loss": LOSS[at] - 5}], began, lambda step: -step / 200)
    assert [result(tmp_path / name)[1] for name in "ab"] == [["overfitting"]] * 2


def test_a_second_training_in_the_directory_has_its_own_best(tmp_path):
    events(tmp_path, lambda at: [{"val/loss": LOSS[at]}], time.time() - 19000)
    events(tmp_path, lambda at: [{"val/loss": 2 - at / 100}], time.time() - 9000)
    assert Watch(tmp_path).runs[tmp_path.name]["metrics"]["best_score_step"] == 1200


@pytest.mark.parametrize(
    ("tags", "choices", "score"),
    [
        (["val/box_loss", "metrics/mAP50(B)", "metrics/mAP50-95(B)"], [], "metrics/mAP50-95(B)"),
        (["eval_loss", "eval_top1", "eval_top5"], [], "eval_top1"),
        (["val/loss", "val/acc"], [], "val/loss"),
        (["val/loss", "val/wer"], ["score=*wer"], "val/wer"),
    ],
)
def test_the_score_is_the_users_or_the_frameworks(tmp_path, tags, choices, score):
    events(tmp_path, lambda at: [dict.fromkeys(tags, F1[at])], time.time() - 9000)
    (tag, _, step), *_ = result(tmp_path, tags=TagRules.parse(choices))
    assert (tag, step) == (score, 100 if score in ("val/loss", "val/wer") else 1100)


def test_a_client_names_its_score_and_the_best_outlives_a_restart(exporter):
    with trainmon.init("r", score="dice", mode="max") as run:
        for step, value in zip(STEPS, F1, strict=True):
            run.log({"loss": 1 / step, "eval_loss": 1 / step, "dice": value}, step)
    for _ in range(2):
        assert (exporter.value("training_score", tag="dice"), exporter.value("training_best_score")) == (
            0.805,
            0.81,
        )
        assert api(exporter, "run", name="r")["score_mode"] == "max"
        exporter.stop()
        exporter.start()


def test_the_users_choice_beats_the_trainers(tmp_path):
    trainer(tmp_path, [{"eval_loss": LOSS, "eval_f1": F1}], best_metric=0.81)
    assert result(tmp_path, tags=TagRules.parse(["score=eval/loss"]))[0] == ("eval/loss", 0.4, 300)


def test_the_wrapper_names_the_trainers_choice_to_an_exporter_that_sees_only_the_output(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (logs := JobLogs(LossSample())).add_program(["train"], os.getpid())
    trainer(tmp_path, [{"eval_loss": LOSS, "eval_f1": F1}], best_metric=0.81)
    logs.find([])
    assert logs.score == ("eval/f1", "max")
    job = Job(ranks=0)
    job.details, job._sent = [{"launcher": True}], [0]
    for job.step, loss, f1 in zip(STEPS, LOSS, F1, strict=True):
        if job.step == 1200:
            job.details[0].update(score="eval/f1", mode="max")
        job.train(1, **{"train/loss": 30 / job.step, "eval/loss": loss, "eval/f1": f1})
    job.push(end=End("finished"))
    status = RunView(job.run).status()
    assert (status.metrics["best_score"], status.metrics["best_score_step"]) == (0.81, 1101)
    assert "score" not in status.report.outlines and status.health == "ok"
