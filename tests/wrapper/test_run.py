import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.exporter import TRAINMON, request, trainmon, wait_for
from support.runs import states
from support.scripts import script
from trainmon.client.guard.guard import STOPPED
from trainmon.detect.console.diagnoser import Diagnoser
from trainmon.detect.outcome import Evidence
from trainmon.jobs.command import settings_of
from trainmon.wrapper.attempts import is_curable
from trainmon.wrapper.senders import end_of

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def test_output_input_and_status_pass_through(exporter):
    job = "cat; printf 'a\\377\\r' >&2; exit 7"
    done = subprocess.run(
        [*TRAINMON, "run", "--name", "r", "sh", "-c", job], input=b"\0in\n" * 50_000, capture_output=True
    )
    after_our_line = done.stderr.partition(b"\n")[2]
    assert (done.returncode, done.stdout == b"\0in\n" * 50_000, after_our_line[:3]) == (7, True, b"a\xff\r")
    assert b"exit status 7" in done.stderr
    assert states(exporter) == {"r": "failed"}


def test_a_terminal_stays_one_and_ctrl_c_arrives_once(exporter, tmp_path):
    job = """
        import os, signal, sys, time
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        print([each.isatty() for each in (sys.stdin, sys.stdout, sys.stderr)], os.get_terminal_size().columns, input())
        while not heard:
            time.sleep(0.01)
        time.sleep(0.5)
        print("heard", len(heard))
    """
    terminal, inlet = pty.openpty()
    subprocess.run(["stty", "cols", "101"], stdin=inlet, check=True)
    command = ["setsid", "--ctty", *TRAINMON, "run", "--name", "r", sys.executable, script(tmp_path, job)]
    with (
        subprocess.Popen(command, stdin=inlet, stdout=inlet, stderr=inlet),
        open(terminal, "r+b", buffering=0) as screen,
    ):
        assert b"reports to" in screen.readline()
        screen.write(b"typed\n")
        assert [screen.readline(), screen.readline()] == [b"typed\r\n", b"[True, True, True] 101 typed\r\n"]
        screen.write(b"\x03")
        assert screen.readline().endswith(b"heard 1\r\n")
        exporter.wait_value(1, "training_run_state", state="ended")
    os.close(inlet)


def test_signals_pass_through_and_a_stopped_job_is_not_restarted(exporter):
    job = "trap 'echo usr1' USR1; echo up; while :; do sleep 0.05; done"
    with subprocess.Popen(
        [*TRAINMON, "run", "--restarts", "3", "sh", "-c", job], stdout=subprocess.PIPE
    ) as wrapper:
        assert wrapper.stdout.readline() == b"up\n"
        wait_for(lambda: exporter.value("training_host_memory_bytes"))
        wrapper.send_signal(signal.SIGUSR1)
        assert wrapper.stdout.readline() == b"usr1\n"
        wrapper.terminate()
    assert wrapper.returncode == -signal.SIGTERM
    assert exporter.value("training_stop_info", signal="SIGTERM") == 1


def test_a_failure_is_diagnosed_with_the_commands_settings_and_not_restarted_in_vain(exporter, tmp_path):
    job = script(tmp_path, f"import sys\nprint('launched')\nsys.exit({OOM!r})")
    done = trainmon(
        "run", "--restarts", 2, "--", sys.executable, job, "--batch-size", 32, "--hf_token", "s3cret"
    )
    assert (done.returncode, done.stdout) == (1, "launched\n")
    assert "cuda_oom" in done.stderr and re.search(r"32.*16", done.stderr)
    assert exporter.value("training_failure_info", cause="cuda_oom") == 1


def test_the_last_crash_says_that_no_restart_is_left(exporter):
    done = trainmon("run", "--name", "r", "--restarts", 1, "sh", "-c", "echo launched; exit 3")
    assert (done.returncode, done.stdout) == (3, "launched\n" * 2)
    assert "No restart is left (1 of 1 used)" in done.stderr
    run = json.loads(exporter.request("/api/run?name=r")[1])
    actions = sorted(finding["action"][:13] for finding in run["findings"])
    assert (run["state"], actions) == ("failed", ["No restart is", "Restarting th"])


def test_a_crash_is_restarted_and_leaves_no_orphan(exporter, tmp_path):
    job = """
        if [ -e orphan ]; then ! kill -0 $(cat orphan); exit; fi
        setsid sleep 1000 & echo $! > orphan
        echo "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error"; exit 1
    """
    done = trainmon(
        "run", "--name", "r", "--restarts", 1, "sh", script(tmp_path, job, "job.sh"), cwd=tmp_path
    )
    assert (done.returncode, "Restarting the job (1 of 1)" in done.stderr) == (0, True), done.stderr
    assert not psutil.pid_exists(int((tmp_path / "orphan").read_text()))
    assert (states(exporter), exporter.value("training_findings_total", kind="failure")) == (
        {"r": "finished"},
        1,
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], {"a": "finished", "b": "failed"}), (["--name", "n"], {"n~1": "finished", "n": "failed"})],
)
def test_the_jobs_own_pushes_are_the_same_run(exporter, tmp_path, flags, expected):
    job = """
        import os, trainmon
        with trainmon.init("a") as run:
            run.log({"loss": 1})
        with trainmon.init("b") as run:
            run.log({"loss": 2})
        os.kill(os.getpid(), 9)
    """
    assert trainmon("run", *flags, sys.executable, script(tmp_path, job)).returncode == -9
    assert states(exporter) == expected
    assert exporter.value("training_failure_info", cause="host_oom") == 1


WRITERS = {
    "by the name's pid": """
        import time
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
        writer = EventFileWriter("out/exp")
        writer.add_event(Event(step=3, wall_time=time.time(), summary={"value": [{"tag": "loss", "simple_value": 2}]}))
        writer.flush()
        input()
    """,
    "by the open file": """
        from tensorboardX import SummaryWriter
        writer = SummaryWriter("out/exp", flush_secs=1)
        writer.add_scalar("loss", 2, 3)
        input()
    """,
}


def test_the_jobs_event_files_are_the_same_run(serve, monkeypatch, tmp_path):
    exporter = serve("--logdir", tmp_path / "out")
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    command = [
        *TRAINMON,
        "run",
        "--name",
        "r",
        sys.executable,
        script(tmp_path, WRITERS["by the name's pid"]),
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE) as wrapper:
        exporter.wait_value(2, "training_loss", run="r")
        wrapper.communicate(b"\n")
    assert states(exporter) == {"r": "finished"}


@pytest.mark.parametrize("writer", WRITERS)
def test_with_no_exporter_it_finds_the_event_files_itself(tmp_path, writer):
    command = [*TRAINMON, "run", "--interval", "0.1", sys.executable, script(tmp_path, WRITERS[writer])]
    with subprocess.Popen(
        command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as wrapper:
        url = next(
            found[1] for line in wrapper.stderr if (found := re.search(r"itself: (\S+)/monitor", line))
        )
        wait_for(
            lambda: re.search(r'training_loss\{run="train-\w+"\} 2', request(url + "/metrics")[1]), timeout=60
        )
        wrapper.communicate("\n")
    assert wrapper.returncode == 0


def test_a_job_that_was_suspended_is_not_restarted_as_hung(serve, monkeypatch, tmp_path):
    exporter = serve("--stall-after", 1)
    monkeypatch.setenv("TRAINMON_URL", exporter.url)
    job = """
        import time, trainmon
        with trainmon.init("r"):
            for step in range(20):
                trainmon.log({"loss": 1}, step)
                time.sleep(0.01)
            input()
    """
    command = [*TRAINMON, "run", "--restarts", "1", sys.executable, script(tmp_path, job)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as wrapper:
        exporter.wait_value(19, "training_step")
        os.killpg(wrapper.pid, signal.SIGSTOP)
        try:
            exporter.wait_value(1, "training_run_state", state="stalled")
        finally:
            os.killpg(wrapper.pid, signal.SIGCONT)
        time.sleep(3)  # a slow step
        wrapper.communicate(b"\n")
    assert (wrapper.returncode, json.loads(exporter.request("/api/run?name=r")[1])["attempt"]) == (0, 1)


def test_a_job_whose_reader_has_left_is_not_restarted(exporter):
    command = [*TRAINMON, "run", "--restarts", "1", "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as wrapper:
        wrapper.stdout.close()
        assert b"Restarting" not in wrapper.stderr.read()
    assert wrapper.returncode == -signal.SIGPIPE


@pytest.mark.parametrize("prefix", ["", "WARNING:trainmon:"])
def test_a_guard_stop_under_a_launcher_is_named_and_restarted(prefix):
    console = Diagnoser()
    output = (
        f"{prefix}trainmon: memory guard, step 14: {STOPPED.en}\n"
        "E1231 10:02:01.1 77 api.py:869] failed (exitcode: 86) local_rank: 0 (pid: 78) of binary: python\n"
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n".encode()
    )
    console.feed(output)
    end = end_of(seen := Evidence(exit_status=1, error=console.result()))
    assert (end.diagnosis.cause, is_curable(end, seen, output)) == ("cuda_oom", True)


def test_a_command_that_is_not_there():
    done = trainmon("run", "no-such-program")
    assert (done.returncode, "cannot run no-such-program: No such file" in done.stderr) == (127, True)


def test_settings_come_from_options_and_yaml_without_secrets(tmp_path):
    config = script(tmp_path, "num_workers: 8\nhub_token: s3cret", "sft.yaml")
    settings = settings_of(
        ["cli", "train", str(config), "--batch-size", "32", "lr=1e-4", "--api-key", "s3cret", "--fast"]
    )
    assert "s3cret" not in json.dumps(settings)
    assert {"num_workers": 8, "batch_size": 32, "lr": "1e-4"}.items() <= settings.items()
