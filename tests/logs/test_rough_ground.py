import os
import shutil
import time

import pytest

from support.events import EventFile, scalars
from support.watch import Watch
from trainmon.model.errors import SourceError
from trainmon.sources.logs import tree


def one_point(directory, value=1.0, step=1):
    return EventFile(directory, time.time()).log(step, time.time(), {"loss": value})


def test_only_new_bytes_are_read(tmp_path):
    file = one_point(tmp_path)
    watch = Watch(tmp_path)
    assert watch.poll() == []
    file.log(2, time.time(), {"loss": 2})
    assert [list(chunk.content.series[0].steps) for chunk in watch.poll()] == [[2]]


def test_a_longer_copy_is_read_on_and_another_file_is_read_anew(tmp_path):
    file = one_point(tmp_path, step=7)
    watch = Watch(tmp_path)
    copy = tmp_path / f".{file.path.name}.rsync"
    copy.write_bytes(file.path.read_bytes() + scalars(8, time.time(), {"loss": 2}))
    assert watch.poll() == []
    copy.replace(file.path)
    assert [list(chunk.content.series[0].steps) for chunk in watch.poll()] == [[8]]

    for count in (1, 9):  # shorter than before, then longer
        file.path.write_bytes(b"".join(scalars(step, time.time(), {"loss": count}) for step in range(count)))
        watch.poll()
        assert (watch.run["step"], watch.run["metrics"]["loss"]) == (count - 1, count)


def test_a_deleted_run_leaves_and_a_renamed_one_moves(tmp_path):
    one_point(tmp_path / "a")
    one_point(tmp_path / "b")
    watch = Watch(tmp_path)
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "b").rename(tmp_path / "c")
    watch.poll()
    assert list(watch.runs) == ["c"]


def test_links_give_each_run_once(tmp_path):
    root = tmp_path / "logs"
    one_point(root / "run5")
    one_point(tmp_path / "elsewhere/far")
    links = {"latest": "run5", "run5/up": "..", "top": "/", "self": "self", "broken": "nothing"}
    links |= {
        "mount": "../elsewhere",
        "mount2": "../elsewhere",
        "../elsewhere/far/back": "..",
    }
    for link, target in links.items():
        (root / link).symlink_to(target)
    os.mkfifo(root / "run5/events.out.tfevents.pipe")
    assert set(Watch(root).runs) == {"run5", "mount/far"}


def test_an_idle_poll_looks_at_a_bounded_share_of_old_runs_and_misses_none(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "QUIET_PER_POLL", 10)
    files = [one_point(tmp_path / f"run{number}") for number in range(50)]
    (tmp_path / "run0/checkpoint-5/global_step5").mkdir(parents=True)
    for path in [*tmp_path.rglob("*"), tmp_path]:
        os.utime(path, (time.time() - 86400,) * 2)
    watch = Watch(tmp_path)
    looked_at = []
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: looked_at.append(path) or stat(path, **options))
    watch.poll()
    assert len(looked_at) <= 25
    files[33].log(2, time.time(), {"loss": 1})
    for _ in range(7):
        watch.poll()
    assert watch.runs["run33"]["step"] == 2
    assert not any("global_step5" in str(path) for path in looked_at)


@pytest.mark.parametrize("skew", [-8 * 3600, 8 * 3600])
def test_a_writer_whose_clock_is_off_is_live_while_it_writes(tmp_path, skew):
    file = EventFile(tmp_path, time.time() + skew)
    for step in (1, 2):
        file.log(step, time.time() + skew - 3 + step, {"loss": 1})
    watch = Watch(tmp_path)
    file.log(3, time.time() + skew, {"loss": 1})
    watch.poll()
    assert watch.run["state"] == "running"
    assert watch.run["last_progress"] == pytest.approx(time.time(), abs=10)
    watch.wait(301)
    assert watch.run["state"] == "ended"


def test_an_old_run_that_is_being_copied_in_is_not_live(tmp_path):
    start = time.time() - 10 * 86400
    file = EventFile(tmp_path, start).log(1, start, {"loss": 1})
    watch = Watch(tmp_path)
    for step in range(2, 100):
        file.log(step, start + 60 * step, {"loss": 1})
    watch.poll()
    assert watch.run["state"] == "ended"
    assert watch.series("training_end_timestamp_seconds") == {}


def test_an_unreadable_directory_is_reported_as_that(tmp_path, monkeypatch):
    """Root can read anything, so the refusal is staged."""
    one_point(tmp_path / "private")
    scandir = os.scandir

    def refuse(path):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    with pytest.raises(SourceError, match="private: Permission denied"):
        Watch(tmp_path)
    one_point(tmp_path / "open")
    watch = Watch(tmp_path)
    assert (list(watch.runs), *watch.monitor.unreadable.values()) == (
        ["open"],
        {"private": "Permission denied"},
    )
    monkeypatch.setattr(os, "scandir", scandir)
    watch.poll()
    assert (set(watch.runs), *watch.monitor.unreadable.values()) == ({"open", "private"}, {})


def test_caps_keep_canonical_metrics_and_count_the_rest(tmp_path):
    EventFile(tmp_path, time.time()).log(
        1, time.time(), {f"t{number}": 0 for number in range(200)} | {"loss": 3}
    )
    watch = Watch(tmp_path, max_tags=100, max_series=80)
    assert list(watch.series("training_loss").values()) == [3]
    assert sum(watch.monitor.dropped.values()) == 101
    assert len(watch.series("training_scalar")) + watch.samples()[1] == 100


def test_tags_of_any_unicode_stay_distinct(tmp_path):
    tags = ["a b", "a_b", "a/b", "é", "e\u0301", "损失 🙂", "a\nb"]
    EventFile(tmp_path, time.time()).log(1, time.time(), {tag: index for index, tag in enumerate(tags)})
    found = Watch(tmp_path).series("training_scalar")
    assert {tag: value for (_, tag), value in found.items()} == {tag: index for index, tag in enumerate(tags)}


def test_a_trainer_state_that_stays_cut_short_is_counted_as_damage(tmp_path):
    state = tmp_path / "trainer_state.json"
    state.write_text('{"log_history": [{"step": 1, "lo')
    assert Watch(tmp_path).monitor.dropped.total() == 0
    os.utime(state, (time.time() - 600,) * 2)
    assert Watch(tmp_path).monitor.dropped.total() == 1


def test_one_unreadable_log_among_others_is_named(serve, tmp_path):
    """Not even root can read the start of a process's memory."""
    (tmp_path / "bad.log").symlink_to("/proc/self/mem")
    (tmp_path / "good.log").write_text("loading\n")
    exporter = serve("--log", tmp_path / "*.log")
    exporter.wait_value(1, "trainmon_source_unreadable_paths", source="log")
    assert f"cannot read {tmp_path}/bad.log" in exporter.output
    (tmp_path / "bad.log").unlink()
    exporter.wait_value(0, "trainmon_source_unreadable_paths", source="log")
