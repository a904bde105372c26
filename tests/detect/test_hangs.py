import os
import time

import pytest

import trainmon
from support.cluster import START, Job
from support.events import EventFile
from support.watch import Watch
from trainmon.model.finding import Localized
from trainmon.model.host import Activity
from trainmon.model.push_protocol import PAUSED, End, Entry, Push

TRAINING = {"utilization_percent": 97, "power_watts": 620}
WAITING = {"utilization_percent": 100, "power_watts": 130}
IDLE = {"utilization_percent": 0, "power_watts": 70}


def test_heartbeats_do_not_hide_a_hang_and_progress_clears_it():
    job = Job(total=1000)
    job.train(50)
    job.wait(115)
    assert job.state == "running"
    job.wait(10)
    stall = job.finding("stall")
    assert (job.state, stall["severity"], stall["step"]) == ("stalled", "critical", 50)
    assert "Stopped at step 50 of 1000" in stall["message"]
    job.wait(600)
    job.train(1)
    assert (job.state, job.finding("stall")["active"]) == ("running", False)


def test_a_thread_that_logs_at_a_standing_step_is_no_progress():
    job = Job()
    job.train(20)
    for _ in range(15):
        job.wait(10)
        job.push([Entry(job.step, job.now, {"cpu": 3})])
    assert job.state == "stalled"


@pytest.mark.parametrize("end", [None, End("ended", action=Localized("Restarting", "重启"))])
def test_a_job_that_is_gone_has_not_failed_while_its_launcher_has_the_word(end):
    job = Job(total=1000)

    def launcher_says(end=None):
        push = Push("job", "launcher", START, job.now, launcher=True, end=end)
        job.monitor.ingest_push(push, job.now)

    launcher_says()
    job.details[0]["parent"] = "launcher"
    job.launch()
    job.train(20)
    job.wait(130 if end else 0)
    job.silent = {0}
    job.host("gone")
    for _ in range(5):
        launcher_says(end)
        job.wait(3)
    assert [each["kind"] for each in job.findings] == (["stall"] if end else [])


def start_up(job):
    job.wait(20 * 60)
    job.train(20)


def slow_logging(job):
    job.train(8, seconds=400)


def announced_evaluation(job):
    job.train(20)
    job.phase("eval")
    job.wait(25 * 60)
    job.phase("")


def pause(job):
    job.train(20)
    job.phase(PAUSED)
    job.wait(5 * 3600)
    assert job.state == "paused"
    job.phase("")


def unannounced_evaluation(job):
    job.gpus = {0: TRAINING}
    job.train(20)
    job.wait(20 * 60)


def unannounced_checkpoint(job):
    job.train(20)
    job.host("running", activity={"job": Activity(200e6, 0.3)})
    job.wait(10 * 60)


def evaluation_like_the_last(job):
    job.train(20)
    job.wait(110)
    job.train(20)
    job.wait(200)


@pytest.mark.parametrize(
    "quiet",
    [start_up, slow_logging, announced_evaluation, pause, unannounced_evaluation, unannounced_checkpoint,
     evaluation_like_the_last],
)  # fmt: skip
def test_healthy_quiet_is_no_hang(quiet):
    job = Job(total=1000)
    quiet(job)
    job.train(3)
    assert (job.state, job.findings) == ("running", [])


def test_a_long_evaluation_does_not_slow_the_next_alarm():
    job = Job()
    announced_evaluation(job)
    job.train(10)
    job.wait(125)
    assert job.state == "stalled"


def test_an_evaluation_can_hang_too():
    job = Job()
    job.train(20)
    job.phase("eval")
    job.wait(31 * 60)
    assert "(eval)" in job.finding("stall")["message"]


def test_a_job_that_never_starts():
    job = Job()
    job.wait(31 * 60)
    assert "never started" in job.finding("stall")["message"]


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        ([WAITING] * 4, ["waiting in a collective", "130 W, from 620 W", "No rank stands out"]),
        ([WAITING, WAITING, IDLE, WAITING], ["Suspect: rank 2, which has an idle GPU"]),
        ([IDLE] * 4, ["The GPUs are idle"]),
    ],
)
def test_gpu_readings_tell_the_kind_and_the_suspect(readings, words):
    job = Job(ranks=4)
    job.gpus = dict.fromkeys(range(4), TRAINING)
    job.train(60)
    job.gpus = dict(enumerate(readings))
    job.wait(130)
    assert [each for each in words if each not in job.finding("stall")["message"]] == []


def test_other_signs_of_the_suspect():
    def suspect(trouble):
        job = Job(ranks=4)
        job.train(20)
        trouble(job)
        job.wait(130)
        return job.finding("stall")["message"].partition("Suspect: ")[2]

    def outside_the_collective(job):
        for rank, details in enumerate(job.details):
            details.update(
                where="data.py:7 in load" if rank == 1 else "train.py:9 in main", waiting=rank != 1
            )

    assert suspect(lambda job: job.silent.add(3)) == "rank 3, which has stopped reporting."
    assert suspect(lambda job: job.train(1, ranks=[1, 2, 3])) == "rank 0, which is behind the others."
    assert suspect(lambda job: job.host("sleeping", "stopped")) == "rank 1, which is suspended."
    assert suspect(outside_the_collective) == "rank 1, which is not in the collective, at data.py:7 in load."


def test_a_killed_job_fails_at_once_and_its_relaunch_can_fail_again():
    job = Job(total=1000)
    for attempt in (1, 2):
        job.train(20)
        job.silent.add(0)
        job.host("gone")
        job.wait(9)
        assert (job.state, len(job.findings)) == ("failed", attempt)
        job.silent.clear()
        job.wait(0)
        job.now += 1
        job.launch()
        assert job.state == "running"


def test_a_hang_after_the_last_step_gets_time_to_save_and_is_then_a_stall():
    job = Job(total=20)
    job.train(20)
    job.wait(25 * 60)
    assert job.state == "running"
    job.wait(10 * 60)
    assert (job.state, "Stopped at step 20 of 20" in job.finding("stall")["message"]) == ("stalled", True)


def test_one_failed_rank_fails_the_run_with_its_own_cause():
    job = Job(ranks=2)
    job.train(5)
    oom = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. token=hf_" + "a" * 30
    job.push(ranks=[1], end=End("failed", f"Traceback (most recent call last):\n{oom}\n"))
    job.push(
        ranks=[0],
        end=End("failed", "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"),
    )
    assert (job.state, job.run.lifecycle.failure.cause, job.run.lifecycle.failure.rank) == (
        "failed",
        "cuda_oom",
        1,
    )
    assert "aaaa" not in str(job.finding("failure"))


def files_run(directory, total=None, steps=30, every=1):
    now = time.time()
    events = EventFile(directory / "run", now - steps * every)
    if total:
        events.text("args", f'{{"max_steps": {total}}}', now - steps * every)
    for step in range(1, steps + 1):
        events.log(step, now - (steps - step) * every, {"train/loss": 1 + 1 / step})
    return events


def test_files_that_stop_short_of_their_total_are_critical(tmp_path):
    files_run(tmp_path, total=100)
    watch = Watch(tmp_path)
    watch.wait(250)  # two flushes of a writer that holds points for 120 s
    assert watch.run["state"] == "running"
    watch.wait(60)
    (stall,) = watch.run["findings"]
    assert (stall["severity"], "Stopped at step 30 of 100" in stall["message"]) == ("critical", True)


def test_files_with_no_total_just_end(tmp_path):
    files_run(tmp_path)
    watch = Watch(tmp_path)
    watch.wait(310)
    assert (watch.run["state"], watch.run["findings"]) == ("ended", [])


OOM = "Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


@pytest.mark.parametrize("log", ["run/train.log", "run.out"])
def test_a_console_log_beside_the_run_names_the_cause(tmp_path, log):
    files_run(tmp_path)
    (tmp_path / log).write_text("step 30\n")
    watch = Watch(tmp_path)
    with (tmp_path / log).open("a") as file:
        file.write(OOM)
    watch.poll()
    watch.wait(35)
    assert (watch.run["state"], watch.run["cause"]) == ("failed", "cuda_oom")
    assert watch.series("training_failure_info") == {("run", "cuda_oom"): 1}


def test_an_old_attempts_log_does_not_fail_the_run(tmp_path):
    files_run(tmp_path)
    (tmp_path / "run/old.log").write_text(OOM)
    os.utime(tmp_path / "run/old.log", (time.time() - 3600,) * 2)
    watch = Watch(tmp_path)
    watch.wait(310)
    assert (watch.run["state"], watch.run["findings"]) == ("ended", [])


def test_a_log_alone_is_a_run(serve, tmp_path):
    exporter = serve("--log", tmp_path / "jobs/*.log", "--stall-after", 2)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/sft.log").write_text("step 1\n" + OOM)
    exporter.wait_value(1, "training_failure_info", run="sft", cause="cuda_oom")


def test_a_deadline_shorter_than_the_interval_is_no_false_stall(serve, monkeypatch):
    exporter = serve("--interval", 30, "--stall-after", 3)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    with trainmon.init("r") as run:
        for step in range(40):
            run.log(step=step)
            time.sleep(0.1)
        assert exporter.value("training_findings_total", kind="stall") == 0
        exporter.wait_value(1, "training_findings_total", kind="stall")
