import pytest

from trainmon.model.point import Series
from trainmon.model.tags import ROLES, TagRules
from trainmon.monitor.options import Options
from trainmon.monitor.run.scalars import Scalars


def scalars_of(tags, *choices, max_tags=1000):
    scalars = Scalars(Options(tags=TagRules.parse(choices), max_tags=max_tags))
    for tag in tags:
        scalars.add(Series(tag, [1], [1.0], [1.0]))
    return scalars


def roles(tags, *choices):
    scalars = scalars_of(tags, *choices)
    return {role: tag for role in ROLES if role != "score" and (tag := scalars.tag_of(role))}


FRAMEWORKS = {
    "megatron": (
        {"loss": "lm loss", "eval_loss": "lm loss validation", "learning_rate": "learning-rate"}
        | {"grad_norm": "grad-norm"},
        "lm loss vs samples|loss-scale|lm loss validation ppl|learning-rate vs samples|throughput|batch-size|"
        "iteration-time|params-norm|grad-norm vs samples|load_balancing_loss",
    ),
    "deepspeed": (
        {"loss": "Train/Samples/train_loss", "eval_loss": "Train/Samples/eval_loss"}
        | {"learning_rate": "Train/Samples/lr"},
        "Train/Samples/loss_scale|Train/Samples/elapsed_time_ms_forward",
    ),
    "torchtitan": (
        {"loss": "loss_metrics/global_avg_loss", "eval_loss": "validation_metrics/loss"}
        | {"learning_rate": "lr/AdamW", "grad_norm": "grad_norm", "tokens_total": "n_tokens_seen"}
        | {"tokens_per_second": "throughput(tps)"},
        "loss_metrics/global_max_loss|tflops|mfu(%)|time_metrics/data_loading(s)",
    ),
    "nemo": (
        {"loss": "reduced_train_loss", "eval_loss": "val_loss", "learning_rate": "lr", "epoch": "epoch"}
        | {"samples_total": "consumed_samples"},
        "train_step_timing in s|global_step",
    ),
    "paddlenlp": (
        {"loss": "train/loss", "epoch": "train/progress_or_epoch"}
        | {"samples_per_second": "train/interval_samples_per_second"},
        "train/interval_tokens_per_second_per_device|eval/samples_per_second",
    ),
    "verl sft": (
        {"loss": "train/loss", "eval_loss": "val/loss", "learning_rate": "train/lr"},
        "train/total_tokens(B)|perf/total_num_tokens|train/mfu",
    ),
    "detectron2": (
        {"loss": "total_loss", "learning_rate": "lr"},
        "loss_cls|loss_box_reg|data_time|eta_seconds",
    ),
    "camel case": (
        {"loss": "TrainLoss", "eval_loss": "valLoss", "learning_rate": "LearningRate", "grad_norm": "gnorm"}
        | {"eval_accuracy": "Val/Acc@1", "accuracy": "train.top1_acc"},
        "Val/Acc@5|train.top5_acc|best_val_loss|TestLoss|grad_acc_steps|lr_decay|loss_weight|epoch_time|glossary",
    ),
    "chinese": (
        {"loss": "训练/损失", "eval_loss": "验证集损失", "learning_rate": "学习率", "grad_norm": "梯度范数"}
        | {"accuracy": "训练准确率", "eval_accuracy": "验证/准确率", "epoch": "轮次"}
        | {"samples_per_second": "每秒样本数"},
        "损失缩放|分类损失|最佳验证准确率",
    ),
    "ultralytics": (
        {"loss": "train/loss", "eval_accuracy": "metrics/accuracy_top1"},
        "metrics/accuracy_top5",
    ),
    "rsl_rl": ({"learning_rate": "Loss/learning_rate"}, "Loss/value_function|Loss/surrogate"),
    "headings": ({"learning_rate": "Loss/lr", "eval_accuracy": "Loss/val_acc"}, "Loss/scale"),
    "speech": ({"loss": "train_inner/loss", "eval_loss": "cv_loss"}, "train_inner/nll_loss|epoch/loss"),
    "side terms": ({"loss": "train/CE loss"}, "train/Z loss|train/load balancing loss|eval/aux_loss"),
    "diffusion": ({"loss": "train/diff_loss"}, "train/aux_loss"),
    "times, not rates": ({}, "sec/img|train/seconds_per_sample|s_per_token|秒/样本"),
    "full width": ({"loss": "ｔｒａｉｎ／ｌｏｓｓ"}, "hp_metric|hparam/loss"),
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_roles_do_not_depend_on_the_order_of_the_tags(framework):
    expected, others = FRAMEWORKS[framework]
    tags = [*others.split("|"), *expected.values()]
    assert roles(tags) == roles(reversed(tags)) == expected


@pytest.mark.parametrize(
    "tags",
    [
        ["actor/entropy_loss", "critic/vf_loss"],
        ["train/box_loss", "train/cls_loss"],
        ["D_loss", "loss_G"],
        ["Loss", "loss"],
    ],
)
def test_an_ambiguous_role_has_no_tag(tags):
    scalars = scalars_of(tags)
    assert (scalars.tag_of("loss"), scalars.contenders("loss")) == (None, sorted(tags))


def test_the_user_can_override_include_and_exclude():
    assert roles(["loss", "nll [x]"], "loss=nll [x]") == {"loss": "nll [x]"}
    assert roles(["D_loss", "G_loss"], "exclude=D_*") == {"loss": "G_loss"}
    scalars = scalars_of(["loss", "a/1", "b/1"], "include=a/*")
    assert (list(scalars.exported()), scalars.tag_of("loss")) == (["a/1"], "loss")


def test_canonical_tags_come_first_under_the_cap():
    layers = [f"grad_norm/layer{number}" for number in range(50)]
    scalars = scalars_of([*layers, "loss", "grad_norm", "other"], max_tags=10)
    assert len(scalars.by_tag) == 10
    assert (scalars.tag_of("loss"), scalars.tag_of("grad_norm")) == ("loss", "grad_norm")


def test_a_later_loss_displaces_neither_the_users_choice_nor_one_that_goes_on():
    later = Series("kd_loss", [2, 3], [2.0, 3.0], [1.0, 1.0])
    chosen, plain = scalars_of(["nll"], "loss=nll"), scalars_of(["loss"])
    chosen.add(later)
    plain.add(later)
    assert (chosen.tag_of("loss"), plain.tag_of("loss")) == ("nll", "kd_loss")
    plain.add(Series("loss", [4], [4.0], [1.0]))
    assert plain.tag_of("loss") == "loss"
