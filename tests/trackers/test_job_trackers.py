"""Which of its files a job under `trainmon run` is taken to have written for one training."""

import json

import psutil

from support.trackers import write_run
from trainmon.detect.same_points import LossSample
from trainmon.jobs.logs import JobLogs


def find(logs):
    return logs.find([psutil.Process().pid])


def table(folder):
    folder.mkdir(exist_ok=True)
    file = (folder / "trainer_log.jsonl").open("w")
    print(json.dumps({"current_steps": 1, "loss": 2.0}), file=file, flush=True)
    return file


def test_a_tracker_is_part_of_the_training_until_the_next_one_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = JobLogs(LossSample())
    first, beside, later = (write_run(tmp_path, [], each) for each in ("a", "b", "c"))
    expected = [str(tmp_path / "out"), str(tmp_path / "wandb/run-a")]
    with first.open("ab"), beside.open("ab"), table(tmp_path / "out"):
        assert find(logs) == [expected]
    assert [logs.folder_of(each) for each in expected] == [expected[0], str(first.parent)]
    with later.open("ab"):
        assert find(logs) == [expected, [str(tmp_path / "wandb/run-c")]]


def test_a_table_in_the_working_directory_is_no_training_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = JobLogs(LossSample())
    with table(tmp_path):
        assert find(logs) == [[str(tmp_path)]]
    with table(tmp_path / "one"):
        assert find(logs) == [[str(tmp_path), str(tmp_path / "one")]]
    with table(tmp_path / "two"):
        assert find(logs)[1:] == [[str(tmp_path / "two")]]
