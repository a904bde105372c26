"""Real jobs on the CPU, with two gloo ranks. Their waits are sleeps, so a busy machine only lengthens the steps."""

import os
import signal
import subprocess
import sys

import pytest

from support.exporter import free_port, wait_for
from support.pushes import api
from support.scripts import script, torchrun

# Importing is most of a short job's work, so the ranks share it.
FORK = """
import gc, os
gc.disable()
import torch._dynamo
gc.freeze(); gc.enable()
os.environ["RANK"] = os.environ["LOCAL_RANK"] = "0" if os.fork() else "1"
"""
BEGIN = """
import os, sys, time, torch, torch.distributed as dist, trainmon
torch.set_num_threads(1)
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))

def load(seconds):
    while True:
        time.sleep(seconds)
        yield torch.ones(2, 4)

def train(run, steps, data=0.0, work=0.05, first=0):
    for step, batch in zip(range(first, first + steps), run.batches(load(data))):
        time.sleep(work)
        model(batch).sum().backward()
        run.log({"loss": 1.0}, step)
"""
WAITS = """
cases = (("healthy", 0, 0.1), ("loader", 0.07, 0.03), ("data", 0.08 * rank, 0.02), ("host", 0, 0.01 + 0.09 * rank))
for name, data, work in cases:
    with trainmon.init(name, total_steps=9999, config={"num_workers": 0, "case": name}) as run:
        train(run, 55, data, work)
with trainmon.init("later") as run:
    train(run, 40)
    train(run, 70, work=0.01 + 0.09 * (1 - rank), first=40)
"""
HANGS = """
case = sys.argv[1]
run = trainmon.init("r")
train(run, 5, work=0.01)
def skipping():
    time.sleep(999)
if case == "nothing" or (case == "skipped" and rank == 1):
    skipping()
if case == "different" and rank == 1:
    dist.barrier()
dist.all_reduce(torch.ones(3 + (case == "shape") * rank))
time.sleep(999)
"""


def test_a_slow_loader_and_a_slow_rank_each_get_their_own_verdict(serve, monkeypatch, tmp_path):
    exporter = serve("--stall-after", 3)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    subprocess.run(torchrun(script(tmp_path, BEGIN + WAITS)), check=True, timeout=180)
    runs = {name: api(exporter, "run", name=name) for name in ("healthy", "loader", "data", "host", "later")}
    found = {
        name: {each["kind"]: each for each in run["findings"] if each["kind"] in ("data_wait", "straggler")}
        for name, run in runs.items()
    }
    assert {name: [*each] for name, each in found.items()} == {
        "healthy": [], "loader": ["data_wait"], "data": ["straggler"], "host": ["straggler"], "later": ["straggler"],
    }  # fmt: skip
    assert found["loader"]["data_wait"]["advice"][0].startswith("num_workers is 0, and each rank has")
    for name, rank, reason in (
        ("data", 1, "its data"),
        ("host", 1, "on the host"),
        ("later", 0, "on the host"),
    ):
        assert (
            f"wait for rank {rank}" in (message := found[name]["straggler"]["message"]) and reason in message
        )
    summary = runs["loader"]["summary"]
    assert sum(summary["account"].values()) == pytest.approx(summary["duration"], abs=0.1)
    assert summary["account"]["data_wait"] > 0.2 * summary["account"]["training"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (
            "skipped",
            [
                "Rank 1 never called collective",
                "(all_reduce), and is at train.py:",
                "in skipping. Rank 0 waits in it at",
            ],
        ),
        ("shape", ["The shapes differ", "rank 1 has Float[4] at train.py:", "rank 0 has Float[3]"]),
        ("different", ["different operations", "rank 1 has barrier", "rank 0 has all_reduce"]),
        ("nothing", ["No rank is in a collective."]),
    ],
)
def test_the_flight_recorder_says_which_collective_hangs(serve, monkeypatch, tmp_path, case, words):
    exporter = serve("--stall-after", 2)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, script(tmp_path, FORK + BEGIN + HANGS), case]
    job = subprocess.Popen(command, env=os.environ | env, start_new_session=True)

    def said():
        runs = api(exporter, "runs")["runs"]
        return "".join(each["message"] for run in runs for each in run["findings"])

    try:
        wait_for(lambda: all(map(said().__contains__, words)), timeout=90, what=words)
        assert said().startswith("Stopped at step 4")
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait(60)
