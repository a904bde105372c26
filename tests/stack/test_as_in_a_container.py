"""The exporter with compose's user, capabilities and PID namespace. `setpriv` and `unshare` stand for Docker."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from support.compose_stack import set_up
from support.exporter import Exporter, wait_for
from support.programs import need
from support.scripts import script
from trainmon import init


def as_service(service):
    user, group = service["user"].split(":")
    capabilities = "".join(f",+{name.lower()}" for name in service.get("cap_add", ()))
    own_pids = [] if service.get("pid") == "host" else ["unshare", "--pid", "--kill-child", "--mount-proc"]
    drop = [f"--bounding-set=-all{capabilities}", "--inh-caps=-all"]
    return [*own_pids, need("setpriv"), f"--reuid={user}", f"--regid={group}", "--clear-groups", *drop]


@pytest.fixture
def volumes(services):
    """Other users cannot enter pytest's own directories."""
    try_out = [*as_service(services()["exporter"] | {"pid": None}), sys.executable, "-c", "import trainmon"]
    if subprocess.run(try_out, capture_output=True).returncode:
        pytest.skip("it needs root, and a checkout that other users can read")
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@contextmanager
def started(resolved, volumes, monkeypatch):
    set_up(resolved["setup"], volumes, prefix=as_service(resolved["setup"]))
    env = {"TRAINMON_OWN_CONTAINER": "1", "XDG_STATE_HOME": str(volumes / "data")}
    exporter = Exporter(volumes, env=env, prefix=as_service(resolved["exporter"]))
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    try:
        yield exporter
    finally:
        for child in psutil.Process(exporter.process.pid).children():
            child.terminate()  # `unshare` passes no signal on.
        exporter.stop()
    assert "Traceback" not in exporter.output and "Permission denied" not in exporter.output, exporter.output


def test_a_killed_trainer_of_another_user_fails_at_once(services, volumes, tmp_path, monkeypatch):
    job = script(
        tmp_path, "import time, trainmon; trainmon.init('job'); trainmon.log({'loss': 1}); time.sleep(100)"
    )
    with (
        started(services(), volumes, monkeypatch) as exporter,
        subprocess.Popen([sys.executable, job]) as trainer,
    ):
        try:
            exporter.wait_value(1, "training_loss")
        finally:
            trainer.kill()
        # The wait is far shorter than the two minutes that a stall would take.
        exporter.wait_value(1, "training_run_state", run="job", state="failed")


def test_changing_the_user_keeps_the_history(services, volumes, monkeypatch):
    for user in ("1000:1000", "1234:1234"):
        with started(services(f"TRAINMON_USER={user}\n"), volumes, monkeypatch) as exporter:
            with init(user) as run:
                run.log({"loss": 0.5}, step=1)
            for name in {"1000:1000", user}:
                points = exporter.request(f"/api/run/points?name={name}&tag=loss")
                assert json.loads(points[1])["values"] == [0.5]


def test_the_memory_of_a_trainer_that_may_not_be_traced_is_seen_and_its_forks_count_once(
    services, volumes, tmp_path, monkeypatch
):
    """AppArmor refuses the same files of /proc that another user is refused."""
    code = "import os, sys, trainmon; data = b'x' * 2**28; os.fork() or os._exit(len(sys.stdin.read()))\n"
    job = script(tmp_path, code + "trainmon.init('job'); trainmon.log({'loss': 1}); sys.stdin.read()")
    with (
        started(services(), volumes, monkeypatch) as exporter,
        subprocess.Popen([sys.executable, job], stdin=subprocess.PIPE),
    ):
        assert 1 < wait_for(lambda: exporter.value("training_host_memory_bytes")) / 2**28 < 1.5
        assert exporter.value("training_written_bytes_total") is None
