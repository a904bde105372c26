"""What each kind of message says, and when it leaves."""

import math
import random
import re

import pytest

from support.chat import Chat
from support.cluster import Job
from trainmon.detect.console.advice import headline
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Localized
from trainmon.model.point import Series
from trainmon.model.push_protocol import End, Entry
from trainmon.monitor.run.curve_stats import MAX_BUCKETS, Outline
from trainmon.notify.digest import digest
from trainmon.notify.message import Links
from trainmon.notify.report import sparkline
from trainmon.notify.text import whole_text

DISK = Diagnosis("disk_full", evidence="OSError: [Errno 28] No space left on device")
ECC = Diagnosis("gpu_hardware", evidence="CUDA error: uncorrectable ECC error encountered")


def overfit(job):
    for step in range(1, 601):
        job.train(1, seconds=3)
        if step % 30 == 0:
            job.push([Entry(step, job.now, {"eval_loss": 1.03 + ((step - 180) / 360) ** 2})])
        if step == 300:
            job.wait(400)
    job.push(end=End("finished"))


def beside(job, name):
    other = Job(name=name, monitor=job.monitor, now=job.now)
    other.train(1, seconds=0)
    return other


@pytest.mark.parametrize(
    ("language", "parts"),
    [
        (
            "en",
            [
                "Best evaluation loss: 1.03, at step 180.",
                "It ran for 37 min.",
                "Overfitting (step",
                "stalls 7 min",
            ],
        ),
        ("zh", ["最佳验证损失：1.03（第 180 步）。", "共运行 37 分钟。", "过拟合（第", "卡住 7 分钟"]),
    ],
)
def test_the_end_message_is_the_runs_report(language, parts):
    chat = Chat(Job(), language=language)
    overfit(chat.job)
    chat.during(12)
    text = chat.texts[-1]
    assert [part for part in parts if part not in text] == []
    loss, evaluation = re.findall("[▁-█]+", text)
    assert (loss[0], loss[-1], evaluation[-1], "▁" in evaluation[2:8]) == ("█", "▁", "█", True)
    assert "180" in text.rpartition("\n1. ")[2]


def test_a_finish_with_nan_says_so_in_its_title_and_shows_where():
    chat = Chat(Job())
    chat.job.train(100)
    chat.job.train(100, loss=math.nan)
    chat.job.push(end=End("finished"))
    chat.during(12)
    assert chat.titles[-1] == "Training finished, but with a problem: NaN or Inf · job"
    assert re.search("█[▁-▇]+×{6,7} Loss", chat.texts[-1])


def test_noise_draws_no_shape():
    assert set(sparkline([1.0, 1.001, 0.999, 1.002])) == {"▁"}
    assert (sparkline([1, 2, 3]), sparkline([None] * 5), sparkline([0.0] * 4)) == ("", "", "▁▁▁▁")


@pytest.mark.parametrize("seed", range(20))
def test_an_outline_is_the_same_however_its_points_arrive(seed):
    chance = random.Random(seed)
    steps = sorted(chance.sample(range(10 ** chance.randint(3, 9)), chance.randint(1, 400)))
    series = Series("loss", steps, [0.0] * len(steps), [chance.random() for _ in steps])
    whole, pieces, cut = Outline("loss"), Outline("loss"), chance.randint(1, len(steps) - 1)
    whole.add(series)
    pieces.add(series.head(cut))
    pieces.add(series.tail(cut))
    assert pieces.means() == pytest.approx(whole.means())
    assert len(whole.means()) <= MAX_BUCKETS


def test_one_runs_quiet_time_does_not_hold_back_anothers_crash():
    chat = Chat(Job())
    other = beside(chat.job, "other")
    chat.job.push(end=End("failed", diagnosis=DISK))
    chat.during(30)
    other.now = chat.job.now
    other.push(end=End("failed", diagnosis=ECC))
    chat.during(14)
    assert chat.titles == ["Training failed · job", "Training failed · other"]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_odd_one_of_many_crashes_comes_first(language):
    chat = Chat(Job(), language=language)
    for number in range(200):
        beside(chat.job, f"trial-{number}").push(end=End("failed", diagnosis=ECC if number == 150 else DISK))
    chat.job.wait(1)
    chat.look(last_chance=True)
    (message,) = chat.messages
    text = whole_text(message, 2048)
    assert (
        0
        < text.index("trial-150")
        < text.index("ECC error")
        < text.index("199 ")
        < text.index("No space left")
    )


def test_crashes_with_no_known_cause_are_grouped_by_their_error():
    chat = Chat(Job())
    errors = [
        "IndexError: index 7 is out of range",
        "IndexError: index 12 is out of range",
        "KeyError: 'labels'",
    ]
    for number, error in enumerate(errors):
        failure = Diagnosis("python_exception", evidence=error, where="train.py:9 in <module>")
        beside(chat.job, f"trial-{number}").push(end=End("failed", diagnosis=failure))
    chat.during(14)
    (text,) = chat.texts
    assert text.index("KeyError") < text.index("2 runs, for the same cause: trial-0, trial-1")
    assert "train.py:9" in text and "module" not in text


def test_a_clock_that_is_set_back_delays_and_repeats_nothing():
    chat = Chat(Job())
    chat.during(10, train=True)
    for jump in (8 * 3600, -9 * 3600):
        chat.job.now += jump
        chat.job.jumped += jump
        beside(chat.job, f"after {jump}").push(end=End("failed", diagnosis=DISK))
        chat.during(14, train=True)
        assert chat.titles[-1] == f"Training failed · after {jump}"
        chat.during(700, train=True)
    assert len(chat.titles) == 2


def test_each_of_the_trainers_own_messages_arrives_once_and_as_written():
    chat = Chat(Job())

    def alert(text, severity="critical"):
        chat.job.push(
            [Entry(chat.job.step, chat.job.now, event=Finding("custom", severity, 1, Localized(text, text)))]
        )
        chat.during(20, train=True)

    for text in ("next token: Paris", "Second.", "Third."):
        alert(text)
    alert("Only a note.", "warning")
    chat.during(1200, train=True)
    first, rest = chat.texts
    assert "next token: Paris" in first and "Second.\n  Third." in rest
    assert "Paris" not in rest and "note" not in rest
    assert chat.job.run.lifecycle.health == "ok"


def test_a_digest_has_a_line_for_each_live_run_with_the_troubled_first():
    job = Job(total=1000)
    job.train(250)
    troubled, done = beside(job, "sweep"), beside(job, "done")
    troubled.train(3, loss=math.nan)
    done.push(end=End("finished"))
    runs = [run.status(only_active=True) for run in job.monitor.views()]
    english, chinese = (whole_text(digest(runs, each, Links(None)), 2048) for each in ("en", "zh"))
    assert english.splitlines()[:3] == [
        "[trainmon] Progress (2)",
        "- sweep: NaN or Inf, step 4, Loss NaN",
        "- job: step 250/1,000 (25%), 12 min left, Loss 0.9541",
    ]
    assert "- job: 250/1,000 步（25%），还剩 12 分钟，损失 0.9541" in chinese
    assert digest([run for run in runs if run.name == "done"], "en", Links(None)) is None


def test_crashes_of_one_cause_are_apart_if_their_fixes_differ():
    chat = Chat(Job())
    for name, known in (("a", ""), ("b", ""), ("offline", "hub_unreachable")):
        failure = Diagnosis("missing_file", evidence="OSError", known_error=known)
        beside(chat.job, name).push(end=End("failed", diagnosis=failure))
    chat.during(14)
    (text,) = chat.texts
    assert text.index("The model hub cannot be reached (") < text.index("2 runs, for the same cause: a, b")
    status = chat.job.monitor.view("offline").status()
    assert headline(status.findings[0], status.cause).zh == "无法连接模型站"


def test_a_stop_does_not_wait_for_the_quiet_time_of_another():
    chat = Chat(Job())
    for name in ("one", "other"):
        beside(chat.job, name).push(end=End("ended", stopped_by="SIGTERM"))
        chat.during(14)
    assert chat.titles == ["Training was stopped · one", "Training was stopped · other"]


def test_a_title_says_how_many_of_its_runs_finished_badly():
    chat = Chat(Job())
    for name, loss in (("a", math.nan), ("b", 1.0), ("c", math.nan)):
        other = beside(chat.job, name)
        other.train(20, seconds=0, loss=loss)
        other.push(end=End("finished"))
    chat.during(14)
    assert "Training finished, but with a problem (2/3) · a, c" in chat.titles
    assert "Finished well. " in chat.texts[-1]
