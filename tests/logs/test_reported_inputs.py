"""Inputs in the shape of public reports, each of which was once read wrongly. Their answers are model-labelled."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from trainmon.cli.diagnose import diagnose
from trainmon.cli.inspect import inspect

FAILING = Path(__file__).parents[1] / "data/failing"
EXPECTED = json.loads((FAILING / "expected.json").read_text())


@pytest.mark.parametrize("name", [name for name, each in EXPECTED.items() if "advice_matches" in each])
def test_a_failure_gets_its_fix(name):
    found = json.loads(CliRunner().invoke(diagnose, ["--json", str(FAILING / name)]).output)
    assert found["cause"] == EXPECTED[name]["cause"]
    assert re.search(EXPECTED[name]["advice_matches"], " ".join(found["advice"][:2]), re.IGNORECASE)
    assert "your own code" not in str(found["advice"])


@pytest.mark.parametrize("name", [name for name, each in EXPECTED.items() if "state" in each])
def test_a_log_is_read_wholly(tmp_path, name):
    (shutil.copytree if (FAILING / name).is_dir() else shutil.copy)(FAILING / name, tmp_path / name)
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - 86400,) * 2)
    runs = json.loads(CliRunner().invoke(inspect, ["--json", str(tmp_path)]).output)["runs"]
    (run,) = (each for each in runs if "~" not in each["name"])  # Earlier trainings of a log have suffixes.
    expected, metrics = EXPECTED[name], run["metrics"]
    # A log that was silent before trainmon looked is `ended`, and its stall is kept as a finding.
    state = "stalled" if any(each["kind"] == "stall" for each in run["findings"]) else run["state"]
    assert (state, run["step"], run["loss_source"]["unit"]) == tuple(
        expected[key] for key in ("state", "last_step", "step_unit")
    )
    assert metrics["loss"] == pytest.approx(expected["last_loss"], rel=1e-4)
    assert (metrics.get("planned_steps"), metrics.get("reward")) == (
        expected.get("total_steps"),
        expected.get("last_reward"),
    )
    assert (run["cause"], run["stopped_by"]) == (expected.get("cause"), expected.get("stopped_by"))
    assert (run["health"] != "critical") == (expected["health"] == "healthy")
