import contextlib
import subprocess
import sys

import psutil
import pytest

from support.bots import Bots
from support.scripts import script


@pytest.fixture
def bots():
    with Bots() as started:
        yield started


@pytest.fixture
def watching(bots, serve, monkeypatch):
    """Starts an exporter that this test's jobs push to, and that sends to a stand-in chat."""

    def start(*arguments):
        exporter = serve(*arguments, env=bots.env("wecom"))
        monkeypatch.setenv("TRAINMON_URL", exporter.url)
        return exporter

    return start


@pytest.fixture
def start(tmp_path):
    """Starts a script that may wait on `input()`, and kills what is left of it after the test."""
    jobs = []

    def launch(text, *arguments, under=(), env=None):
        path = tmp_path / "train.py"
        if text:
            script(tmp_path, text)
        command = [*under, sys.executable, path, *map(str, arguments)]
        jobs.append(subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, env=env))
        return jobs[-1]

    yield launch
    for job in jobs:
        with contextlib.suppress(psutil.Error):  # A wrapped job and its watcher would outlive the command.
            for child in psutil.Process(job.pid).children(recursive=True) if job.poll() is None else ():
                child.kill()
        job.kill()
        job.communicate()
