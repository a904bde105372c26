"""What hand-made run files mean. The exporter's time is an argument, so nothing here waits."""

import json
import shutil
import time

import pytest

from support.exporter import trainmon
from support.trackers import exited, framed, inspected, printed, row, start, stats, write_run
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.options import Options
from trainmon.sources.logs.directory import LogDirectory

OLD = 1.7e9
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n'


def steps(first, last, begun=OLD, key="step"):
    return [row(begun + n, n - first, {"loss": 100 / n, key: n}) for n in range(first, last + 1)]


@pytest.mark.parametrize(
    ("last", "output", "code", "expected"),
    [
        (20, "", 0, ("finished", None, None)),
        (19, "", 0, ("finished", None, None)),
        (10, "", 0, ("ended", None, None)),
        (10, TRACEBACK + "ValueError: no\n", 0, ("failed", None, "python_exception")),
        (20, TRACEBACK + "OSError: [Errno 28] No space left on device\n", 0, ("failed", None, "disk_full")),
        (10, TRACEBACK + "KeyboardInterrupt\n", 255, ("ended", "SIGINT", None)),
        (10, "bye\n", 255, ("failed", None, "none")),
        (20, "", 3, ("failed", None, "none")),
        (20, "", None, ("ended", None, None)),
    ],
)
def test_an_end_is_a_success_only_if_it_is_plausible(tmp_path, last, output, code, expected):
    end = [printed(OLD + 30, output)] + ([] if code is None else [exited(code)])
    write_run(tmp_path, [start(OLD, max_steps=20), *steps(1, last), *end])
    life = watch(tmp_path)[0].runs["abc"].lifecycle
    assert (life.state, life.stopped_by, life.failure and life.failure.cause) == expected
    assert not life.alertable


@pytest.mark.parametrize(
    ("key", "config", "total"),
    [
        ("iter", {"max_iters": 50}, 50),
        ("iter", {"max_steps": 50}, None),
        ("trainer/global_step", {"max_steps": -1}, None),
        ("global_step", {"max_steps": 5}, None),
        ("step", {"max_steps": 50, "total_steps": 60}, None),
        ("unknown", {"max_steps": 50}, None),
    ],
)
def test_a_total_must_count_the_same_steps(tmp_path, key, config, total):
    write_run(tmp_path, [start(OLD, **config), *steps(1, 10, key=key)])
    assert watch(tmp_path)[0].runs["abc"].total_steps == total


def test_names_tell_runs_apart_and_copies_of_other_logs_make_none(tmp_path):
    for folder, run_id in (("a", "x1"), ("a", "x2"), ("b", "x3")):
        path = write_run(tmp_path / folder, [start(OLD, "base"), *steps(1, 5), exited(0)], run_id)
    (path.parent / "files").mkdir()
    for log in (path.parent / "files/output.log", path.parent.parent / "debug.log"):
        log.write_text("".join(f"step {n} loss {n / 7:.4f}\n" for n in range(1, 30)))
    shutil.copytree(path.parent, path.parent.parent / "latest-run")
    (tmp_path / "b/wandb").rename(tmp_path / "b/.wandb")
    assert inspected(tmp_path).keys() == {"a/base-x1", "a/base-x2", "b/base"}
    assert inspected(tmp_path / "b/.wandb").keys() == {"base"}


def test_an_unknown_version_is_refused_aloud(tmp_path):
    good = write_run(tmp_path, [start(OLD, "good"), *steps(1, 5)])
    bad = write_run(tmp_path, [], "new")
    bad.write_bytes(b":W&B\xe1\xbe\x07" + bytes(20))
    report = json.loads(trainmon("inspect", tmp_path, "--json").stdout)
    assert "version 7 of W&B" in report["unreadable"][str(bad.relative_to(tmp_path))]
    assert "version 7 of W&B" in trainmon("inspect", bad).stderr
    renamed = good.rename(tmp_path / "anything.bin")
    assert [run["name"] for run in json.loads(trainmon("inspect", renamed, "--json").stdout)["runs"]] == [
        "good"
    ]


def watch(logs):
    monitor, directory = Monitor(Options(), time.time() - 3000), LogDirectory(logs)

    def poll():
        for update in directory.poll():
            monitor.ingest_logs(update, time.time())

    poll()
    return monitor, poll


@pytest.mark.parametrize("last", [10, 20])
def test_a_quiet_file_is_no_hang_and_no_success(tmp_path, last):
    begun = time.time() - 30
    write_run(tmp_path, [start(begun, max_steps=20), *steps(1, last, begun)])
    monitor, _ = watch(tmp_path)
    life = monitor.runs["abc"].lifecycle
    assert life.state == "running"
    monitor.tick(400, time.time() + 400)
    assert (life.state, life.health) == ("ended", "ok")


def test_a_writer_of_whole_blocks_gets_longer(tmp_path):
    begun = time.time() - 30
    path = write_run(tmp_path, [])
    path.write_bytes(framed([start(begun), *steps(1, 10, begun), printed(begun, "x" * 40000)])[0][:32768])
    monitor, _ = watch(tmp_path)
    monitor.tick(1000, time.time() + 1000)
    assert monitor.runs["abc"].lifecycle.state == "running"
    monitor.tick(1000, time.time() + 2000)
    assert monitor.runs["abc"].lifecycle.state == "ended"


def test_stats_without_history_are_a_hang_until_it_goes_on(tmp_path):
    begun = time.time() - 1000
    records = [start(begun), *steps(1, 10, begun), *(stats(begun + n) for n in range(15, 990, 15))]
    write_run(tmp_path, records)
    monitor, poll = watch(tmp_path)
    life = monitor.runs["abc"].lifecycle
    assert (life.state, life.health) == ("stalled", "critical")
    write_run(tmp_path, [*records, row(time.time(), 10, {"loss": 9.0, "step": 11})])
    poll()
    assert (life.state, life.health) == ("running", "ok")


def test_a_tracker_joins_the_run_with_its_losses_and_ends_it(tmp_path):
    (tmp_path / "out").mkdir()
    lines = (json.dumps({"current_steps": n, "total_steps": 20, "loss": 100 / n}) for n in range(1, 11))
    (tmp_path / "out/trainer_log.jsonl").write_text("\n".join(lines) + "\n")
    write_run(tmp_path, [start(OLD, "./out"), *steps(1, 10), exited(1)])
    assert {name: run.state for name, run in inspected(tmp_path).items()} == {"out": "failed"}


def test_deleting_a_run_hides_only_that_run(tmp_path):
    now = time.time()
    paths = [write_run(tmp_path, [start(now, "same"), *steps(1, 5, now)], each) for each in ("x1", "x2")]
    monitor, poll = watch(tmp_path)
    shutil.rmtree(paths[0].parent)
    poll()
    assert [run.name for run in monitor.views()] == ["same-x2"]


def test_an_end_while_the_exporter_was_away_is_taken_once(serve, tmp_path):
    logs, now = tmp_path / "logs", time.time()
    write_run(logs, [start(now - 99, "job"), *steps(1, 5, now - 99), exited(1)])
    resumed = [start(now - 20), *steps(6, 10, now - 20)]
    write_run(logs, resumed, launch="20240102_120000")
    exporter = serve("--logdir", logs)
    exporter.wait_value(10, "training_step", run="job")
    exporter.stop()
    write_run(logs, [*resumed, exited(0)], launch="20240102_120000")
    exporter.start()
    exporter.wait_value(1, "training_run_state", run="job", state="finished")
    runs = json.loads(exporter.request("/api/runs")[1])["runs"]
    assert [(run["name"], run["attempt"], run["health"]) for run in runs] == [("job", 2, "ok")]
