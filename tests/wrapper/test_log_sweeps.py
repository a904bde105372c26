"""One process trains several times, each time into a directory of its own."""

import subprocess
import sys

import pytest

from support.exporter import TRAINMON, wait_for
from support.pushes import Pusher, api
from support.runs import states
from support.scripts import script
from trainmon.sources.host.namespace import pid_space

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")

SWEEP = r"""
    import os, sys, time, urllib.request
    from pathlib import Path
    tables = []
    for version, rate in enumerate((0.1, 0.3, 0.2)):
        (folder := Path(f"logs/version_{version}")).mkdir(parents=True)
        (folder / "hparams.yaml").write_text(f"lr: {rate}")
        tables.append((folder / "metrics.csv").open("w"))
        print("step,train_loss", file=tables[-1])
        for step in range(20):
            print(f"{step},{(1 - rate) ** step}", file=tables[-1], flush=True)
        if "closes" in sys.argv:
            tables[-1].close()
        url = os.environ["TRAINMON_URL"] + "/api/run?name=sweep"
        while f'"lr":{rate}' not in urllib.request.urlopen(url).read().decode().replace(" ", ""):
            time.sleep(0.1)
"""
UNREAD = r"""
    import os, time
    table = open("results.csv", "w")
    print("step,train_loss\n1,3.0\n2,2.0", file=table, flush=True)
    time.sleep(3)
    for rate in 0.1, 0.3:
        for step in range(1, 13):
            print(f"step {step}/12 loss {(1 - rate) ** step:.4f}")
"""


def run_sweep(directory, code, *arguments):
    """Its output goes to a file, as under nohup or Slurm."""
    with (directory / "nohup.out").open("w") as output:
        command = [*TRAINMON, "run", "--name=sweep", sys.executable, script(directory, code), *arguments]
        subprocess.run(command, cwd=directory, stdout=output, stderr=output, timeout=60, check=True)


def losses(exporter):
    return {run["name"]: round(run["loss"] or 0, 4) for run in api(exporter, "overview")["runs"]}


@pytest.mark.parametrize(("how", "earlier"), [("holds", "finished"), ("closes", "ended")])
def test_each_directory_is_a_trial_with_no_logdir(exporter, tmp_path, how, earlier):
    run_sweep(tmp_path, SWEEP, how)
    expected = {"sweep~1": 0.1351, "sweep~2": 0.0011, "sweep": 0.0144}
    assert losses(exporter) == expected
    # A table that nobody holds open is the job's only by a guess, which announces no success.
    assert states(exporter) == {"sweep~1": earlier, "sweep~2": earlier, "sweep": "finished"}
    exporter.stop()
    exporter.start()
    wait_for(lambda: losses(exporter) == expected)


def test_printed_trials_are_told_apart_if_the_exporter_cannot_read_the_files(serve, monkeypatch, tmp_path):
    exporter = serve("--own-container=true")
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    run_sweep(tmp_path, UNREAD)
    assert losses(exporter) == {"sweep~1": 0.2824, "sweep": 0.0138}


def test_a_launcher_on_another_host_names_no_file_of_ours(exporter, tmp_path):
    for name, space in ("far", "another host"), ("near", pid_space()):
        (table := tmp_path / name / "metrics.csv").parent.mkdir()
        table.write_text("step,train_loss\n1,3.0\n2,2.0\n")
        launcher = Pusher(exporter, name, name, launcher=True, started=0, process={"pid": 1, "space": space})
        launcher.push(log_dirs=[str(table.parent)], log_files=[str(table)])
    wait_for(lambda: losses(exporter) == {"far": 0, "near": 2})
