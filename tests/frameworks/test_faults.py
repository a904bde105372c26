"""A real training with a fault put in, and its healthy twin."""

import pytest

from support.scripts import python, script

TRAINING = """
    import sys, time, torch, trainmon
    torch.set_num_threads(1)
    for fault in sys.argv[1:]:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
        optimizer, teacher, kept = torch.optim.Adam(model.parameters(), lr=3e-3), torch.randn(8, 4), []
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
                if fault in ("leak", "no leak"):
                    kept = [*(kept if fault == "leak" else ()), torch.ones(2**18)]
                    time.sleep(0.02)
"""


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        (["healthy", "rate", "nan"], {("rate", "divergence"), ("nan", "non_finite")}),
        (["no leak", "leak"], {("leak", "memory_growth")}),
    ],
)
def test_each_fault_is_caught_and_its_twin_is_quiet(serve, tmp_path, faults, expected):
    exporter = serve("--stall-after", 3)
    done = python(script(tmp_path, TRAINING), *faults, env={"TRAINMON_URL": exporter.url})
    assert done.returncode == 0, done.stderr
    found = {
        (each.labels["run"], each.labels["kind"]) for each in exporter.samples("training_findings_total")
    }
    # Other tests share the cores and the disk, so the run may truly slow down or see the disk fill.
    found = {each for each in found if each[1] not in ("slowdown", "disk_filling", "plateau")}
    assert found - {("rate", "spike")} == expected
