"""Hugging Face's real Trainer, at its default settings but for its size, seen through its files or its callback."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from urllib.request import urlopen

import pytest

from support.events import EventFile
from support.exporter import TRAINMON, free_port, trainmon, wait_for
from support.pushes import api
from support.runs import messages, states, wait_states
from support.scripts import script
from support.watch import Watch

FAILING = Path(__file__).parents[1] / "data/failing"
TRAINER = """
import gc, os, sys
# These two lines save a third of the time that importing takes.
gc.disable()
sys.modules.update(datasets=None, peft=None)
import torch, transformers
from transformers import Trainer, TrainerCallback, TrainingArguments
gc.freeze(); gc.enable()

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).pow(2).mean()}

class Script(TrainerCallback):
    def __init__(self, **at_step):
        self.at_step = at_step
    def on_step_end(self, args, state, control, model, **_):
        self.at_step.get(f"step{state.global_step}", lambda model: None)(model)

def train(output_dir, *callbacks, kind=Trainer, resume=False, **settings):
    torch.manual_seed(0)
    rows = [{"x": x, "labels": x.sum()} for x in torch.randn(64, 4)]
    settings = {"max_steps": 60, "logging_steps": 2, "save_steps": 20, "learning_rate": 0.05, "use_cpu": True} | settings
    arguments = TrainingArguments(output_dir, **settings)
    kind(Model(4, 1), arguments, train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks)).train(resume)

def spoil(model):
    model.weight.data.fill_(float("nan"))

def pause(model):
    input()
"""
CALLBACK = "from trainmon.hf import TrainmonCallback\n"
# Each line of input runs the rest of the script in a new process, which need not import again.
LAUNCHES = """
while (launch := input()) and os.fork():
    os.wait()
    open(launch, "w").close()
"""
RUN = [*TRAINMON, "run"]


def go_on(job, line=""):
    job.stdin.write(f"{line}\n".encode())
    job.stdin.flush()


@pytest.mark.parametrize(
    "arguments", [["--output_dir", "out/sft"], []], ids=["named in the command", "in the code"]
)
def test_the_wrapper_claims_the_checkpoints_and_reads_them_before_it_reports(
    watching, bots, start, tmp_path, arguments
):
    exporter = watching("--logdir", tmp_path / "out", "--interval", 30 if arguments else 0.1)
    job = start(TRAINER + "train('out/sft', Script(step45=spoil))", *arguments, under=[*RUN, "--name", "r"])
    assert job.wait(120) == 0
    run = api(exporter, "run", name="r")
    assert (states(exporter), run["step"], run["health"]) == ({"r": "finished"}, 60, "critical")
    sent = messages(exporter, bots)
    assert re.search(
        "The loss is nan at step 4|exactly 0 since step 4",
        sent["Training finished, but with a problem: NaN or Inf · r"],
    )


def test_the_wrapper_alone_reads_the_checkpoints_too(bots, start):
    env = os.environ | bots.env("wecom")
    start(TRAINER + "train('out/sft')", under=[*RUN, "--name", "r"], env=env).wait(120)
    (text,) = bots.texts["wecom"]
    assert "Training finished · r" in text and "Step 60. Loss " in text


def test_output_directories_that_end_alike_are_two_runs_and_a_kill_in_the_last_save_fails(watching, start):
    exporter = watching()
    text = """
class Killed(Trainer):
    def save_model(self, *_, **__):
        input()
train(sys.argv[1], TrainmonCallback(), kind=Killed if "qwen" in sys.argv[1] else Trainer, save_steps=60)
"""
    job = start(TRAINER + CALLBACK + text, "saves/qwen/lora/sft")
    wait_for(lambda: exporter.value("training_step") == 60, timeout=120)
    start(None, "saves/llama/lora/sft").wait(120)
    assert states(exporter) == {"sft": "running", "llama/lora/sft": "finished"}
    job.send_signal(signal.SIGKILL)
    job.wait()
    wait_states(exporter, {"sft": "failed", "llama/lora/sft": "finished"})


def test_rotating_checkpoints_are_one_run_that_survives_its_directory_and_a_fresh_start(
    watching, bots, start, tmp_path
):
    exporter = watching("--logdir", tmp_path / "out")
    text = """
often = dict(save_total_limit=1, eval_strategy="steps", eval_steps=20)
train("out/sft", Script(step21=pause, step41=lambda model: (pause(model), model.weight.data.add_(9))), **often)
input()
train("out/sft", learning_rate=0.001, **often)
"""
    job = start(TRAINER + text)
    wait_for(lambda: exporter.value("training_step") == 20, timeout=120)
    notes = json.dumps({"tags": ["mine"], "description": "keep"}).encode()
    assert exporter.request("/api/run/notes?name=sft", notes, "PUT")[0] == 200
    go_on(job)
    exporter.wait_value(40, "training_step")
    (tmp_path / "out/sft").rename(tmp_path / "away")
    wait_states(exporter, {})
    shutil.copytree(tmp_path / "away", tmp_path / "out/sft", copy_function=shutil.copy)
    wait_states(exporter, {"sft": "running"})
    go_on(job)
    wait_states(exporter, {"sft": "finished"})
    assert api(exporter, "run/points", name="sft", tag="train/loss")["steps"] == list(range(2, 61, 2))

    def result(name):
        run = api(exporter, "run", name=name)
        kinds = [each["kind"] for each in run["findings"]]
        return run["attempt"], run["step"], run["summary"]["best_eval_loss"], run["tags"], kinds

    first = result("sft")
    assert (first[:2], first[2]["step"], first[3], bool(first[4])) == ((1, 60), 40, ["mine"], True)
    shutil.rmtree(tmp_path / "out/sft")
    job.communicate(b"\n")
    wait_states(exporter, {"sft": "finished", "sft~1": "finished"})
    exporter.stop()
    exporter.start()
    wait_states(exporter, {"sft": "finished", "sft~1": "finished"})
    assert (result("sft~1"), result("sft")[3]) == (first, [])


def test_a_crash_in_the_save_after_training_fails_the_run_and_a_rerun_at_the_total_is_an_attempt(
    watching, start, tmp_path
):
    exporter = watching()
    text = """
train("sft", TrainmonCallback(), resume=launch != "first")
if launch == "crashing":
    raise OSError(28, "No space left on device")
"""
    job, results = start(TRAINER + LAUNCHES + CALLBACK + text), []
    for launch in ("first", "resumed", "crashing"):
        go_on(job, launch)
        wait_for((tmp_path / launch).exists, timeout=120)
        run = api(exporter, "run", name="sft")
        results.append(
            (len(states(exporter)), run["state"], run["cause"], run["step"] >= 60, "loss" in run["metrics"])
        )
    assert results[:2] == [(1, "finished", None, True, True)] * 2
    assert results[2][:3] == (1, "failed", "disk_full")


def test_a_nan_that_only_the_last_gradient_shows_is_no_plain_success(bots, start):
    text = "train('out/sft', Script(step5=spoil), max_steps=600, logging_steps=500, save_steps=500)"
    start(TRAINER + text, under=[*RUN, "--name", "r"], env=os.environ | bots.env("wecom")).wait(120)
    (text,) = bots.about("finished")
    assert (
        "but with a problem" in text and "gradient norm, at step 500, is nan" in text and "Step 600." in text
    )


@pytest.mark.parametrize("between", [";", "&"], ids=["in turn", "at once"])
def test_each_training_of_one_command_is_a_run(watching, bots, tmp_path, between):
    exporter = watching("--logdir", tmp_path / "out")
    text = """
        import sys, time
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
        writer = EventFileWriter("out/" + sys.argv[1])
        for step in range(20):
            loss = {"tag": "loss", "simple_value": float(sys.argv[1])}
            writer.add_event(Event(step=step, wall_time=time.time(), summary={"value": [loss]}))
            writer.flush()
            time.sleep(0.1)
    """
    job = f"{sys.executable} {script(tmp_path, text)}"
    trainmon("run", "--name", "r", "sh", "-c", f"{job} nan {between} {job} 2; wait", cwd=tmp_path)
    runs = [api(exporter, "run", name=name) for name in states(exporter)]
    assert sorted((run["health"], run["metrics"]["loss"], run["step"]) for run in runs) == [
        ("critical", "NaN", 19),
        ("ok", 2, 19),
    ]


def test_a_default_trainer_shows_its_loss_and_time_left_and_its_nan_is_told_while_it_runs(
    bots, start, tmp_path
):
    port = free_port()
    text = """
import time
slow = {f"step{step}": lambda _: time.sleep(0.005) for step in range(900)}
def wait(*_, **__): input()
train("out/sft", Script(**slow, step900=wait, step901=spoil, step1600=wait),
      max_steps=2000, logging_steps=500, save_steps=500)
"""
    under = [*RUN, "--name", "r", "--listen", f"127.0.0.1:{port}", "--interval", "0.2"]
    job = start(TRAINER + text, under=under, env=os.environ | bots.env("wecom"))

    def metrics():
        with contextlib.suppress(OSError):
            return json.load(urlopen(f"http://127.0.0.1:{port}/api/run?name=r"))["metrics"]

    found = wait_for(
        lambda: (each := metrics()) and each.keys() >= {"loss", "eta_seconds"} and each, timeout=90
    )
    assert (found["planned_steps"], 500 <= found["step"] <= 900) == (2000, True)
    go_on(job)
    (message,) = wait_for(lambda: bots.about("NaN or infinite"), timeout=60)
    assert ("http" in message, job.poll()) == (False, None)


def test_early_stopping_is_a_finish(watching, bots, start, tmp_path):
    exporter = watching("--logdir", tmp_path / "out")
    text = """
stop = transformers.EarlyStoppingCallback(1, early_stopping_threshold=1e9)
train("out/sft", stop, Script(step21=pause), max_steps=1000, eval_strategy="steps", eval_steps=20, load_best_model_at_end=True)
"""
    job = start(TRAINER + text)
    wait_for(lambda: exporter.value("training_step") == 20, timeout=120)
    job.communicate(b"\n")
    wait_states(exporter, {"sft": "finished"})
    assert "It stopped at step 40 of 1,000." in messages(exporter, bots)["Training finished · sft"]


def test_a_stale_trainer_state_beside_a_finished_log_is_no_stall(tmp_path):
    for path in shutil.copytree(FAILING / "swift-finished", tmp_path / "swift").iterdir():
        os.utime(path, (time.time() - 86_400,) * 2)
    (run,) = json.loads(trainmon("inspect", tmp_path, "--json").stdout)["runs"]
    assert (run["state"], run["step"], run["metrics"]["planned_steps"], run["findings"]) == (
        "finished",
        58,
        58,
        [],
    )


def trainer_log(path, losses):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for step, loss in losses:
            print(
                json.dumps(
                    {
                        "current_steps": step,
                        "total_steps": 99,
                        "loss": loss,
                        "elapsed_time": f"0:00:{step:02}",
                    }
                ),
                file=file,
            )


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2], ids=["cp -r", "cp -a"])
def test_copied_runs_raise_nothing_and_the_original_still_does(watching, bots, tmp_path, copy):
    logs, old = tmp_path / "logs", tmp_path / "old"
    exporter = watching("--logdir", logs, "--stall-after", 0.3)
    trainer_log(old / "abandoned/trainer_log.jsonl", [(1, 2.0), (2, 1.9)])
    (old / "abandoned/train.log").write_text("Traceback (most recent call last):\nValueError: no\n")
    trainer_log(old / "nan/trainer_log.jsonl", [(1, 2.0), (2, float("nan"))])
    (old / "done").mkdir()
    state = {"global_step": 2, "max_steps": 2, "log_history": [{"step": 2, "loss": 1.0}]}
    (old / "done/trainer_state.json").write_text(json.dumps(state))
    events = EventFile(logs / "live", time.time()).text("args", '{"max_steps": 99}', time.time())
    for step in (1, 2, 3):
        events.log(step, time.time(), {"train/loss": 1 / step})
    exporter.wait_value(3, "training_step")
    shutil.copytree(logs / "live", old / "backup", copy_function=copy)
    shutil.copytree(old, tmp_path / "copy", copy_function=copy).rename(logs / "old")
    wait_for(
        lambda: (
            sorted(each for each in states(exporter).values() if each in ("running", "stalled"))
            == ["stalled"]
            and len(states(exporter)) == 5
        )
    )
    assert [*messages(exporter, bots)] == ["Training has stalled · live"]


@pytest.mark.parametrize("steps", [3, 3000])
def test_a_copy_is_known_though_the_original_was_first_seen_with_no_points(tmp_path, steps):
    watch, events = Watch(tmp_path), EventFile(tmp_path / "live", time.time())
    watch.poll()
    events.text("args", '{"max_steps": 9999}', time.time())
    watch.poll()
    for step in range(1, steps + 1):
        events.log(step, time.time(), {"train/loss": 1 / step, "lr": 0.1, "accuracy": 0.5})
        if step in (1, steps):
            watch.poll()
    shutil.copytree(tmp_path / "live", tmp_path / "backup")
    watch.poll()
    watch.wait(3600)
    assert {name: run["state"] for name, run in watch.runs.items()} == {"live": "stalled", "backup": "ended"}


def test_an_old_console_log_has_ended_and_a_printed_step_is_a_point(serve, tmp_path):
    (old := tmp_path / "slurm-1.out").write_text("step 1\nstep 2\n")
    os.utime(old, (time.time() - 30 * 86_400,) * 2)
    lines = [
        {"loss": "1.5", "global_step/max_steps": "10/58"},
        {"loss": 1.25, "global_step/max_steps": "20/58"},
    ]
    (tmp_path / "slurm-2.out").write_text("".join(f"Train: 1%|\r{line}\n" for line in lines))
    exporter = serve("--log", tmp_path / "*.out")
    wait_states(exporter, {"slurm-1": "ended", "slurm-2": "running"})
    metrics = api(exporter, "run", name="slurm-2")["metrics"]
    assert (metrics["step"], metrics["planned_steps"], metrics["loss"]) == (20, 58, 1.25)
    assert api(exporter, "run/points", name="slurm-2", tag="train/loss")["values"] == [1.5, 1.25]
