"""A loss that is logged only in parts is their sum, in every format."""

import json
import time

import pytest

from support.events import EventFile
from support.watch import Watch

STEPS = range(1, 21)


def as_events(directory, parts):
    file = EventFile(directory, now := time.time() - 30)
    for step in STEPS:
        file.log(step, now + step, parts(step))


def as_csv(directory, parts):
    rows = [["step", *parts(1)], *([step, *parts(step).values()] for step in STEPS)]
    (directory / "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def as_json(directory, parts):
    rows = (json.dumps({"step": step} | parts(step)) + "\n" for step in STEPS)
    (directory / "metrics.jsonl").write_text("".join(rows))


def as_lines(directory, parts):
    rows = (
        " ".join(f"{name}: {value}" for name, value in ({"step": step} | parts(step)).items())
        for step in STEPS
    )
    (directory / "train.log").write_text("\n".join(rows) + "\n")


@pytest.mark.parametrize("write", [as_events, as_csv, as_json, as_lines])
@pytest.mark.parametrize(
    ("names", "loss"),
    [
        ("box_loss cls_loss", 1.5),
        ("l_pix l_metric", 1.5),
        ("loss cls_loss", 0.5),
        ("g_loss d_loss", None),
        ("t_loss v_loss", None),
        ("mse_loss mae_loss", None),
        ("loss_pi loss_v", None),
        ("tot_loss cls_loss", 0.5),
        ("actor_loss critic_loss", None),
    ],
)
def test_only_siblings_are_added_up(tmp_path, write, names, loss):
    write(tmp_path, lambda step: dict(zip(names.split(), (10 / step, 20 / step), strict=True)))
    assert Watch(tmp_path).run["metrics"].get("loss") == (loss and pytest.approx(loss))


@pytest.mark.parametrize("write", [as_events, as_csv, as_json, as_lines])
def test_a_part_that_is_the_sum_of_the_others_is_the_loss(tmp_path, write):
    write(tmp_path, lambda step: {"elbo_loss": 30 / step, "recon_loss": 20 / step, "kl_loss": 10 / step})
    assert Watch(tmp_path).run["metrics"]["loss"] == pytest.approx(1.5)
