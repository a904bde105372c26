"""Directories made by the real writers, with the answers of TensorBoard's and VisualDL's own readers."""

import json
import shutil
from pathlib import Path

import pytest

from support.exporter import trainmon
from support.watch import Watch

SAMPLES = Path(__file__).parents[1] / "data/event-logs"

# The run's name, state and step, and the tags that give its loss and eval loss.
RUNS = {
    "crash_resume": ("crash_resume", "ended", 120, "train/loss", "val/loss"),
    "hf_trainer": ("hf_trainer", "finished", 60, "train/loss", "eval/loss"),
    "keras": ("keras", "ended", 50, "train/batch_loss", "validation/epoch_loss"),
    "lightning": ("lightning_logs/version_0", "ended", 74, "train_loss_step", "val_loss"),
    "llamafactory_sft": ("llamafactory_sft", "finished", 60, "train/loss", "eval/loss"),
    "tf1_metadata_once": ("tf1_metadata_once", "ended", 2000, "total_loss", None),
    "torch_basic": ("torch_basic", "ended", 64, "Loss/train", "Loss/val"),
    "two_writers": ("two_writers", "ended", 80, "loss", None),
    "visualdl_mnist": ("log/mnist", "ended", 89, "train/batch_loss", "eval/epoch_loss"),
}


@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.iterdir()))
def test_inspect_matches_the_writers_own_reader(sample):
    result = trainmon("inspect", SAMPLES / sample, "--json", "--stall-after", "1")
    (run,) = json.loads(result.stdout)["runs"]
    expected = json.loads((SAMPLES / sample / "expected.json").read_text())["runs"]
    found = {(each["dir"], each["tag"]): each for each in run["scalars"]}
    assert {key: (each["count"], each["last_step"], each["last_value"]) for key, each in found.items()} == {
        (directory, tag): (each["count"], each["last_step"], each["last_value"])
        for directory, tags in expected.items()
        for tag, each in tags.items()
    }
    roles = run["roles"]
    assert (run["name"], run["state"], run["step"], roles["loss"], roles.get("eval_loss")) == RUNS[sample]
    (loss,) = (each for (at, tag), each in found.items() if roles["loss"] in (tag, f"{at}/{tag}"))
    assert run["metrics"]["loss"] == loss["last_value"]
    assert ("shared_logdir" in [each["kind"] for each in run["findings"]]) == (sample == "two_writers")


def test_the_table_names_every_run():
    lines = trainmon("inspect", SAMPLES).stdout.splitlines()
    assert next(line for line in lines if line.startswith("hf_trainer")).split()[1:6] == [
        "finished",
        "ok",
        "60/60",
        "(100%)",
        "1.343",
    ]
    assert all(any(line.startswith(sample) for line in lines) for sample in RUNS)


@pytest.mark.parametrize("only", ["trainer_log.jsonl", "trainer_state.json"])
def test_a_json_log_alone_gives_what_the_event_files_give(tmp_path, only):
    shutil.copy(SAMPLES / "llamafactory_sft" / only, tmp_path)
    alone, whole = Watch(tmp_path).run, Watch(SAMPLES / "llamafactory_sft").run
    assert alone["state"] == "finished"
    for name in ("step", "planned_steps", "loss", "eval_loss", "learning_rate", "epoch", "tokens_total"):
        assert alone["metrics"][name] == pytest.approx(whole["metrics"][name])


def test_epochs_are_taken_from_the_step_only_where_it_counts_epochs():
    assert Watch(SAMPLES / "keras").run["metrics"]["epoch"] == 4
    assert Watch(SAMPLES / "lightning").run["metrics"]["epoch"] == 2
