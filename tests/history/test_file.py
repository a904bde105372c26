import contextlib
import gzip
import json
import resource
import sqlite3
import tarfile
import time
from pathlib import Path

import numpy
import psutil
import pytest

from support.exporter import free_port, trainmon, wait_for
from support.gpus import StandInGpus
from support.pushes import Pusher, api
from support.runs import states
from trainmon.model.point import Series
from trainmon.storage import reads, writes
from trainmon.storage.database import FORMAT, open_for_writing

STORED = Path(__file__).parents[1] / "data/history"
DAY = 86_400


def second_exporter(data):
    return trainmon("serve", "--data-dir", data, "--listen", f"127.0.0.1:{free_port()}")


def test_a_file_in_use_is_refused(serve):
    exporter = serve()
    done = second_exporter(exporter.directory / "data")
    assert (done.returncode, "in use by another trainmon" in done.stderr, done.stderr.count("\n")) == (
        1,
        True,
        1,
    )


def test_a_newer_format_is_refused_untouched(tmp_path):
    path = tmp_path / "history.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = path.read_bytes()
    done = second_exporter(tmp_path)
    assert (done.returncode, f"has format {FORMAT + 1}" in done.stderr, path.read_bytes()) == (
        1,
        True,
        before,
    )


def test_every_released_format_opens_whole(serve, tmp_path):
    """Each file was written by the release that brought its format, and is never made anew."""
    for number in range(1, FORMAT + 1):
        data = tmp_path / f"format{number}"
        data.mkdir()
        (data / "history.sqlite").write_bytes(
            gzip.decompress((STORED / f"format-{number}.sqlite.gz").read_bytes())
        )
        exporter = serve("--data-dir", data, "--history-days", 10**6)
        runs = {run["name"]: run["state"] for run in api(exporter, "overview")["runs"]}
        assert runs == {"live": "running", "微调": "failed"}
        run = api(exporter, "run", name="微调")
        assert (run["attempt"], run["cause"], run["tags"], run["config"]) == (
            2,
            "cuda_oom",
            ["kept"],
            {"batch_size": 8},
        )
        assert [each["kind"] for each in run["findings"]] == ["non_finite", "guard", "failure"]
        assert (run["metrics"]["samples_total"], run["summary"]["best_eval_loss"]) == (
            8 * 30,
            {"value": 0.5, "step": 20},
        )
        assert api(exporter, "run/points", name="微调", tag="loss")["count"] == 30
        assert len(api(exporter, "gpus", **{"from": 0})) == 1
        hours = api(exporter, "gpus/hours", seconds=10**10)
        assert hours == [{"user": "alice", "busy_hours": 2, "idle_hours": 0}] * (number >= 3)
        rows = json.loads(exporter.request("/api/table", b"{}")[1])["rows"]
        assert [(row["score"], row["tags"]) for row in rows if row["name"] == "微调"] == [(0.5, ["kept"])]
        assert "history" not in exporter.output


def test_runs_that_finished_before_there_was_a_health_get_the_right_one(serve, tmp_path):
    """Release 0.1.0 wrote this file. One run's loss was NaN to its end, and the other's recovered."""
    (tmp_path / "history.sqlite").write_bytes(
        gzip.decompress((STORED / "format-1-finished.sqlite.gz").read_bytes())
    )
    exporter = serve("--data-dir", tmp_path, "--history-days", 10**6)
    runs = [api(exporter, "run", name=name) for name in ("nan", "recovered")]
    assert [(run["state"], run["health"]) for run in runs] == [("finished", "critical"), ("finished", "ok")]


def test_a_released_data_directory_opens_whole(serve, tmp_path):
    """Commit 5a6f0dc wrote it: a history, the folder of a lone `trainmon run`, and an outcome that no exporter took."""
    with tarfile.open(STORED / "data-dir-5a6f0dc.tar.gz") as archive:
        archive.extractall(tmp_path / "state", filter="data")
    exporter = serve("--data-dir", tmp_path / "state/trainmon", "--history-days", 10**6)
    expected = {
        "pushed~1": ("finished", "critical", 1, 30, "kept"),
        "pushed": ("finished", "ok", 1, 30, ""),
        "retried": ("finished", "ok", 2, 30, ""),
        "wrapped": ("failed", "critical", 1, 60, ""),
        "console": ("failed", "critical", 1, 40, ""),
        "sft": ("finished", "ok", 1, 40, "kept"),
        "lone": ("finished", "critical", 1, 60, ""),
    }
    wait_for(lambda: "lone" in states(exporter))
    runs = {name: api(exporter, "run", name=name) for name in expected}
    fields = ("state", "health", "attempt", "step", "title")
    assert {name: tuple(run[each] for each in fields) for name, run in runs.items()} == expected
    for name, count in {"pushed~1": 30, "retried": 60, "wrapped": 60, "lone": 60}.items():
        assert api(exporter, "run/points", name=name, tag=runs[name]["roles"]["loss"])["count"] == count
    assert "out of memory" in api(exporter, "run/console", name="wrapped")["traceback"]
    (outcome,) = (tmp_path / "state/trainmon/outcomes").iterdir()
    assert (
        exporter.request("/api/push", outcome.read_bytes())[0] == 200
    )  # Its name has another host and port.
    assert api(exporter, "run", name="away")["cause"] == "cuda_oom"


def test_a_full_disk_gives_no_run_another_runs_curve(serve):
    exporter = serve()
    Pusher(exporter, client="first").train(range(1, 51), end={"outcome": "finished"})
    psutil.Process(exporter.process.pid).rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    Pusher(exporter, client="second").train(range(1, 71))
    assert [api(exporter, "run/points", name=name, tag="loss")["count"] for name in ("r~1", "r")] == [50, 0]


def test_typed_notes_do_not_expire(serve):
    exporter = serve()
    for name in ("noted", "plain"):
        Pusher(exporter, name).train(range(1, 5), end={"outcome": "finished"})
    exporter.request("/api/run/notes?name=noted", b'{"title": "for the paper"}', "PUT")
    exporter.stop()
    with (
        contextlib.ExitStack() as cleanup,
        open_for_writing(exporter.directory / "data/history.sqlite", cleanup) as db,
    ):
        writes.tidy(db, time.time() + 91 * DAY, 90, 2**30, print)
    exporter.start()
    assert [(run["name"], run["title"]) for run in api(exporter, "overview")["runs"]] == [
        ("noted", "for the paper")
    ]


def test_a_disk_that_cannot_be_written_costs_only_history(serve, tmp_path):
    (tmp_path / "file").touch()
    exporter = serve("--data-dir", tmp_path / "file/data")
    Pusher(exporter).train([1])
    assert (exporter.value("training_step"), exporter.value("trainmon_source_up", source="history")) == (1, 0)
    assert exporter.output.count("history: cannot write") == 1
    assert [each["source"] for each in api(exporter, "overview")["problems"]] == ["history"]
    assert exporter.request("/api/run/notes?name=r", b'{"tags": [], "description": ""}', "PUT")[0] == 507


def test_a_disk_that_fills_and_is_freed(serve):
    """A limit on the size of the exporter's files stands in for the full disk."""
    exporter = serve()
    pusher, process = Pusher(exporter), psutil.Process(exporter.process.pid)
    pusher.train(range(1, 11))
    process.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    pusher.train(range(11, 21))
    assert (exporter.value("training_step"), exporter.value("trainmon_source_up", source="history")) == (
        20,
        0,
    )
    wait_for(lambda: exporter.value("trainmon_source_dropped_total", source="history"))
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    pusher.train(range(21, 31))
    assert exporter.value("trainmon_source_up", source="history") == 1
    assert api(exporter, "run/points", name="r", tag="loss")["steps"] == [*range(1, 11), *range(21, 31)]


def test_retention_and_the_size_limit(tmp_path):
    with contextlib.ExitStack() as cleanup:
        db = open_for_writing(tmp_path / "history.sqlite", cleanup)
        for name, age, live in [
            ("ancient", 91, False),
            ("old", 9, False),
            ("new", 1, False),
            ("live", 20, True),
        ]:
            columns = writes.RunColumns(name, (100 - age) * DAY, live, False, None, b"x", b"x", b"x")
            writes.save_run(db, name, columns)
            for start in range(0, 40_000, 100):  # about a MiB
                steps = range(start, start + 100)
                writes.save_points(db, name, 0, [Series("loss", steps, steps, steps)])

        trims = []

        def left(mib):
            writes.tidy(db, 100 * DAY, 90, int(mib * 2**20), trims.append)
            return [name for (name,) in db.execute("SELECT name FROM runs")]

        assert [sorted(left(mib)) for mib in (99, 4, 1)] == [
            ["live", "new", "old"],
            ["live", "new"],
            ["live"],
        ]
        steps = reads.points(db, "live", "loss")["step"]
        assert (steps[-1], 10_000 < len(steps) < 40_000, numpy.diff(steps).max()) == (39_999, True, 1)
        assert trims == [(1, 0, 0), (0, 1, 40_000), (0, 1, 80_000 - len(steps))]
    assert (tmp_path / "history.sqlite").stat().st_size <= 2**20


@pytest.mark.parametrize("sound_bytes", [0, 4096])
def test_a_damaged_file_is_set_aside_and_a_new_history_begins(serve, sound_bytes):
    exporter = serve()
    exporter.stop()
    path = exporter.directory / "data/history.sqlite"
    damaged = path.read_bytes()[:sound_bytes].ljust(path.stat().st_size, b"?")
    path.write_bytes(damaged)
    exporter.start()
    pusher = Pusher(exporter)
    pusher.train([1], about={"tags": ["kept"]})
    (kept,) = path.parent.glob("history-damaged-*.sqlite")
    assert (kept.read_bytes(), kept.name in str(api(exporter, "overview")["problems"])) == (damaged, True)
    pusher.train([2])
    exporter.stop()
    exporter.start()
    assert (exporter.value("training_step"), api(exporter, "run", name="r")["tags"]) == (2, ["kept"])


def test_a_history_that_cannot_be_written_is_still_shown_and_raises_nothing(serve):
    """A lock that cannot be opened stands in for a read-only directory, which root could write to."""
    exporter = serve()
    Pusher(exporter, "over").train([1, 2], end={"outcome": "finished"})
    Pusher(exporter, "live").train([1, 2])
    exporter.stop()
    lock = exporter.directory / "data/history.lock"
    lock.unlink()
    lock.mkdir()
    exporter.start()
    assert api(exporter, "run/points", name="over", tag="loss")["steps"] == [1, 2]
    assert exporter.value("trainmon_source_up", source="history") == 0
    assert exporter.samples("training_run_state") == []


def test_the_last_gpu_readings_are_saved_at_a_stop(serve, tmp_path):
    gpus = StandInGpus(tmp_path / "nvml", 1)
    exporter = serve("--interval", 1, env=gpus.env)
    exporter.wait_value(60, "DCGM_FI_DEV_GPU_TEMP")
    gpus.set(0, temperature=90)
    exporter.wait_value(90, "DCGM_FI_DEV_GPU_TEMP")
    exporter.env = {}
    exporter.restart()
    assert api(exporter, "gpus")[gpus.uuid(0)]["temperature"][-1] == 90
