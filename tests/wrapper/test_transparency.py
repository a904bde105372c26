"""Awkward jobs give the same output, exit status and survival, bare and wrapped."""

import os
import pty
import shlex
import subprocess
import sys

import psutil
import pytest

from support.exporter import TRAINMON, Exporter, wait_for
from support.runs import states
from support.scripts import script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")

WAIT_FOR_GO = "until [ -e go ]; do sleep 0.02; done"
WRITE_ERROR = """
import errno, os, sys
try:
    while True:
        os.write(1, b"x" * 4096)
except OSError as error:
    open("seen", "w").write(errno.errorcode[error.errno])
    sys.exit(4)
"""
# Each case has a caller's script, in which $RUN is the wrapper or nothing, and what that script prints.
CASES = {
    "binary output with no newline": (r"$RUN printf 'a\0\377\r' | od -An -tx1", " 61 00 ff 0d\n"),
    "a flood through its input and output": ("seq 3000000 | $RUN cat | cmp - <(seq 3000000); echo $?", "0\n"),
    "both streams in order": (
        "$RUN sh -c 'for n in $(seq 200); do echo $n; echo $n >&2; done' 2>&1 | grep -v trainmon:"
        " | cmp - <(seq 200 | sed p); echo $?",
        "0\n",
    ),
    "a slow reader": (
        f"$RUN sh -c 'seq 15000 | head -c 60000; touch go; seq 100000' | ({WAIT_FOR_GO}; sleep 0.3; tail -1)",
        "100000\n",
    ),
    "a reader that leaves": ("$RUN yes | head -1; echo ${PIPESTATUS[0]}", "y\n141\n"),
    "a reader that has left": (
        f"({WAIT_FOR_GO}; $RUN /bin/echo lost) | (exec <&-; touch go); echo ${{PIPESTATUS[0]}}",
        "141\n",
    ),
    "a closed stream": ("$RUN sh -c 'echo lost || exit 5' >&-; echo $?", "5\n"),
    "/dev/full": ("$RUN $PYTHON write.py >/dev/full 2>&1; echo $? $(cat seen)", "4 ENOSPC\n"),
    "a file that cannot grow": ("ulimit -f 64; $RUN $PYTHON write.py >log; echo $? $(cat seen)", "4 EFBIG\n"),
    "a file that is appended to": ("echo a >log; $RUN echo b >>log; cat log", "a\nb\n"),
    "a death by a signal": ("$RUN sh -c 'kill -USR1 $$'; echo $?", "138\n"),
    "a signal that is handled": (
        "$RUN sh -c 'trap \"echo saved; exit 3\" TERM; touch go; while :; do sleep 0.02; done' &"
        f" {WAIT_FOR_GO}; kill $!; wait $!; echo $?",
        "saved\n3\n",
    ),
    "a trainer in the background": (
        f"{{ $RUN bash -c '({WAIT_FOR_GO}; seq 3) & exit 0'; echo $?; touch go; }} | cat",
        "0\n1\n2\n3\n",
    ),
    "a daemon that lets go of the output": (
        f"out=$($RUN bash -c 'exec setsid -f sh -c \"{WAIT_FOR_GO}; touch lived\" >/dev/null 2>&1' 2>&1); echo $?;"
        " touch go; until [ -e lived ]; do sleep 0.02; done",
        "0\n",
    ),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    exporter = Exporter(tmp_path_factory.mktemp("exporter"))
    yield exporter
    exporter.stop()


@pytest.fixture(autouse=True)
def report_to_shared(own_settings, shared, monkeypatch):
    monkeypatch.setenv("TRAINMON_URL", shared.url)


@pytest.mark.parametrize("case", CASES)
def test_a_job_does_the_same_bare_and_wrapped(tmp_path, case):
    text, expected = CASES[case]
    printed = {}
    for how, prefix in {"bare": [], "wrapped": [*TRAINMON, "run"]}.items():
        (directory := tmp_path / how).mkdir()
        script(directory, WRITE_ERROR, "write.py")
        command = text.replace("$RUN", shlex.join(prefix)).replace("$PYTHON", shlex.quote(sys.executable))
        done = subprocess.run(
            ["bash", "-c", command], cwd=directory, capture_output=True, text=True, timeout=60
        )
        printed[how] = done.stdout
    assert printed == {"bare": expected, "wrapped": expected}


@pytest.mark.parametrize(
    ("killed", "status"), [(["front"], -9), (["watcher"], 6), (["front", "watcher"], -9)], ids=str
)
def test_a_job_outlives_a_killed_wrapper(shared, tmp_path, killed, status):
    name = "-".join(killed)
    command = [
        *TRAINMON,
        "run",
        "--name",
        name,
        "--restarts",
        "1",
        "sh",
        "-c",
        "echo $PPID; read x; seq 200000; exit 6",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as front:
        processes = {
            "front": psutil.Process(front.pid),
            "watcher": psutil.Process(int(front.stdout.readline())),
        }
        wait_for(lambda: shared.value("training_host_memory_bytes", run=name))
        for each in killed:
            processes[each].kill()
        if "front" in killed:
            front.wait(60)
        front.stdin.close()
        assert front.stdout.read().split() == [*map(str, range(1, 200001))]
    assert front.returncode == status
    if "watcher" not in killed:
        assert states(shared)[name] == "failed"


def test_a_terminals_new_size_reaches_the_job(tmp_path):
    job = """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        print(os.get_terminal_size().columns)
        while signal.sigwait([signal.SIGWINCH]) and os.get_terminal_size().columns == 80:
            pass
        print(os.get_terminal_size().columns)
    """
    terminal, inlet = pty.openpty()
    subprocess.run(["stty", "cols", "80"], stdin=inlet, check=True)
    command = ["setsid", "--ctty", *TRAINMON, "run", sys.executable, script(tmp_path, job)]
    with (
        subprocess.Popen(command, stdin=inlet, stdout=inlet, stderr=inlet),
        open(terminal, "r+b", buffering=0) as screen,
    ):
        assert b"reports to" in screen.readline()
        assert screen.readline() == b"80\r\n"
        subprocess.run(["stty", "cols", "120"], stdin=inlet, check=True)
        assert screen.readline() == b"120\r\n"
    os.close(inlet)


def test_a_full_disk_is_named(shared):
    with open("/dev/full", "wb") as full:
        subprocess.run([*TRAINMON, "run", "--name", "full", sys.executable, "-uc", "print(1)"], stdout=full)
    assert shared.value("training_failure_info", run="full", cause="disk_full") == 1


@pytest.mark.parametrize("mode", ["a", "w"])
def test_another_writers_lines_are_not_the_jobs(shared, tmp_path, mode):
    other = f"{WAIT_FOR_GO}; echo 'RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB'; touch said"
    job = "touch go; until [ -e said ]; do sleep 0.02; done; exit 1"
    with open(tmp_path / "log", mode) as log, subprocess.Popen(["sh", "-c", other], stdout=log, cwd=tmp_path):
        command = [*TRAINMON, "run", "--name", mode, "sh", "-c", job]
        subprocess.run(command, stdout=log, stderr=log, cwd=tmp_path)
    assert shared.value("training_failure_info", run=mode, cause="none") == 1
