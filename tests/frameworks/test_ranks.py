"""Two real gloo ranks under torchrun."""

import json
import subprocess

import pytest

from support.exporter import TRAINMON, wait_for
from support.scripts import script, torchrun

GUARDED = """
    import json, torch, torch.distributed as dist, trainmon
    dist.init_process_group("gloo")
    rank, events = dist.get_rank(), []

    def train(guarded):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).double())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        torch.manual_seed(rank)
        need = lambda: 50 if rank == 0 or not guarded else 96 if step > 20 else 80 + 12 / guard.pieces
        save = lambda: events.append(["save", step])
        guard = trainmon.MemoryGuard(model, save=save, memory=lambda: trainmon.Memory(need(), 100))
        for step in range(1, 31):
            batch, before = torch.randn(3 + 5 * rank, 4).double(), guard.pieces
            for piece, share in guard.split(batch):
                ((model(piece) - 1).square().mean() * share).backward()
            optimizer.step()
            optimizer.zero_grad()
            if guarded:
                trainmon.log({"loss": 1 / step}, step, samples=len(batch))
            guard.step()
            if guard.pieces != before:
                events.append(["cut", step])
        return model.module.weight

    trainmon.init(total_steps=30)
    same = torch.allclose(train(True), train(False), rtol=0, atol=1e-12)
    open(f"rank{rank}.json", "w").write(json.dumps([same, events]))
    dist.destroy_process_group()
"""
SLEEPER = """
    import os, time, torch, torch.distributed as dist, trainmon
    dist.init_process_group("gloo")
    run, first = trainmon.init("ranks", total_steps=150), not os.path.exists("slept")

    def load_batch():
        open("slept", "w").close()
        time.sleep(1000)

    for step in range(1, 151):
        if first and step == 100 and dist.get_rank() == 1:
            load_batch()
        time.sleep(0.02)
        dist.all_reduce(torch.ones(1))
        run.log({"loss": 1 / step}, step, samples=8 * (1 + dist.get_rank()))
    run.finish()
    dist.destroy_process_group()
"""


def test_one_rank_under_pressure_cuts_and_saves_both_on_the_same_step(exporter, tmp_path):
    done = subprocess.run(
        torchrun(script(tmp_path, GUARDED)), cwd=tmp_path, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    for rank in (0, 1):
        same, events = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert (same, events) == (True, [["cut", 5], ["save", 25], ["cut", 30]])
    totals = exporter.samples("training_samples_total")
    assert (len({each.labels["run"] for each in totals}), sum(each.value for each in totals)) == (1, 30 * 11)
    assert exporter.value("training_run_state", state="finished") == 1


def test_a_sleeping_rank_is_named_and_the_job_restarted(serve, monkeypatch, tmp_path):
    exporter = serve("--stall-after", 6)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    command = [*TRAINMON, "run", "--restarts", "1", "--", *torchrun(script(tmp_path, SLEEPER))]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as wrapper:
        try:
            wait_for(lambda: (tmp_path / "slept").exists(), timeout=120)
            exporter.wait_value(99, "training_step", rank="1")
            exporter.wait_value(99, "training_step", rank="0")
            samples = sum(each.value for each in exporter.samples("training_samples_per_second"))
            assert samples == pytest.approx(
                24 * exporter.value("training_steps_per_second", rank="0"), rel=0.2
            )
            errors = wrapper.communicate(timeout=180)[1]
        finally:
            wrapper.terminate()
    assert wrapper.returncode == 0, errors
    run = json.loads(exporter.request("/api/run?name=ranks")[1])
    (stall,) = [each for each in run["findings"] if each["kind"] != "slowdown"]
    assert "Suspect: rank 1, which is not in the collective, at train.py:8 in load_batch" in stall["message"]
    assert (
        "rank 1:\n  load_batch (train.py:8)" in stall["evidence"] or "py-spy: Permission" in stall["evidence"]
    )
    assert stall["action"] == "trainmon has ended the job, since it hung. Restarting the job (1 of 1)."
    assert (run["attempt"], run["state"]) == (2, "finished")
    assert run["metrics"]["samples_total"] == 24 * (99 + 150)
    assert {each.labels["run"] for each in exporter.samples("training_run_state")} == {"ranks"}
