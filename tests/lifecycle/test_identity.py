"""Two jobs are never one run, and a resume is an attempt. Each case is real processes."""

import json
import os
import re
import sys

import pytest

from support.exporter import TRAINMON, trainmon, wait_for
from support.pushes import api
from support.runs import states, wait_states
from support.scripts import python, script, torchrun
from trainmon.client.identity import default_name

JOB = """
import argparse, trainmon
parser = argparse.ArgumentParser()
for name, default in dict(lr=0.1, first=1, name="", then="").items():
    parser.add_argument(f"--{name}", default=default, type=type(default))
args = parser.parse_args()
run = trainmon.init(args.name, config={"lr": args.lr})
for step in range(args.first, args.first + 10):
    run.log({"loss": 1 / step, "eval_loss": args.lr, "tokens_seen": 100 * step}, step)
while "wait" in args.then and input():
    run.log({"loss": 0.05}, step + 1)
if "crash" in args.then:
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""
RUN = [*TRAINMON, "run"]


@pytest.mark.parametrize("under", [(), RUN], ids=["bare", "wrapped"])
@pytest.mark.parametrize("second_lr", [0.1, 0.2], ids=["one command", "a sweep"])
def test_two_live_jobs_in_one_slurm_job_keep_their_own_ends(watching, start, under, second_lr):
    exporter, slurm = watching(), os.environ | {"SLURM_JOB_ID": "777"}
    first = start(JOB, "--lr", 0.1, "--then", "wait,crash", under=under, env=slurm)
    exporter.wait_value(10, "training_step")
    second = start(None, "--lr", second_lr, "--then", "wait,crash", under=under, env=slurm)
    wait_for(lambda: [each.value for each in exporter.samples("training_step")] == [10, 10])
    names = sorted(states(exporter), key=lambda name: ("~" not in name, name))
    assert re.fullmatch(r"train-lr=0\.1-\w{6}-777" + ("~1" if second_lr == 0.1 else ""), names[0])
    first.stdin.write(b"more\n")
    first.stdin.flush()
    exporter.wait_value(11, "training_step", run=names[0])
    first.communicate(b"\n")
    assert "failed" in states(exporter).values()
    second.communicate(b"\n")
    assert [api(exporter, "run", name=name)["cause"] for name in states(exporter)] == ["cuda_oom"] * 2


def test_each_unnamed_init_of_a_process_is_a_run(exporter, tmp_path):
    text = """
        import contextlib, trainmon
        for trial in (1, 2, 3):
            with contextlib.suppress(ZeroDivisionError), trainmon.init(config={"trial": trial}) as run:
                run.log({"loss": 1 / (trial - 1)})
    """
    python(script(tmp_path, text))
    runs = [api(exporter, "run", name=name) for name in sorted(states(exporter))]
    assert [(run["name"][12:], run["config"]["trial"], run["state"], run["attempt"]) for run in runs] == [
        ("", 1, "failed", 1),
        ("-2", 2, "finished", 1),
        ("-3", 3, "finished", 1),
    ]


@pytest.mark.parametrize("job", [JOB, "print('step 1')"], ids=["pushing", "printing"])
def test_the_same_command_twice_is_two_runs_and_two_messages(watching, bots, tmp_path, job):
    exporter = watching()
    for _ in range(2):
        trainmon("run", sys.executable, script(tmp_path, job), "--lr", "3e-3")
    (name,) = (each for each in states(exporter) if "~" not in each)
    assert name.startswith("train-lr=3e-3-") and states(exporter) == {
        name: "finished",
        f"{name}~1": "finished",
    }
    exporter.stop()
    # The two ends share a message if they come close together. Either way, each is named once in a title.
    assert sum(text.partition("\n")[0].count(name) for text in bots.texts["wecom"]) == 2


@pytest.mark.parametrize("keep_ended", [3600, 0.1])
def test_a_fresh_start_keeps_the_earlier_result_whole(serve, monkeypatch, tmp_path, keep_ended):
    exporter, path = serve("--keep-ended", keep_ended), script(tmp_path, JOB)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    python(path, "--name", "baseline", "--lr", 0.001)
    notes = json.dumps({"tags": ["best"], "description": "keep"}).encode()
    assert exporter.request("/api/run/notes?name=baseline", notes, "PUT")[0] == 200
    exporter.kill()
    exporter.start()
    python(path, "--name", "baseline", "--lr", 0.1)
    exporter.kill()
    exporter.start()
    for name, lr, tags in (("baseline~1", 0.001, ["best"]), ("baseline", 0.1, [])):
        run = api(exporter, "run", name=name)
        assert (run["state"], run["attempt"], run["config"], run["tags"]) == ("finished", 1, {"lr": lr}, tags)
        assert run["summary"]["best_eval_loss"]["value"] == lr
        assert api(exporter, "run/points", name=name, tag="eval_loss")["values"] == [lr] * 10


@pytest.mark.parametrize("first_end", ["finish", "crash", "kill"])
@pytest.mark.parametrize("under", [(), RUN], ids=["bare", "wrapped"])
def test_a_resume_is_an_attempt_and_its_counts_are_right(exporter, start, first_end, under):
    first = start(JOB, "--name", "r", "--then", f"wait,{first_end}", "--lr", 0.01)
    exporter.wait_value(1000, "training_tokens_total")
    first.kill() if first_end == "kill" else first.communicate(b"\n")
    first.wait()
    start(None, "--name", "r", "--first", 8, under=under).wait(60)
    wait_states(exporter, {"r": "finished"})
    run = api(exporter, "run", name="r")
    assert (run["attempt"], run["metrics"]["tokens_total"], run["metrics"]["best_eval_loss"]) == (
        2,
        1900,
        0.01,
    )
    assert api(exporter, "run/points", name="r", tag="loss")["steps"] == [*range(1, 11), *range(8, 18)]


def test_the_trials_of_a_wrapped_shell_sweep_are_runs_of_their_own(exporter, tmp_path):
    job = f"{sys.executable} {script(tmp_path, JOB)}"
    trainmon("run", "sh", script(tmp_path, f"{job} --lr 1 --then crash\n{job} --lr 2", "sweep.sh"))
    assert {name[:10]: state for name, state in states(exporter).items()} == {
        "train-lr=1": "failed",
        "train-lr=2": "finished",
    }


def test_all_ranks_of_a_second_launch_join_the_second_run(exporter, tmp_path):
    for _ in range(2):
        assert trainmon("run", *torchrun(script(tmp_path, JOB), "--name", "r")).returncode == 0
    assert states(exporter) == {"r": "finished", "r~1": "finished"}
    assert [api(exporter, "run", name=name)["ranks"] for name in ("r", "r~1")] == [2, 2]


def test_a_default_name_shows_what_a_sweep_varies_and_no_secret(monkeypatch):
    def name(command):
        return default_name("train", command.split(), "launch").rpartition("-")[0]

    assert name("--epochs 3 --data /d/x --learning_rate 3e-4") == "train-epochs=3-lr=3e-4"
    assert (
        name("--seed 1 --a 1 --b 2 --c 3 --model_name_or_path Qwen/Qwen3-8B")
        == "train-seed=1-c=3-model=Qwen3-8B"
    )
    assert name("optim.lr=0.1 --config cfg/lora.yaml") == "train-lr=0.1-config=lora"
    assert name("--password 1234 --key s3cret --master_port 29500 --local_rank=1") == "train"
    monkeypatch.setenv("SLURM_JOB_ID", "777")
    nodes = {default_name("train", f"--node_rank {node} --data a".split(), node) for node in (0, 1)}
    assert len(nodes | {default_name("train", ["--data", "b"], 0)}) == 2
    assert default_name("train", [], 0) == "train-777"
