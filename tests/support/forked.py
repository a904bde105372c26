"""`trainmon serve`, forked from a process that has done its imports. Those are most of what a short test costs."""

import multiprocessing
import os
import subprocess
import sys

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["trainmon.cli.main", "trainmon.cli.serve", __name__])


def _read_at_start(env):
    return {
        name: value for name, value in env.items() if name.startswith(("PYTHON", "LD_", "LC_", "LANG", "TZ"))
    }


_AT_START = _read_at_start(os.environ)


def can_fork(env):
    """Python and the linker read some variables only when a program starts."""
    return _read_at_start(env) == _AT_START


def _main(arguments, env, output):
    from trainmon.cli.main import main

    with open(output, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["trainmon", *arguments]
    main()


class Forked:
    """It has the part of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, env, output):
        sys.audit("os.fork")  # The fork is the server's, and `make test-fast` must hear of it.
        self._process = _context.Process(target=_main, args=(arguments, env, output), daemon=True)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("trainmon", timeout)
        return self.poll()
