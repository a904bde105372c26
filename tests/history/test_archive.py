"""Thousands of old runs: most leave memory, and none is lost or read twice."""

import json
import os
import shutil
import time

import pytest

from support.events import EventFile
from support.exporter import wait_for
from support.pushes import Pusher, api
from support.scripts import running_first
from support.watch import Watch
from trainmon.sources.logs import tree

THEN = time.time() - 40 * 86400
FEW = "from trainmon.monitor import retention as r; r.MAX_OLD_RUNS, r.KEPT_OLD_RUNS, r.MIN_ARCHIVED = 5, 2, 1"


def old_run(directory, number):
    events = EventFile(directory, THEN + 100 * number).text("note", "hello", THEN + 100 * number)
    for step in range(1, 6):
        events.log(step, THEN + 100 * number + step, {"loss": (1 + number) / step, "eval_loss": 1 + number})
    for path in (events.path, directory):
        os.utime(path, (THEN + 100 * number + 6,) * 2)
    return events


def names(exporter, path="overview"):
    return sorted(run["name"] for run in api(exporter, path)["runs"])


def test_an_archived_run_is_listed_ranked_opened_resumed_and_deleted(serve, tmp_path):
    logs = tmp_path / "logs"
    files = [old_run(logs / f"r{number}", number) for number in range(10)]
    (logs / "r4/train.log").write_text("Traceback (most recent call last):\nKeyError: 'x'\n")
    os.utime(logs / "r4/train.log", (THEN + 407,) * 2)
    (logs / "r6/train.log").write_text("".join(f"step {step} loss {7 / step:.4f}\n" for step in range(1, 6)))
    os.utime(logs / "r6/train.log", (THEN + 606,) * 2)
    exporter = serve("--logdir", logs, env=running_first(tmp_path, FEW))
    everyone = [f"r{number}" for number in range(10)]
    wait_for(lambda: names(exporter, "runs") == ["r8", "r9"] and names(exporter) == everyone)
    before = api(exporter, "overview")["runs"]

    exporter.stop()
    content = files[0].path.read_bytes()
    files[0].path.write_bytes(bytes(len(content)))  # If it were read again, its run would be gone.
    os.utime(files[0].path, (THEN + 6,) * 2)
    exporter.start()
    wait_for(lambda: names(exporter, "runs") == ["r8", "r9"])
    assert api(exporter, "overview")["runs"] == before
    table = json.loads(exporter.request("/api/table", b"{}")[1])
    assert [(row["name"], row["score"]) for row in table["rows"]][:2] == [("r0", 1), ("r1", 2)]

    assert api(exporter, "run/text", name="r1", tag="note/text_summary")["texts"] == ["hello"]
    assert api(exporter, "run", name="r4")["cause"] == "python_exception"
    for events in (files[2], EventFile(logs / "r3", time.time(), pid=2)):
        events.log(6, time.time(), {"loss": 0.5}).log(7, time.time(), {"loss": 0.4})
    wait_for(lambda: {"r2", "r3"} <= set(names(exporter, "runs")))
    for name in ("r2", "r3"):
        wait_for(
            lambda name=name: api(exporter, "run/points", name=name, tag="loss")["steps"] == [*range(1, 8)]
        )
    Pusher(exporter, "r5").train([1, 2])
    shutil.rmtree(logs / "r0")
    EventFile(logs / "r6", time.time(), pid=2).log(1, time.time(), {"loss": 9}).log(
        2, time.time(), {"loss": 8}
    )
    assert exporter.request("/api/runs", b'["r7"]', "DELETE")[0] == 200
    wait_for(lambda: names(exporter) == ["r1", "r2", "r3", "r4", "r5", "r5~1", "r6", "r6~1", "r8", "r9"])
    assert api(exporter, "run/points", name="r6", tag="loss")["values"] == [9, 8]


def test_runs_stay_listed_while_they_are_being_archived(serve, tmp_path):
    for number in range(10):
        old_run(tmp_path / f"logs/r{number}", number)
    slow_disk = f"""
        {FEW}
        import os, time
        from trainmon.storage import writes
        def save_run(*arguments, save=writes.save_run, mark="{tmp_path}/saving"):
            if not os.path.exists(mark):
                open(mark, "w").close()
                time.sleep(0.7)
            save(*arguments)
        writes.save_run = save_run
    """
    exporter = serve("--logdir", tmp_path / "logs", env=running_first(tmp_path, slow_disk))
    wait_for((tmp_path / "saving").exists)
    assert names(exporter) == [f"r{number}" for number in range(10)]


def test_a_watched_run_is_archived_too_and_comes_back_whole(serve, tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    options = ["--logdir", logs, "--keep-ended", "0.1", "--data-dir", tmp_path / "data"]
    exporter = serve(*options)
    for number in range(8):  # Each has a name of its own, and half of them print their loss in a log.
        folder = logs / f"out{number}"
        folder.mkdir()
        pusher = Pusher(
            exporter, f"job{number}", f"c{number}", log_dirs=[str(folder)], started=time.time() - 9
        )
        pusher.train([1, 2], about={"config": {"seed": number}})
        if number % 2:
            (folder / "train.log").write_text("step 1 loss 5.0\nstep 2 loss 4.061\n")
        else:
            EventFile(folder, time.time()).log(1, time.time(), {"eval_loss": number + 1})
        pusher.push(end={"outcome": "failed", "error": "KeyError: 'x'"})
    everyone = [f"job{number}" for number in range(8)]

    def is_read(name):
        return (
            api(exporter, "run/console", name=name)["logs"]
            or "eval_loss" in api(exporter, "run", name=name)["metrics"]
        )

    wait_for(lambda: all(map(is_read, everyone)) and names(exporter) == everyone)
    before = {name: api(exporter, "run", name=name) for name in everyone}
    listed = api(exporter, "overview")

    exporter.stop()
    env = running_first(tmp_path, f"{FEW}; r.OLD_SECONDS = 0")
    for settings in ([], [], ["--max-tags", "500"]):  # Other settings make the stored times useless.
        exporter = serve(*options, *settings, env=env)
        wait_for(lambda exporter=exporter: names(exporter, "runs") == ["job6", "job7"])
        overview = api(exporter, "overview")
        assert (overview["runs"], overview["troubles"]) == (listed["runs"], listed["troubles"])
        for name in ("job0", "job1"):
            found = api(exporter, "run", name=name)
            for key in ("state", "cause", "attempt", "config", "findings", "ended", "metrics", "summary"):
                assert found[key] == before[name][key], key
        assert names(exporter) == everyone
        exporter.stop()


def test_a_new_run_among_many_old_ones_is_seen_at_the_next_poll(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "QUIET_PER_POLL", 1)
    for number in range(30):
        old_run(tmp_path / f"team/f{number % 5}/r{number}", number)
    for path in (tmp_path, tmp_path / "team", *tmp_path.glob("team/*")):
        os.utime(path, (THEN,) * 2)
    watch = Watch(tmp_path)
    EventFile(tmp_path / "team/f3/new", time.time()).log(1, time.time(), {"loss": 9})
    watch.poll()
    assert "team/f3/new" in watch.runs


@pytest.mark.parametrize("others", [0, 9], ids=["in memory", "archived"])
@pytest.mark.parametrize(("mode", "kept"), [("w", []), ("a", [1.0, 0.5, 0.25])])
def test_a_new_job_in_an_old_runs_file_replaces_neither_its_result_nor_its_curve(
    serve, tmp_path, others, mode, kept
):
    logs, file = tmp_path / "logs", tmp_path / "logs/sft/trainer_log.jsonl"
    for number in range(others):
        old_run(logs / f"r{number}", 1 + number)

    def rows(level):
        row = '{{"current_steps": {}, "total_steps": 3, "loss": {}}}\n'
        return "".join(row.format(step, level / 2 ** (step - 1)) for step in (1, 2, 3))

    file.parent.mkdir(parents=True)
    file.write_text(rows(1))
    os.utime(file, (THEN - 86400,) * 2)
    exporter = serve("--logdir", logs, env=running_first(tmp_path, FEW))
    wait_for(lambda: "sft" in names(exporter) and ("sft" in names(exporter, "runs")) != bool(others))
    with file.open(mode) as log:
        log.write(rows(8))
    wait_for(lambda: "sft~1" in names(exporter))
    runs = [api(exporter, "run", name=name) for name in ("sft~1", "sft")]
    curves = [
        api(exporter, "run/points", name=run["name"], tag=run["roles"]["loss"])["values"] for run in runs
    ]
    assert ([run["metrics"]["loss"] for run in runs], curves) == ([0.25, 2], [kept, [8, 4, 2]])
