"""A real training with a fault put in, and its healthy twin."""

import subprocess
import sys

from support.exporter import wait_for
from support.scripts import python, script

TRAINING = """
    import sys, torch, trainmon
    torch.set_num_threads(1)
    for fault in sys.argv[1:]:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
        optimizer, teacher = torch.optim.Adam(model.parameters(), lr=3e-3), torch.randn(8, 4)
        with trainmon.init(fault) as run:
            for step in range(1, 601):
                inputs = torch.randn(64, 8)
                labels = (inputs @ teacher + torch.randn(64, 4)).argmax(1)
                if step == 400 and fault == "rate":
                    optimizer.param_groups[0]["lr"] = 3.0
                if step == 400 and fault == "nan":
                    inputs[0, 0] = float("nan")
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log({"loss": loss, "lr": optimizer.param_groups[0]["lr"]}, step)
"""
LEAKING = """
    import itertools, sys, time, torch, trainmon
    run, kept = trainmon.init(sys.argv[1]), []
    for step in itertools.count():
        kept = [*(kept if run.name == "leak" else ()), torch.ones(2**18)]
        run.log({"loss": 1 / (1 + step)}, step)
        time.sleep(0.05)
"""


def findings(exporter):
    found = {
        (each.labels["run"], each.labels["kind"])
        for each in exporter.samples("training_findings_total")
        if each.value
    }
    # Other tests share the cores and the disk, so the run may truly slow down or see the disk fill.
    return {each for each in found if each[1] not in ("slowdown", "disk_filling", "plateau")}


def test_each_fault_is_caught_and_its_twin_is_quiet(exporter, tmp_path):
    done = python(script(tmp_path, TRAINING), "healthy", "rate", "nan")
    assert done.returncode == 0, done.stderr
    assert findings(exporter) - {("rate", "spike")} == {("rate", "divergence"), ("nan", "non_finite")}


def test_a_leak_is_caught_and_its_twin_is_quiet(serve, monkeypatch, tmp_path):
    exporter, path = serve("--stall-after", 3), script(tmp_path, LEAKING)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    twins = [subprocess.Popen([sys.executable, path, name]) for name in ("leak", "no leak")]
    try:
        assert wait_for(lambda: findings(exporter), timeout=120) == {("leak", "memory_growth")}
    finally:
        for twin in twins:
            twin.kill()
            twin.wait()
