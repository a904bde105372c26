"""A sample of each kind of message, for a person to read. `UPDATE_GOLDEN=1` writes them again."""

import math
import os
import time
from pathlib import Path
from unittest import mock

import pytest

from support.chat import Chat
from support.cluster import Job
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Localized
from trainmon.model.push_protocol import End, Entry, RunMetadata
from trainmon.model.run import Checkpoint
from trainmon.notify.digest import digest
from trainmon.notify.message import Links
from trainmon.notify.text import PHONE_LENGTH

SETTINGS = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "bf16": True,
    "max_grad_norm": 1.0,
}
OOM = Diagnosis(
    "cuda_oom",
    evidence="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
    "79.18 GiB of which 1.06 GiB is free.",
    where="model.py:88 in forward",
)


def out_of_memory(chat, job):
    job.details[0]["checkpoint"] = Checkpoint("/data/sft/checkpoint-60", 60, job.now - 600)
    job.push(end=End("failed", diagnosis=OOM))


def a_bug(chat, job):
    job.push(
        end=End(
            "failed",
            diagnosis=Diagnosis(
                "python_exception", evidence="KeyError: 'labels'", where="data.py:31 in collate"
            ),
        )
    )


def killed_and_restarted_from_scratch(chat, job):
    killed = Diagnosis("host_oom", evidence="ended by SIGKILL")
    action = Localized("Restarting the job (1 of 3).", "正在自动重启（第 1 次，最多 3 次）。")
    job.push(end=End("failed", diagnosis=killed, action=action, restarts=True))
    job.details[0]["restartable"] = True
    chat.during(10)
    job.step = 0
    job.launch()
    job.train(120, seconds=15)
    job.push(end=End("finished"))


def a_hang_and_its_end(chat, job):
    job.details[0]["where"] = "data.py:57 in __getitem__"
    chat.during(400)
    chat.during(700, train=True)


def nan_to_the_end(chat, job):
    job.train(5, loss=math.nan)
    chat.during(10)
    job.push(end=End("finished"))


def divergence(chat, job):
    for step in range(100):
        job.train(1, loss=1.3 + step / 4)


def a_finish(chat, job):
    job.push([Entry(job.step, job.now, {"eval_loss": 1.31})])
    job.push(end=End("finished"))


def a_stop(chat, job):
    job.push(end=End("ended", stopped_by="SIGINT"))


def an_unknown_end(chat, job):
    job.push(end=End("ended"))


def the_trainers_own_words(chat, job):
    said = Localized("The reward model is down.", "The reward model is down.")
    job.push([Entry(job.step, job.now, event=Finding("custom", "critical", job.step, said))])


def a_hot_and_full_gpu(chat, job):
    chat.gpu(temperature=91, used=97)
    chat.during(70, train=True)


def many_crashes(chat, job):
    for number in range(5):
        other = Job(name=f"trial-{number}", monitor=job.monitor, now=job.now)
        other.push(end=End("failed", diagnosis=OOM))


def a_sweep(chat, job):
    for number, (rate, loss) in enumerate([(0.1, 0.9), (0.01, 0.4), (0.3, None), (0.001, 0.7)]):
        trial = Job(name=f"tune-{number}", monitor=job.monitor, now=job.now)
        trial.details[0] |= {"about": RunMetadata({"lr": rate, "batch_size": 8}), "sweep": "study"}
        trial.train(5)
        trial.push([Entry(trial.step, trial.now, {"eval_loss": loss})] if loss else [])
        trial.push(end=End("finished") if loss else End("failed", diagnosis=OOM))
        job.now = trial.now
    chat.during(40, train=True)


def progress(chat, job):
    with mock.patch("time.time", lambda: job.now):
        chat.messages.append(
            digest([run.status() for run in job.monitor.views()], chat.language, Links(None))
        )


STORIES = (
    out_of_memory, a_bug, killed_and_restarted_from_scratch, a_hang_and_its_end, nan_to_the_end, divergence, a_finish,
    a_stop, an_unknown_end, the_trainers_own_words, a_hot_and_full_gpu, many_crashes, a_sweep, progress,
)  # fmt: skip


@pytest.fixture
def in_utc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_samples_are_current_and_each_fits_a_phone(in_utc, language):
    parts = []
    for story in STORIES:
        chat = Chat(job := Job(name="sft"), language=language)
        job.details[0]["about"] = RunMetadata(SETTINGS)
        job.train(100, seconds=15)
        story(chat, job)
        chat.during(10)
        assert chat.messages and max(map(len, chat.texts)) < PHONE_LENGTH
        parts += [f"===== {story.__name__.replace('_', ' ')}", *chat.texts]
    path, text = Path(__file__).with_name(f"messages.{language}.txt"), "\n\n".join(parts) + "\n"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text, "utf-8")
    assert path.read_text("utf-8") == text
