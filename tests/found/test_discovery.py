"""Jobs are started first, and the exporter then finds them by their GPUs."""

import os
import re
import shlex
import shutil
import time

import psutil
import pytest

from support.exporter import TRAINMON, trainmon, wait_for
from support.pushes import api
from support.scripts import needs_new_kernel, script, torchrun

NOHUP = "nohup python train.py --lr 0.1 >> nohup.out 2>&1 &"
TRAINER = """
    import torch
    from orders import obey
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}

    class Orders(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = obey(state.global_step, at=510) == "finish"

    data = [{"x": x, "labels": x.sum()} for x in torch.randn(80, 4)]
    Trainer(Model(4, 1), TrainingArguments("out", max_steps=10**5), train_dataset=data, callbacks=[Orders()]).train()
"""
LIGHTNING = """
    import lightning, torch
    from orders import obey

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, x):
            self.trainer.should_stop = obey(self.global_step, at=210) == "finish"
            self.log("train_loss", loss := (self.layer(x)[:, 0] - x.sum(1)).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    lightning.Trainer(max_epochs=1000).fit(Model(), torch.utils.data.DataLoader(torch.randn(800, 4), 8))
"""
RANKS = """
    import itertools, torch, torch.distributed as group
    from orders import obey
    group.init_process_group("gloo")
    for step in itertools.count(1):
        if group.get_rank() or step <= 20:
            obey(step)
        group.all_reduce(torch.ones(1))
        if not group.get_rank():
            print(f"step {step} loss {1 + 2 / step**0.3:.4f}", flush=True)
"""


@needs_new_kernel
@pytest.mark.parametrize(
    ("line", "order", "state", "cause", "title"),
    [
        (NOHUP, "finish", "finished", None, "Training finished"),
        (NOHUP, "kill", "failed", "host_oom", "Training failed"),
        ("python train.py --lr 0.1 2>&1 | tee anything", "crash", "failed", "cuda_oom", "Training failed"),
        (
            "python train.py --lr 0.1 > a.txt 2> b.txt; echo done",
            "crash",
            "failed",
            "cuda_oom",
            "Training failed",
        ),
    ],
)
def test_a_job_is_found_with_its_past_and_its_end_is_told(host, line, order, state, cause, title):
    host.start(line)
    exporter = host.serve()
    run = host.until(lambda run: run["step"] and run["name"].startswith("train-lr=0.1-"))
    exporter.wait_value(1, "training_run_gpu_info", run=run["name"])
    details = api(exporter, "run", name=run["name"])
    assert (details["config"]["lr"], details["user"]) == ("0.1", psutil.Process().username())
    assert api(exporter, "run/points", name=run["name"], tag=run["roles"]["loss"])["steps"][0] == 1
    host.order(order)
    over = host.until(lambda run: run["ended"])
    assert (over["id"], over["state"], over["cause"]) == (run["id"], state, cause)
    assert host.titles() == [f"{title} · {run['name']}"]


@pytest.mark.parametrize("lasts", [False, True])
def test_trouble_from_before_is_shown_and_sent_only_if_it_lasts(host, lasts):
    host.start(NOHUP.replace("--lr", "--early-nan --lr"))
    if lasts:
        host.order("nan")
        wait_for(lambda: (host.directory / "nohup.out").read_text().endswith("nan\n"))
    exporter = host.serve()
    first = host.until(lambda run: run["step"] and run["name"].startswith("train-"))
    run = host.until(lambda run: run["step"] > first["step"] + 5)
    assert [each["active"] for each in run["findings"]] == [False, True][: 1 + lasts]
    exporter.wait_value(int(lasts), "training_finding_active", kind="non_finite")
    assert host.titles() == [f"The loss is NaN or infinite · {run['name']}"] * lasts


@pytest.mark.parametrize("works", [False, True])
def test_a_job_that_has_long_been_silent_hangs_unless_its_gpu_works(host, works):
    host.start(NOHUP)
    host.order("rest")
    time.sleep(0.3)
    os.utime(host.directory / "nohup.out", (time.time() - 3600,) * 2)
    host.card.set(0, utilization=50 * works, memory_utilization=20 * works)
    host.serve()
    host.until(
        lambda run: run["name"].startswith("train-") and run["state"] == ("running" if works else "stalled")
    )
    time.sleep(1)
    assert [title.split(" ·")[0] for title in host.titles()] == ["Training has stalled"] * (not works)
    assert works or re.search("(?s)no progress for 60 min.*The GPUs are idle", host.bots.texts["wecom"][0])


@needs_new_kernel
def test_the_ranks_of_torchrun_are_one_run(host):
    command = shlex.join(torchrun(script(host.directory, RANKS, "ranks.py")))
    host.start(f"{command} > ranks.log 2>&1", ranks=2)
    host.serve()
    host.until(lambda run: run["step"] and run["name"].startswith("ranks-"))
    host.order("crash")
    assert host.until(lambda run: run["ended"])["cause"] == "cuda_oom"


@needs_new_kernel
@pytest.mark.parametrize(
    ("text", "line", "order", "state"),
    [
        (TRAINER, "nohup python job.py > nohup.out 2>&1 &", "kill", "failed"),
        (LIGHTNING, "python job.py", "finish", "finished"),
    ],
    ids=["Trainer", "Lightning with no output file"],
)
def test_frameworks_at_their_defaults(host, text, line, order, state):
    script(host.directory, text, "job.py")
    host.start(line)
    host.serve()
    run = host.until(lambda run: "loss" in run["metrics"] and run["name"].startswith("job-"))
    host.order(order)
    assert host.until(lambda run: run["ended"])["state"] == state
    assert host.titles() == [f"Training {state} · {run['name']}"]


def test_a_job_that_is_found_twice_is_one_run(host, monkeypatch):
    (logs := host.directory / "logs").mkdir()
    exporter = host.serve("--logdir", logs)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    host.start("python train.py > logs/listed.log", "listed")
    host.start("python train.py --client > pushed.txt", "pushed")
    host.start(f"{shlex.join(TRAINMON)} run --name wrapped python train.py > wrapped.txt", "wrapped")
    host.start("python train.py > last.txt", "last")
    wait_for(lambda: any(name.startswith("train-") for name in host.runs()))
    wait_for(lambda: api(exporter, "run", name="pushed")["logs"])
    assert sorted(name.split("-")[0] for name in host.runs()) == ["listed", "pushed", "train", "wrapped"]
    assert "train.py" in api(exporter, "run", name="listed")["config"]["command"]


def test_what_does_not_train_or_is_not_ours_is_only_a_holder(host):
    script(
        host.directory,
        "import itertools, orders\nfor n in itertools.count(): orders.obey(n); print('GET / 200', flush=True)",
        "server.py",
    )
    shutil.copy(host.directory / "train.py", host.directory / "ipykernel_launcher.py")
    host.start("python server.py > server.log", "server")
    host.start("python ipykernel_launcher.py > kernel.log", "kernel")
    host.start("python train.py > own.log")
    off, exporter = host.serve("--no-discover"), host.serve()
    assert host.until()["name"].startswith("train-")
    assert sum(each.value for each in exporter.samples("trainmon_gpu_processes")) == 3
    off.wait_value(1, "trainmon_source_up", source="jobs")
    assert api(off, "status")["runs"] == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_even_root_reads_no_other_users_job(host):
    (log := host.directory / "theirs.log").write_text(
        "".join(f"step {n} loss {9 / n:.3f}\n" for n in range(1, 30))
    )
    with (
        log.open("a") as output,
        psutil.Popen(["/usr/bin/perl", "-e", "sleep 100"], stdout=output, user=65534) as theirs,
    ):
        try:
            host.card.set(
                0,
                processes=[
                    (theirs.pid, 2**30),
                    (host.start("python train.py > own.log", gpu=False)[0], 2**30),
                ],
            )
            exporter = host.serve()
            assert host.until()["name"].startswith("train-") and "sleep" not in str(api(exporter, "overview"))
            refused = trainmon("watch", theirs.pid)
        finally:
            theirs.kill()
    assert refused.returncode == 2 and "another user's" in refused.stderr


@needs_new_kernel
def test_it_outlasts_a_restart_and_the_next_job_in_the_file_is_another_run(host):
    host.start(NOHUP)
    exporter = host.serve()
    first = host.until(lambda run: run["step"] and run["name"].startswith("train-"))
    exporter.stop()
    exporter.start()
    host.until(lambda run: run["id"] == first["id"] and (run["step"] or 0) > first["step"] + 60)
    host.order("finish")
    host.until(lambda run: run["state"] == "finished")
    host.start(NOHUP.replace("0.1", "0.2"), "next")
    wait_for(lambda: any("lr=0.2" in name for name in host.runs()))
    assert {name[:12]: run["state"] for name, run in host.runs().items()} == {
        "train-lr=0.1": "finished",
        "train-lr=0.2": "running",
    }


@needs_new_kernel
def test_a_table_under_logdir_gets_its_process_and_the_cause_from_elsewhere(host):
    table = """
        import itertools, orders
        with open("logs/exp/metrics.csv", "w", buffering=1) as table:
            print("step,loss", file=table)
            for step in itertools.count(1):
                orders.obey(step)
                print(f"{step},{1 + 2 / step**0.3:.4f}", file=table)
    """
    script(host.directory, table, "table.py")
    (host.directory / "logs/exp").mkdir(parents=True)
    host.start("python table.py 2> errors.txt", gpu=False)
    exporter = host.serve("--logdir", host.directory / "logs")
    wait_for(lambda: exporter.samples("training_run_info", user=psutil.Process().username()))
    host.order("crash")
    run = host.until(lambda run: run["ended"])
    assert (run["name"], run["cause"]) == ("exp", "cuda_oom")


def test_in_a_container_the_holder_comes_with_a_hint(host):
    host.start(NOHUP)
    exporter = host.serve("--own-container=1")
    exporter.wait_value(1, "trainmon_gpu_processes")
    assert "`trainmon watch PID`" in trainmon("gpus", "--url", exporter.url).stdout and not host.runs()
