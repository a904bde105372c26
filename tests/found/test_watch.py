"""`trainmon watch`, on jobs that were started before it."""

import json
import os
import shlex
import signal
import socket
import time
from dataclasses import asdict, replace

import psutil
import pytest

from support.exporter import TRAINMON, trainmon, wait_for
from support.scripts import needs_new_kernel, script
from trainmon.jobs.found import job_of, ref_of
from trainmon.model.host import ProcessRef
from trainmon.model.logs import FoundJob
from trainmon.monitor.options import Options
from trainmon.monitor.registry import Registry
from trainmon.monitor.routing.jobs import place_job
from trainmon.monitor.run.lifecycle import Ended
from trainmon.sources.host.users import peer_uid

pytestmark = needs_new_kernel


@pytest.mark.parametrize(
    ("exporter", "order", "title", "status"),
    [
        (None, "finish", "Training finished", 0),
        (None, "kill", "Training failed", 1),
        ("--no-discover", "crash", "Training failed", 1),
        ("--own-container=1", "crash", "Training failed", 1),
    ],
    ids=["alone", "alone and killed", "through an exporter", "for an exporter in a container"],
)
def test_it_follows_a_job_with_no_gpu_to_its_end(host, exporter, order, title, status):
    (pid,) = host.start("python train.py 2>&1 | tee train.log; echo done", gpu=False)
    env = host.bots.env("wecom") | ({"TRAINMON_URL": host.serve(exporter).url} if exporter else {})
    watcher = host.watch(psutil.Process(pid).ppid(), "--name", "微调", env=env)  # This is its shell.
    assert f"process {pid}: " in watcher.said() and "train.log\nstep " in watcher.said()
    watcher.send_signal(signal.SIGHUP)
    wait_for(lambda: "微调  running" in trainmon("status", env=env).stdout)
    host.order(order)
    assert watcher.wait(60) == status
    (text,) = host.bots.texts["wecom"]
    assert text.startswith(f"[trainmon] {title} · 微调") and ("GPU memory ran out" in text) == (
        order == "crash"
    )
    assert ("GPU memory ran out" in watcher.said()) == (order == "crash")


@pytest.mark.parametrize("order", ["finish", "crash"])
def test_an_end_that_it_has_told_alone_is_not_given_to_prometheus(host, tmp_path, order):
    (pid,) = host.start("python train.py > train.log 2>&1", gpu=False)
    data_dir = f"--data-dir={tmp_path / 'data'}"
    watcher = host.watch(pid, data_dir, env=host.bots.env("wecom"))
    host.order(order)
    watcher.wait(60)
    exporter = host.serve(data_dir, "--notify=off")
    wait_for(lambda: exporter.samples("training_loss"))
    time.sleep(1)  # Its files are read again.
    assert not exporter.samples("training_end_timestamp_seconds")
    assert not exporter.samples("training_finding_timestamp_seconds")


def test_a_job_that_is_over_is_not_ended_again_when_its_files_are_read_again():
    registry, job = Registry(Options(), 0), FoundJob(ProcessRef(1, "gone", 5), "job", {}, is_read=True)
    place_job(registry, job, 10)
    (lifecycle := registry.runs["job"].lifecycle).apply(Ended(20))
    for is_read in (False, True):
        place_job(registry, replace(job, is_alive=False, is_read=is_read), 30)
    assert lifecycle.ended == 20


def test_with_only_a_terminal_it_says_what_is_missing_and_still_tells_an_idle_gpu_and_the_end(host):
    (pid,) = host.start("python train.py")
    host.card.set(0, utilization=90, memory_utilization=40)
    exporter = host.serve("--stall-after=0.4")
    watcher = host.watch(pid, env={"TRAINMON_URL": exporter.url})
    assert "tmux pipe-pane" in watcher.said()
    host.until(lambda run: (run["last_progress"] or 0) > run["began"] + 5 and not run["findings"])
    host.card.set(0, utilization=0, memory_utilization=0)
    (stall,) = host.until(lambda run: run["state"] == "stalled")["findings"]
    assert "no sign of work" in stall["message"] and "The GPUs are idle." in stall["message"]
    host.order("kill")
    assert host.until(lambda run: run["ended"])["state"] == "failed"
    watcher.kill()


def test_a_copy_of_the_terminal_is_read_as_the_jobs_output(host):
    (pid,) = host.start("python train.py", gpu=False)
    (copy := host.directory / "pane").write_text(
        "".join(f"step {n} loss {9 / n:.3f}\r\n" for n in range(1, 30))
    )
    assert "step 29, Loss 0.31" in host.watch(pid, "--log", copy).said()


def test_a_loaders_worker_leads_to_its_job_and_a_sweeps_trainer_does_not(host):
    script(
        host.directory,
        "import multiprocessing as m, runpy\nm.Process(target=runpy.run_path, args=['train.py']).start()",
        "fork.py",
    )
    script(host.directory, "import subprocess\nsubprocess.run(['python', 'train.py'])", "sweep.py")
    (worker,), (trainer,) = host.start("python fork.py", "fork"), host.start("python sweep.py", "sweep")
    assert (job_of(worker).pid, job_of(trainer).pid) == (psutil.Process(worker).ppid(), trainer)


def test_what_cannot_be_watched_gets_a_clear_error(host):
    (wrapped,) = host.start(f"{shlex.join(TRAINMON)} run python train.py", gpu=False)
    for pid, words in (
        (2**22 + 5, "no process has the PID"),
        (wrapped, "watches it already"),
        ("x", "not a valid"),
    ):
        done = trainmon("watch", pid)
        assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


def test_a_pid_that_has_been_used_again_is_not_the_old_job(host):
    (pid,) = host.start("python train.py > train.log", gpu=False)
    ref = asdict(ref_of(psutil.Process(pid)))
    exporter = host.serve()

    def asked(**changes):
        status, text = exporter.request("/api/watch", json.dumps({"process": ref | changes}).encode(), "PUT")
        return status, status == 200 and bool(json.loads(text))

    assert [asked(alive_at=ref["alive_at"] - 100), asked(space="another host")] == [
        (200, False),
        (403, False),
    ]
    wait_for(lambda: asked() == (200, True))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a socket as another user")
def test_the_kernel_tells_who_asks():
    with socket.create_server(("127.0.0.1", 0)) as server:
        os.seteuid(65534)
        try:
            theirs = socket.create_connection(server.getsockname())
        finally:
            os.seteuid(0)
        with theirs:
            assert peer_uid(theirs.getsockname(), server.getsockname()) == 65534
            ends = theirs.getsockname(), server.getsockname()
            theirs.shutdown(socket.SHUT_WR)
            assert peer_uid(*ends) == 65534
        with pytest.raises(ConnectionError):
            peer_uid(*ends)
