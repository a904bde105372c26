"""What neither an exit status nor a process's open files tell."""

import os
import subprocess
import sys

import pytest

from support.exporter import TRAINMON
from support.printed import write
from support.runs import states
from support.scripts import script
from trainmon.wrapper.job_logs import JobLogs
from trainmon.wrapper.outcome import SCHEDULER_VARIABLES, hides_a_crash, is_error_of

CRASH = b'Traceback (most recent call last):\n  File "t.py", line 9, in <module>\n    go()\nValueError: bad\n'
PIPE = ["sh", "-c", "python t.py | tee log"]


def test_a_crash_behind_tee_is_a_failure_and_the_status_stays(exporter, tmp_path):
    path = script(tmp_path, "print('step 1 loss 2.0')\nraise ValueError('bad')")
    command = [*TRAINMON, "run", "--name", "r", "sh", "-c", f"{sys.executable} {path} | tee {tmp_path}/log"]
    assert (subprocess.run(command, capture_output=True).returncode, states(exporter)) == (0, {"r": "failed"})


@pytest.mark.parametrize(
    ("command", "output", "hidden"),
    [
        (PIPE, CRASH + b"wandb: synced\n" * 30 + b"done\n", True),
        (["./train.sh"], CRASH, True),
        (["python", "t.py"], CRASH, False),
        (["sh", "-c", "python plot.py || true"], CRASH, False),
        (PIPE, CRASH + b"the next script's output\n" * 30, False),
        (PIPE, CRASH.replace(b"<module>", b"__del__"), False),
    ],
)
def test_only_a_shell_whose_output_ends_in_an_uncaught_exception_hides_a_crash(command, output, hidden):
    assert hides_a_crash(command, output) == hidden


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("python tools/t.py \\\n  --lr 1 > t.log || echo skipped", False),
        ("python t.py | tee log || exit 1", True),
        ("python get.py || true\npython t.py | tee log", True),
    ],
)
def test_a_script_may_expect_one_program_to_fail(text, hidden):
    assert hides_a_crash(["./job.sh"], CRASH, text) == hidden


@pytest.mark.parametrize(
    ("command", "file", "own"),
    [
        ("python train.py", "/w/train.py", True),
        ("python pretrain.py", "/w/train.py", False),
        ("python -m pkg.train", "/w/pkg/train.py", True),
        ("python -m pkg", "/w/pkg/__main__.py", True),
        ("python /env/bin/torchrun train.py", "/env/bin/torchrun", True),
    ],
)
def test_a_traceback_is_told_from_another_programs_in_the_same_log(command, file, own):
    assert is_error_of(command.split(), CRASH.replace(b"t.py", file.encode())) == own


@pytest.mark.parametrize("case", ["own", "begun earlier", "scheduled"])
def test_lightnings_table_is_the_jobs_if_no_other_could_have_begun_it(tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    for name in SCHEDULER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    logs, home = JobLogs(["python", "t.py"], {}, bytes), tmp_path / "lightning_logs/version_0"
    write(home / "hparams.yaml", "{}\n")
    write(home / "metrics.csv", "epoch,step,train_loss\n0,49,nan\n0,99,nan\n")
    for file in home.iterdir():
        shift = -60 if (case, file.name) == ("begun earlier", "hparams.yaml") else 1
        os.utime(file, (file.stat().st_mtime + shift,) * 2)
    if case == "scheduled":
        monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert logs.find([], os.getpid()) == [[str(home)]] * (case == "own")
