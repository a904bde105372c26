"""The `trainmon` command, forked from a process that has done its imports. Those are most of what a short test costs.

Its parent and its command line are not a real command's. A test that depends on those starts `TRAINMON` itself.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection

TRAINMON = [sys.executable, "-m", "trainmon"]

_context = multiprocessing.get_context("forkserver")
# `trainmon run` notes its own PID as it is imported, so only its parts are here.
_PARTS = ("cli.main", "cli.serve", "cli.status", "cli.inspect", "cli.diagnose", "wrapper.trainers")
_context.set_forkserver_preload(
    [*(f"trainmon.{each}" for each in _PARTS), "apprise", "numpy", "yaml", __name__]
)
_groups = []


def _read_at_start(env):
    """Python and the linker read these only when a program starts. `_main` loads the stand-in for NVML itself."""
    read = {
        name: value for name, value in env.items() if name.startswith(("PYTHON", "LD_", "LC_", "LANG", "TZ"))
    }
    return read | {"LD_LIBRARY_PATH": None} if _stand_in(env) or "LD_LIBRARY_PATH" not in env else read


def _stand_in(env):
    path = os.path.join(env.get("LD_LIBRARY_PATH", ""), "libnvidia-ml.so.1")
    return path if "FAKE_NVML_DIR" in env and os.path.exists(path) else None


_AT_START = _read_at_start(os.environ)


def launch(arguments, stdout, stderr, *, env=None, cwd=None, first=""):
    """Start the command with these open files as its output. `first` is code to run before it."""
    arguments, env = [*map(str, arguments)], os.environ | (env or {})
    if _read_at_start(env) == _AT_START:
        return Forked(arguments, (stdout, stderr), env, cwd or os.getcwd(), first)
    program = [sys.executable, "-c", f"{first}\nimport trainmon.__main__"] if first else TRAINMON
    return subprocess.Popen([*program, *arguments], stdout=stdout, stderr=stderr, env=env, cwd=cwd)


def end_leftovers():
    while _groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(_groups.pop(), signal.SIGKILL)


def _main(arguments, outputs, env, cwd, first):
    from trainmon.cli.main import main

    os.setpgid(0, 0)
    for stream, output in enumerate(outputs, 1):
        os.dup2(output.fileno(), stream)
        output.close()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if library := _stand_in(env):
        ctypes.CDLL(library)
    exec(first, {})
    sys.argv = ["trainmon", *arguments]
    main()


class Forked:
    """It has the part of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, outputs, *others):
        sys.audit("os.fork")  # The fork is the server's, and `make test-fast` must hear of it.
        with contextlib.ExitStack() as held:  # A connection can carry any descriptor to the child.
            carried = [held.enter_context(Connection(os.dup(each.fileno()))) for each in outputs]
            self._process = _context.Process(target=_main, args=(arguments, carried, *others), daemon=True)
            self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill
        _groups.append(self.pid)

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("trainmon", timeout)
        return self.poll()
