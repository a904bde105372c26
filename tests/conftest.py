import contextlib
import gc
import os
import signal
import sys

# The models are tiny. Threads for them would only spin, in each of a thousand processes.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.join(os.path.dirname(__file__), "support", "site"), os.environ.get("PYTHONPATH")])
)

import psutil
import pytest

from support.exporter import Exporter, free_port
from support.forked import end_leftovers
from trainmon.client import identity, warn

# A shell starts background jobs with Ctrl-C ignored, and the jobs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Skip each test that starts a process.")


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    """Servers and trainings are processes, so no test needs a mark that someone could forget."""

    def skip_at_a_process(event, _):
        if event in ("subprocess.Popen", "os.fork") and "PYTEST_CURRENT_TEST" in os.environ:
            pytest.skip("it starts a process")

    if session.config.getoption("--fast"):
        sys.addaudithook(skip_at_a_process)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' modules live to the end, and each garbage collection would go through them again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Tests that wait for minutes come first, or the other workers would idle at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_end_to_end.py", "test_nodes.py"))


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """No test reads the developer's settings or reaches an exporter that it did not start."""
    for name in os.environ.keys() - {"TRAINMON_CURVES"}:
        if name.startswith(("TRAINMON_", "SLURM_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TRAINMON_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(identity, "_unnamed_runs", 0)
    warn._warned.clear()
    yield
    end_leftovers()
    # A sender tries for hours, and would reach a later test's chat that has got the same port.
    if any(tmp_path.glob("state/*/unsent/*.json")):
        for process in psutil.process_iter(["environ"]):
            is_the_tests = (process.info["environ"] or {}).get("XDG_STATE_HOME") == str(tmp_path / "state")
            with contextlib.suppress(psutil.NoSuchProcess):
                if is_the_tests and process.pid != os.getpid():
                    process.kill()


@pytest.fixture
def serve(tmp_path):
    """Starts `trainmon serve` with the given arguments, and stops it after the test."""
    started = []

    def start(*arguments, env=None):
        started.append(Exporter(tmp_path / f"exporter{len(started)}", *arguments, env=env, fork=True))
        return started[-1]

    yield start
    for exporter in started:
        exporter.stop()
        assert "Traceback" not in exporter.output, exporter.output


@pytest.fixture
def exporter(serve, monkeypatch):
    """One that this process and its children push to."""
    started = serve()
    monkeypatch.setenv("TRAINMON_URL", started.url)
    return started
