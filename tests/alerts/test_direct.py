"""Notifications from inside the exporter, on a clock that the test moves."""

import pytest

from support.chat import Chat
from support.cluster import Job
from support.exporter import wait_for
from support.scripts import python, script
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Finding, Localized
from trainmon.model.metrics import EARLIER_FINISH, RANK_SIGN
from trainmon.model.push_protocol import Allocator, End, Entry
from trainmon.monitor.monitor import GPU
from trainmon.web.metrics.run_samples import run_samples

OOM = End("failed", diagnosis=Diagnosis("cuda_oom", evidence="CUDA out of memory."))


@pytest.fixture
def chat():
    chat = Chat(Job(ranks=4))
    chat.during(60, train=True)
    return chat


def test_a_healthy_run_with_a_warning_gives_only_its_end(chat):
    chat.job.push([Entry(30, chat.job.now, event=Finding("guard", "warning", 30, Localized("Split.", "")))])
    chat.during(60, train=True)
    chat.job.push(end=End("finished"))
    chat.during(2000)
    assert chat.titles == ["Training finished · job"]
    assert "Step 60. Loss 1.464." in chat.texts[0]


def test_a_crash_loop_is_one_message_and_then_one_after_five_quiet_minutes(chat):
    for restart in range(1, 6):
        chat.job.push(end=End("failed", diagnosis=OOM.diagnosis, action=Localized(f"Restart {restart}.", "")))
        chat.job.now += 1
        chat.job.launch()  # before anyone looked
        chat.during(20, train=True)
    chat.during(1200, train=True)
    assert chat.titles == ["Training failed · job"] * 2
    assert chat.times[1] - chat.times[0] >= 300
    assert "Done automatically: Restart 1." in chat.texts[0] and "Restart 5." in chat.texts[1]


def test_a_finish_is_told_although_the_run_is_resumed_at_once(chat):
    chat.job.push(end=End("finished"))
    chat.job.now += 1
    chat.job.launch()
    chat.during(1000, train=True)
    assert chat.titles == ["Training finished · job"]
    assert "started again" in chat.texts[0] and "Step" not in chat.texts[0]
    assert [each.metric is EARLIER_FINISH for each in run_samples(chat.job.monitor.views(), 10_000)[0]].count(
        True
    ) == 1


@pytest.mark.parametrize("wait", [0, 30], ids=["resumed at once", "still loading"])
def test_a_nan_finish_is_bad_news_under_its_own_name_although_the_run_is_resumed(wait):
    chat = Chat(Job())
    chat.job.train(20)
    chat.job.train(1, loss=float("nan"))
    chat.job.push(end=End("finished"))
    chat.job.now += 1
    chat.job.launch()
    chat.during(wait)
    chat.during(1000, train=True)
    assert sorted(title for title in chat.titles if "All clear" not in title) == [
        "The loss is NaN or infinite · job",
        "Training finished, but with a problem: NaN or Inf · job",
    ]


def test_after_a_restart_what_cannot_be_read_yet_is_neither_cleared_nor_repeated(chat):
    chat.gpu(temperature=90)
    chat.during(200)
    assert sorted(chat.titles) == ["A GPU is too hot", "Training has stalled · job"]
    restarted = Chat(chat.job, None, [*chat.announced.firing.values()])
    del chat.job.monitor.sources[GPU]
    chat.job.run.caught_up = False
    for seconds in range(30):
        restarted.feed.feed(chat.job.now + seconds, seconds)
    chat.job.run.caught_up = True
    chat.gpu(temperature=90)
    restarted.during(400)
    assert restarted.titles == []


def test_a_message_for_a_chat_that_is_down_outlives_the_exporter(bots, serve, tmp_path):
    bots.script["feishu"] += [(503, "")] * 1000
    options, env = [f"--data-dir={tmp_path / 'kept'}"], bots.env("feishu", "wecom")
    first = serve(*options, env=env)
    crash = "import trainmon; trainmon.init(run='job').log({'loss': 1.0}); raise ValueError"
    python(script(tmp_path, crash), env={"TRAINMON_URL": first.url})
    first.process.terminate()  # which sends at once
    bots.wait_about("Training failed")
    wait_for(lambda: len(bots.times["feishu"]) > 2)
    first.process.kill()
    first.process.wait()
    bots.script.clear()
    serve(*options, env=env)
    assert (len(bots.wait_about("Training failed", "feishu")), len(bots.texts["wecom"])) == (1, 1)


def test_a_stall_is_one_message_and_one_all_clear(chat):
    chat.job.silent = {2}
    chat.during(3000)
    chat.job.silent = set()
    chat.during(1000, train=True)
    assert chat.titles == ["Training has stalled · job", "All clear: Training has stalled · job"]
    assert "Suspect: rank 2" in chat.texts[0]


def test_a_stall_that_ends_in_a_failure_is_not_all_clear(chat):
    chat.during(200)
    chat.job.push(end=OOM)
    chat.during(2000)
    assert chat.titles == ["Training has stalled · job", "Training failed · job"]


def test_what_happened_before_the_start_is_told_only_when_asked(chat):
    chat.job.push(end=OOM)
    restarted = Chat(chat.job, since=chat.job.now + 1)
    restarted.during(30)
    restarted.look(last_chance=True)
    chat.look(last_chance=True)
    assert (restarted.titles, chat.titles) == ([], ["Training failed · job"])


def test_memory_that_flaps_200_times_is_one_message_and_one_all_clear(chat):
    for used in [91] * 40 + [89, 91] * 200 + [50] * 400:
        chat.gpu(used=used)
        chat.during(2, train=True)
    assert chat.titles == ["A GPU's memory is nearly full", "All clear: A GPU's memory is nearly full"]
    assert "Run: job" in chat.texts[0] and "GPU 0 has 91.0%" in chat.texts[0]


def test_the_thresholds_themselves_a_brief_peak_and_cache_are_quiet(chat):
    chat.gpu(temperature=99)
    chat.during(40, train=True)
    chat.gpu(temperature=85, used=90)
    chat.during(200, train=True)
    chat.job.details[0]["memory"] = Allocator(40, 50, 95, 100)
    chat.gpu(used=97)
    chat.during(200, train=True)
    assert chat.titles == []
    chat.job.details[0]["memory"] = Allocator(40, 93, 95, 100)
    chat.gpu(temperature=86, used=97)
    chat.during(80, train=True)
    assert sorted(chat.titles) == ["A GPU is too hot", "A GPU's memory is nearly full"]
    del chat.job.monitor.sources[GPU]  # not knowing is no all-clear
    chat.during(1000, train=True)
    assert len(chat.titles) == 2


def test_a_silent_run_exports_what_marks_each_rank_out(chat):
    def signs():
        samples = run_samples(chat.job.monitor.views(), 10_000)[0]
        return [(each.labels["rank"], each.labels["sign"]) for each in samples if each.metric is RANK_SIGN]

    for rank, details in enumerate(chat.job.details):
        details |= {"where": "train.py:9", "waiting": rank != 3}
    chat.during(10)
    assert signs() == []
    chat.during(30)  # well before any node calls it a stall
    assert (signs(), chat.job.state) == ([("3", "outside_collective")], "running")
