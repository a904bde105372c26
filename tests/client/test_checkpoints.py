"""Which checkpoint a failure names, and how much work it says is lost."""

import os

import pytest

from support.chat import Chat
from support.cluster import Job
from trainmon.client.checkpoints import newest_checkpoint
from trainmon.model.push_protocol import End
from trainmon.model.run import Checkpoint


@pytest.mark.parametrize(
    ("files", "name", "step"),
    [
        ("checkpoint-40/trainer_state.json checkpoint-60/model.safetensors", "checkpoint-40", 40),
        ("step_40/model.bin step_60/", "step_40", 40),
        ("model_20.pt val_predictions.pt", "model_20.pt", None),
        ("checkpoint-3/model.bin", "checkpoint-3", None),
        ("checkpoints/epoch=1-step=50.ckpt", "epoch=1-step=50.ckpt", 50),
    ],
)
def test_the_newest_whole_checkpoint_is_found(tmp_path, files, name, step):
    for time, each in enumerate(files.split(), 1):
        (tmp_path / os.path.dirname(each)).mkdir(exist_ok=True)
        (tmp_path / each).touch()
        for path in (each, each.partition("/")[0]):
            os.utime(tmp_path / path, (time, time))
    found = newest_checkpoint([str(tmp_path)], 0)
    assert (os.path.basename(found.path), found.step) == (name, step)


def test_a_failure_keeps_its_own_checkpoint_when_the_next_attempt_is_quick():
    chat = Chat(job := Job())
    job.train(73)
    job.details[0]["checkpoint"] = Checkpoint("/o/checkpoint-60", 60, job.now)
    job.push(end=End("failed"))
    job.step, job.details[0]["checkpoint"] = 60, Checkpoint("/o/checkpoint-180", 180, job.now)
    job.launch()
    job.train(140, seconds=0)
    chat.during(10)
    assert "checkpoint-60. Work lost since: 13 steps." in chat.texts[0]


def test_an_old_checkpoint_that_the_job_did_not_resume_is_not_its_own():
    chat = Chat(job := Job())
    job.details[0]["checkpoint"] = Checkpoint("/o/checkpoint-50", 50, job.now - 86400)
    job.train(73)
    job.push(end=End("failed"))
    chat.during(10)
    assert "Newest checkpoint" not in chat.texts[0]
