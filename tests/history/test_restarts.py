import contextlib
import http.client
import json
import os
import random
import shutil
import threading
import time
from functools import partial

from pytest import approx, mark

from support.events import EventFile
from support.exporter import wait_for
from support.pushes import Pusher, api
from support.runs import restored
from support.watch import Watch
from trainmon.model.point import Series
from trainmon.model.run import Plan
from trainmon.monitor.ingest.files import ingest_chunk
from trainmon.monitor.options import Options
from trainmon.monitor.run.run import Run
from trainmon.monitor.run.scalars import Scalars
from trainmon.monitor.run.writer import WriterMetrics
from trainmon.sources.logs.console import ConsoleTail
from trainmon.storage import migrations
from trainmon.storage.records import decode, encode, rebuilt

OOM = {"outcome": "failed", "error": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"}
CRASH = 'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\nValueError: no\n'
FOR_RULES = (
    "training_last_finding_timestamp_seconds",
    "training_end_timestamp_seconds",
    "training_findings_total",
)


def restart(exporter):
    exporter.kill()
    exporter.start()


def for_rules(exporter):
    return [each for name in FOR_RULES for each in exporter.samples(name) if each.value]


def test_an_acknowledged_push_survives_a_kill_and_nothing_counts_twice(serve):
    exporter = serve()
    ranks = [Pusher(exporter, client=f"c{rank}", rank=rank, total_steps=500) for rank in (0, 1)]
    for rank in ranks:
        rank.train(range(1, 101), about={"config": {"batch_size": 8}})
        rank.train([101], lambda _: "NaN")
    before = for_rules(exporter)
    restart(exporter)
    assert for_rules(exporter) == before != []
    assert (
        exporter.value("training_step", rank="1"),
        exporter.value("training_run_info", batch_size="8"),
    ) == (101, 1)
    ranks[0].sent -= 1  # its last answer was lost
    ranks[0].train([101, 102], lambda _: "NaN")
    assert exporter.value("training_samples_total", rank="0") == 8 * 102
    assert api(exporter, "run/points", name="r", tag="loss")["steps"] == list(range(1, 103))
    assert for_rules(exporter) == before
    ranks[0].train(range(103, 200))
    assert exporter.value("training_finding_active", kind="non_finite") == 0


def test_a_run_that_left_metrics_goes_on_at_its_next_launch(serve):
    exporter = serve("--keep-ended", 0.2)
    Pusher(exporter).train(range(1, 11), end=OOM)
    exporter.wait_value(None, "training_step")
    assert [(run["name"], run["state"], run["step"]) for run in api(exporter, "overview")["runs"]] == [
        ("r", "failed", 10)
    ]
    assert api(exporter, "run", name="r")["summary"]["outcome"] == "failed"
    restart(exporter)
    again = Pusher(exporter, client="second")
    again.train(range(6, 11))
    assert exporter.value("training_samples_total") == 8 * 15
    again.push(end=OOM)
    run = api(exporter, "run", name="r")
    assert (run["attempt"], len(run["relaunches"]), "before" in str(run["findings"][-1])) == (2, 1, True), (
        run["findings"]
    )


def test_a_run_that_a_reboot_killed_alerts_once(serve):
    exporter = serve("--stall-after", 1)
    Pusher(exporter, process={"pid": 1, "space": "an earlier boot"}).train(range(1, 11))
    restart(exporter)
    exporter.wait_value(1, "training_run_state", state="stalled")
    assert "trainmon was not running" in api(exporter, "run", name="r")["findings"][0]["message"]
    once = for_rules(exporter)
    exporter.stop()
    exporter.start()
    wait_for(lambda: (exporter.value("training_time_seconds_total", activity="stalled") or 0) > 2.5)
    assert (for_rules(exporter), exporter.value("training_run_state", state="stalled")) == (once, 1)


def test_files_are_read_again_and_only_their_news_is_news(serve, tmp_path):
    exporter = serve("--logdir", tmp_path / "logs", "--stall-after", 1)
    events = EventFile(tmp_path / "logs/r", time.time()).text("args", '{"max_steps": 99}', time.time())
    for step, loss in enumerate([3, float("nan"), *[2] * 30], 1):
        events.log(step, time.time(), {"train/loss": loss})
    exporter.wait_value(1, "training_findings_total", kind="non_finite")
    before = for_rules(exporter)
    exporter.stop()
    events.log(33, time.time(), {"train/loss": 1})  # and then the machine went down
    exporter.start()
    exporter.wait_value(33, "training_step")
    assert for_rules(exporter)[:1] == before[:1]
    exporter.wait_value(1, "training_run_state", state="stalled")
    assert [each["kind"] for each in api(exporter, "run", name="r")["findings"]] == ["non_finite", "stall"]


def test_a_pushed_run_keeps_its_files_and_its_notes(serve, tmp_path):
    exporter = serve("--logdir", tmp_path / "logs")
    pusher = Pusher(exporter, log_dirs=[str((tmp_path / "logs/out").resolve())])
    pusher.train([1], about={"tags": ["old"]})
    EventFile(tmp_path / "logs/out", time.time()).log(1, time.time(), {"extra": 4})
    exporter.wait_value(4, "training_scalar", run="r", tag="extra")
    pusher.push(end={"outcome": "finished"})
    notes = {"tags": ["新", "best"], "description": "keep"}
    assert exporter.request("/api/run/notes?name=r", json.dumps(notes).encode(), "PUT")[0] == 200
    restart(exporter)
    exporter.wait_value(4, "training_scalar", run="r", tag="extra")
    assert [(run["name"], run["state"], run["tags"]) for run in api(exporter, "overview")["runs"]] == [
        ("r", "finished", ["新", "best"])
    ]


def test_a_console_log_that_is_read_again_is_no_new_failure(serve, tmp_path):
    log = tmp_path / "job.log"
    exporter = serve("--log", log, "--stall-after", 0.4)
    for attempt in (1, 2):
        log.write_text("starting\n" * attempt + CRASH)
        exporter.wait_value(attempt, "training_findings_total", kind="failure")
        once = for_rules(exporter)
        exporter.stop()
        exporter.start()
        wait_for(lambda: exporter.value("trainmon_source_up", source="log"))
        assert (api(exporter, "run", name="job")["attempt"], for_rules(exporter)) == (attempt, once)


def printed(steps, first_loss=5):
    return "".join(f"step {step} loss {first_loss / step**0.3:.4f}\n" for step in steps)


def shown(exporter, name):
    return "".join(each["text"] for each in api(exporter, "run/console", name=name)["logs"])


@mark.parametrize("end", [None, {"outcome": "finished"}], ids=["live", "over"])
@mark.parametrize("claims", [False, True], ids=["joined", "claimed"])
def test_a_pushed_runs_console_log_is_still_its_own_after_a_restart(serve, tmp_path, claims, end):
    log = tmp_path / "logs/out/train.log"
    log.parent.mkdir(parents=True)
    exporter = serve("--logdir", tmp_path / "logs", "--keep-ended", "0.1")
    pusher = Pusher(exporter, "job", log_dirs=[str(log.parent)] * claims, started=time.time() - 5)
    pusher.train(range(1, 30))
    log.write_text(printed(range(1, 30)))
    wait_for(lambda: "step 29" in shown(exporter, "job"))
    pusher.push(end=end)
    exporter.stop()
    log.write_text(printed(range(1, 30)) + "saved\n")
    exporter.start()
    wait_for(lambda: "saved" in shown(exporter, "job"))
    assert [run["name"] for run in api(exporter, "overview")["runs"]] == ["job"]


def test_a_resumed_runs_console_log_is_still_its_own_after_a_restart(serve, tmp_path):
    (tmp_path / "logs").mkdir()
    exporter = serve("--logdir", tmp_path / "logs")
    Pusher(exporter, "job", "first").train(range(1, 22), end=OOM)
    Pusher(exporter, "job", "second").train(range(22, 29), end={"outcome": "finished"})
    exporter.stop()
    (tmp_path / "logs/train.log").write_text(printed(range(1, 29)))
    exporter.start()
    wait_for(lambda: "step 28" in shown(exporter, "job"))
    assert [run["name"] for run in api(exporter, "overview")["runs"]] == ["job"]


def test_the_next_job_in_a_pushed_runs_console_log_is_another_run(serve, tmp_path):
    (tmp_path / "logs").mkdir()
    log, exporter = tmp_path / "logs/train.log", serve("--logdir", tmp_path / "logs")
    pusher = Pusher(exporter, "job")
    pusher.train(range(1, 30))
    log.write_text(printed(range(1, 30)))
    wait_for(lambda: "step 29" in shown(exporter, "job"))
    pusher.push(end={"outcome": "finished"})
    log.write_text(printed(range(1, 9), first_loss=2))
    wait_for(
        lambda: {run["name"]: run["step"] for run in api(exporter, "runs")["runs"]} == {"job": 29, "train": 8}
    )


def test_earlier_launches_keep_their_logs_after_a_restart(serve, tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    log, exporter = logs / "train.log", serve("--logdir", logs, "--stall-after", "0.2")

    def losses():
        return {run["name"]: run["loss"] for run in api(exporter, "overview")["runs"]}

    for loss in (3.0, 2.0):
        log.write_text(f"step 1/9 loss {loss + 2}\nstep 2/9 loss {loss + 1}\nstep 3/9 loss {loss + 0.5}\n")
        wait_for(lambda loss=loss: losses().get("train") == loss + 0.5)
        with log.open("a") as file:
            file.write(f"step 9/9 loss {loss}\n")
        wait_for(lambda: api(exporter, "run", name="train")["state"] == "finished")
    for number in range(3):  # Each attempt writes to a new directory.
        folder = logs / f"try{number}"
        pusher = Pusher(exporter, "job", f"c{number}", log_dirs=[str(folder)], started=time.time())
        pusher.train([1])
        EventFile(folder, time.time()).log(1, time.time(), {f"m{number}": 1})
        wait_for(lambda tag=f"m{number}": tag in api(exporter, "run", name="job")["scalar_tags"])
        pusher.push(end=OOM)
    before = losses()
    restart(exporter)
    wait_for(lambda: "train" in [run["name"] for run in api(exporter, "runs")["runs"]])
    assert losses() == before == {"train": 2.0, "train~1": 3.0, "job": 5.0}


def test_a_wrapped_run_keeps_its_curve_though_its_log_is_read_again_and_overwritten(serve, tmp_path):
    (tmp_path / "logs").mkdir()
    log, exporter = tmp_path / "logs/train.log", serve("--logdir", tmp_path / "logs")
    Pusher(exporter, "job", launcher=True).train(range(1, 30), end={"outcome": "finished"})
    exporter.stop()
    log.write_text(printed(range(1, 30)))
    exporter.start()
    wait_for(lambda: "step 29" in shown(exporter, "job"))
    exporter.stop()
    log.write_text("")
    exporter.start()
    assert api(exporter, "run/points", name="job", tag="loss")["count"] == 29


def test_a_job_that_was_appended_to_a_table_meanwhile_replaces_no_result(serve, tmp_path):
    log = tmp_path / "logs/out/trainer_log.jsonl"
    log.parent.mkdir(parents=True)
    exporter = serve("--logdir", tmp_path / "logs", "--stall-after", "0.05")

    def train(level, steps):
        rows = ({"current_steps": step, "total_steps": 4, "loss": level + 1 / step} for step in steps)
        with log.open("a") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))

    def runs():
        return {run["name"]: (run["state"], run["loss"]) for run in api(exporter, "overview")["runs"]}

    train(3, [1, 2])
    wait_for(runs)
    train(3, [3, 4])
    wait_for(lambda: runs() == {"out": ("finished", 3.25)})
    exporter.stop()
    train(2, [1, 2, 3, 4])
    exporter.start()
    wait_for(lambda: runs() == {"out": ("finished", 2.25), "out~1": ("finished", 3.25)})


def test_an_error_that_a_run_outlived_is_not_found_again(tmp_path):
    def read(run, text):
        (log := tmp_path / "job.log").write_text(text)
        for chunk in ConsoleTail(log, "job.log", "job", None).read(time.time()):
            ingest_chunk(run, chunk, time.time())
        return run

    first = read(Run("id", "job").prepare(Options(), 0), CRASH)
    first.relaunch(time.time() + 1)
    for text, failed in [(CRASH + "working\n", False), (CRASH * 2, True), (CRASH.replace("no", "so"), True)]:
        assert bool(read(restored(first, 0), text).error) == failed


def test_time_in_a_phase_survives_a_kill(serve):
    exporter = serve()
    start = time.time() - 100
    pusher = Pusher(exporter, started=start)
    for second, phase in [(1, ""), (2, ""), (3, ""), (10, "eval"), (40, "")]:
        pusher.push([{"step": second, "time": start + second, "phase": phase}])
    restart(exporter)
    assert exporter.value("training_time_seconds_total", activity="eval") == approx(30, abs=3)


def test_a_stalled_runs_other_tags_are_no_progress_after_a_restart(serve, tmp_path):
    exporter = serve("--logdir", tmp_path / "logs", "--stall-after", 0.4)
    events = EventFile(tmp_path / "logs/r", time.time()).text("args", '{"max_steps": 99}', time.time())
    for step in range(1, 9):
        events.log(step, time.time(), {"train/loss": 1 / step, "eval/loss": 1 / step})
    exporter.wait_value(1, "training_run_state", state="stalled")
    once = for_rules(exporter)
    exporter.stop()
    events.log(8, time.time(), {"system/cpu": 3})
    exporter.start()
    exporter.wait_value(3, "training_scalar", tag="system/cpu")
    assert (exporter.value("training_run_state", state="stalled"), for_rules(exporter)) == (1, once)


def test_kills_in_the_midst_of_pushes_lose_and_double_nothing(serve):
    exporter = serve()
    pusher, rng = Pusher(exporter), random.Random(9)
    for _ in range(3):
        killer = threading.Timer(rng.uniform(0.05, 0.3), exporter.process.kill)
        killer.start()
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                pusher.train(range(pusher.sent + 1, pusher.sent + 6))
        killer.join()
        restart(exporter)
        assert (exporter.value("training_step") or 0) >= pusher.sent
    pusher.train(range(pusher.sent + 1, pusher.sent + 6))
    rows = exporter.request("/api/run/csv?name=r")[1].splitlines()[1:]
    assert [int(row.split(",")[1]) for row in rows] == list(range(1, pusher.sent + 1))
    assert exporter.value("training_samples_total") == 8 * pusher.sent


def test_a_run_in_a_directory_that_is_not_named_in_utf_8_is_kept(serve, tmp_path):
    folder = tmp_path / "logs" / os.fsdecode("实验".encode("gbk"))
    folder.mkdir(parents=True)
    exporter = serve("--logdir", folder.parent)
    for first in 1, 11, 21:  # Only a run that was seen to train is kept.
        with (folder / "train.log").open("a") as log:
            log.write("".join(f"step {n}/30 loss {3 / n:.4f}\n" for n in range(first, first + 10)))
        exporter.wait_value(first + 9, "training_step")
    (run,) = api(exporter, "status")["runs"]
    exporter.restart()
    assert [each["id"] for each in wait_for(lambda: api(exporter, "overview")["runs"])] == [run["id"]]
    exporter.stop()
    shutil.rmtree(folder)
    exporter.start()
    assert api(exporter, "run", id=run["id"])["step"] == 30


@mark.parametrize("seed", range(20))
def test_a_writer_that_is_stored_after_each_point_ends_like_one_that_never_is(seed):
    rng, options = random.Random(seed), Options()
    kept, stored = (WriterMetrics(Scalars(options)) for _ in range(2))
    step, loss = 0, "fold0/loss"
    for moment in range(200):
        is_relaunch = rng.random() < 0.02
        tag = rng.choice([loss, loss, "eval_loss", "eval_loss", "eval/f1", "epoch", "tokens_seen"])
        step = rng.choice([0, step // 2]) if is_relaunch else step + (tag == loss)
        loss = f"fold{moment}/loss" if rng.random() < 0.02 else loss
        series = Series(tag, [step], [float(moment)], [rng.choice([1, rng.random()])])
        for writer in (kept, stored):
            if is_relaunch:
                writer.restart(relaunched=True)
            writer.scalars.add(series)
            writer.advance(series.times, series.steps)
            writer.follow_roles({tag: series})
        stored = decode(encode(stored), WriterMetrics, partial(rebuilt, options))
        told = [
            (each.values(Plan(), moving=False), each.evaluations, each.began_again, each.opening_steps)
            for each in (kept, stored)
        ]
        assert told[0] == told[1]


def test_a_trainers_final_mean_is_no_loss_after_a_restart():
    options = Options()
    writer = WriterMetrics(Scalars(options))
    writer.scalars.add(Series("train/train_loss", [5], [1.0], [7.0]), has_role=False)
    stored = decode(encode(writer), WriterMetrics, partial(rebuilt, options))
    assert (stored.scalars.tag_of("loss"), stored.scalars.exported()) == (None, {"train/train_loss": 7.0})


def test_an_upgraded_trainers_final_mean_is_no_loss():
    old = {"scalars": {"train/train_loss": [5, 1.0, 7.0], "train/train_runtime": [5, 1.0, 9.0]}}
    upgraded = decode(encode(migrations._writer(old)), WriterMetrics, partial(rebuilt, Options()))
    assert upgraded.scalars.tag_of("loss") is None


@mark.parametrize("after", ["a resume", "an upgrade"])
def test_a_return_to_a_recent_checkpoint_keeps_the_best_evaluation(after):
    def evaluate(writer, steps):
        for step in steps:
            series = Series("eval_loss", [step], [time.time()], [1 + abs(step - 20) / 1000])
            writer.scalars.add(series)
            writer.advance(series.times, series.steps)
            writer.follow_roles({"eval_loss": series})

    earlier, writer = (WriterMetrics(Scalars(Options())) for _ in range(2))
    evaluate(earlier, [10, 20, 30, 40, 50])
    if after == "a resume":
        writer.continue_from(earlier)
    else:
        old = {"step": 50, "first_step": 10, "extremes": {"eval_loss": earlier.bests["eval_loss"].extremes}}
        writer = decode(encode(migrations._writer(old)), WriterMetrics, partial(rebuilt, Options()))
    evaluate(writer, [60, 70, 60, 70])
    assert writer.best("eval_loss").step == 20


def test_an_upgraded_run_that_had_counted_nothing_takes_a_logged_count():
    old = {"tallies": {"samples": [400.0, 400.0], "tokens": [None, 0.0]}}
    assert migrations._writer(old)["counted"] == ["samples"]


def test_the_files_of_a_run_that_was_stored_without_its_logs_are_no_second_attempt(tmp_path):
    """Release 0.1.0 stored only how far they had been read."""
    before, after = Watch(tmp_path), Watch(tmp_path)
    events = EventFile(tmp_path / "r", time.time())
    for step, loss in enumerate([3, float("nan"), *[2] * 30], 1):
        events.log(step, time.time(), {"train/loss": loss})
    events.log(32, time.time(), {"train/train_runtime": 9, "train/train_loss": 2})
    before.poll()
    expected, run = before.run, before.monitor.runs["r"]
    run.logs, run.run_paths = [], {}
    after.monitor.registry.add(restored(run, time.time()))
    after.poll()
    assert (after.run["state"], after.run["attempt"], len(after.run["findings"])) == ("finished", 1, 1)
    assert after.run["metrics"] == expected["metrics"]
