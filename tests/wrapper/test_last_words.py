"""Every failure says what its output says, and versions are checked in the job's own environment."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.bots import Bots
from support.exporter import trainmon

STEPS = "for step in range(1, 9): print(f'step {step} loss {1 / step}')\n"


def message(tmp_path, code, python=sys.executable):
    (tmp_path / "train.py").write_text(code)
    with Bots() as bots:
        trainmon("run", "--name=job", str(python), "train.py", env=bots.env("wecom"), cwd=tmp_path)
        (text,) = bots.wait_about("Training failed · job")
    return text


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("class LossDiverged(RuntimeError): ...\nraise LossDiverged('too high')", "LossDiverged: too high"),
        ("import sys; sys.exit('config is missing')", "config is missing"),
        ("print('Error: no such split: dev'); print('bye'); raise SystemExit(1)", "no such split: dev"),
        ("print('2 files failed to load'); raise SystemExit('no samples left')", "no samples left"),
        ("import os; os.kill(os.getpid(), 11)", "faulthandler"),
    ],
)
def test_a_failure_with_no_known_error_is_quoted(tmp_path, code, said):
    text = message(tmp_path, STEPS + code)
    assert said in text and "does not say why" not in text and "dmesg" not in text and "version" not in text


def install(site, name, version, code, needs=""):
    (site / name).mkdir()
    (site / name / "__init__.py").write_text(code)
    (info := site / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(
        f"Name: {name}\nVersion: {version}\n{needs and f'Requires-Dist: {needs}'}\n"
    )


@pytest.mark.parametrize(
    ("needs", "requirements", "said"),
    [
        ("base<2", "", 'tuner 0.3 needs base below 2, and you have 2.1: `pip install "base<2"`.'),
        (
            "base",
            "\ufeff# pins\r\ntuner==0.2  # known to work\r\n",
            "requirements.txt needs tuner 0.2, and you have 0.3",
        ),
        ("base>=2", "tuner", "Two packages' versions do not fit"),
    ],
)
def test_versions_are_checked_against_what_is_declared(tmp_path, needs, requirements, said):
    python = environment(tmp_path, needs, requirements)
    assert said in message(tmp_path, STEPS + "import tuner\ntuner.save()", python)


def test_a_plain_bug_gets_no_advice_about_versions_that_do_not_fit(tmp_path):
    python = environment(tmp_path, "base<2", "tuner==0.2")
    text = message(tmp_path, STEPS + "import tuner\ntuner.column('txet')", python)
    assert "inside tuner" in text and "pip install" not in text and "version" not in text


def environment(tmp_path, needs, requirements):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    site = subprocess.check_output(
        [python, "-c", "import site; print(*site.getsitepackages()[:1])"], text=True
    )
    install(Path(site.strip()), "base", "2.1", "")
    install(
        Path(site.strip()),
        "tuner",
        "0.3",
        "import base\ndef save(): base.old_name\ndef column(name): {}[name]",
        needs,
    )
    (tmp_path / "requirements.txt").write_text(requirements)
    return python
