"""What a command leaves behind, and what it does after a signal."""

import signal
import subprocess
import sys

import psutil
import pytest

from support.exporter import TRAINMON, wait_for
from support.pushes import api
from support.runs import states, wait_states
from support.scripts import script
from trainmon.wrapper.stopping import StopRequest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands us orphans")

OOM = 'raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")'
TRAINER = """
import itertools, os, time
open("pid", "w").write(str(os.getpid()))
for step in itertools.takewhile(lambda _: not os.path.exists("go"), range(1200)):
    print(f"step {step} loss 2.0", flush=True)
    time.sleep(0.05)
"""
STARTED = "until [ -s pid ]; do sleep 0.02; done"
IDLE = f"{sys.executable} -c 'import time; time.sleep(60)'"


def launch(directory, text, *options):
    with open(directory / "out", "ab") as out:
        command = [*TRAINMON, "run", "--name", "r", *options, "bash", "-c", text]
        return subprocess.run(command, cwd=directory, stdout=out, stderr=out, timeout=60).returncode


@pytest.mark.parametrize(
    ("text", "ending", "state", "cause"),
    [
        ("{train} &", "", "finished", None),
        ("{train} & {started}", OOM, "failed", "cuda_oom"),
        ("nohup {train} >t.log 2>&1 & {started}", OOM, "failed", "cuda_oom"),
        ("{train} >/dev/null &", "os._exit(3)", "failed", "none"),
    ],
)
def test_a_trainer_in_the_background_is_watched_to_its_end(exporter, tmp_path, text, ending, state, cause):
    train = f"{sys.executable} {script(tmp_path, TRAINER + ending)}"
    assert launch(tmp_path, text.format(train=train, started=STARTED), "--restarts", "1") == 0
    wait_for(lambda: exporter.value("training_host_memory_bytes"))
    assert states(exporter)["r"] in ("starting", "running")
    (tmp_path / "go").touch()
    wait_states(exporter, {"r": state})
    run = api(exporter, "run", name="r")
    assert (run["cause"], run["attempt"], [each for each in run["findings"] if each.get("action")]) == (
        cause,
        1,
        [],
    )


def test_a_trainer_in_a_long_idle_step_is_no_service(exporter, tmp_path):
    job = f"""
        import os, time
        while time.process_time() < 0.2:
            pass
        print("step 1 loss 2.0", flush=True)
        open("pid", "w").write("1")
        while not os.path.exists("go"):
            time.sleep(0.05)
        {OOM}
    """
    status = launch(tmp_path, f"{sys.executable} {script(tmp_path, job)} & {STARTED}")
    (tmp_path / "go").touch()
    wait_states(exporter, {"r": "failed"})
    assert status == 0


def test_leftover_services_do_not_hold_back_the_report_and_live_on(exporter, tmp_path):
    monitor = "while :; do date; sleep 0.2; done"
    services = "".join(f"{each} & echo $! >>pids; " for each in ("sleep 60", IDLE, monitor))
    try:
        assert launch(tmp_path, f"{{ {services} }} >services.log 2>&1; echo step 1 loss 2.0") == 0
        assert states(exporter) == {"r": "finished"}
    finally:
        left = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        statuses = [each.status() for each in left]
        for each in left:
            each.kill()
    assert psutil.STATUS_ZOMBIE not in statuses


@pytest.mark.parametrize(
    ("printed_at", "survived"),
    [
        (range(1, 12), True),
        (range(30, 150, 30), True),
        (range(1, 9), False),
        ([0.1, 60, 60.5, 62], False),
    ],
)
def test_a_signal_is_survived_by_printing_on_and_not_by_a_quiet_save(printed_at, survived):
    request = StopRequest(signal.SIGINT, 0.0)
    looks = [(sum(each <= now for each in printed_at), now) for now in range(200)]
    assert any(request.is_survived(*look) for look in looks) == survived


# Its patience is cut to nothing, and it leaves a file once it has seen the job go on.
IMPATIENT_WRAPPER = """
from trainmon.wrapper import stopping
stopping.SURVIVAL_SECONDS = 0
judge = stopping.StopRequest.is_survived
stopping.StopRequest.is_survived = lambda *given: judge(*given) and not open("go", "w").close()
import trainmon.__main__
"""


@pytest.mark.parametrize(
    ("begin", "report"),
    [("", "print(f'step {step} loss 2.0')"), ("trainmon.init()", "trainmon.log({'loss': 2.0}, step)")],
    ids=["printing", "silent"],
)
def test_a_crash_after_a_survived_signal_is_a_failure(exporter, tmp_path, begin, report):
    job = f"""
        import itertools, os, signal, time, trainmon
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        {begin}
        open("up", "w").close()
        signal.sigwait([signal.SIGTERM])
        for step in itertools.takewhile(lambda _: not os.path.exists("go"), range(600)):
            {report}
            time.sleep(0.1)
        {OOM}
    """
    command = [sys.executable, "-c", IMPATIENT_WRAPPER, "run", sys.executable, script(tmp_path, job)]
    with subprocess.Popen(command, cwd=tmp_path) as front:
        wait_for((tmp_path / "up").exists)
        front.terminate()
    assert (
        exporter.value("training_failure_info", cause="cuda_oom"),
        exporter.value("training_stop_info"),
    ) == (1, None)
