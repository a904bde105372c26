"""The process that the caller sees. It relays signals to the watcher, and exits with the command's status.

`trainmon run` forks into two: this front, and its child, the watcher, which starts the job and reports on it.
The watcher can so outlive a script that leaves its trainer in the background.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple, NoReturn

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH, signal.SIGCONT)
FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
PR_SET_CHILD_SUBREAPER = 36
STANDARD_STREAMS = (0, 1, 2)


class Orphan(NamedTuple):
    """What the front needs to go on watching, should the watcher be killed."""

    pid: int
    client: str  # This is the id of the watcher's newest open sender.
    first_client: str  # This is the id of its first, by which the job's clients know the command.
    url: str


class Front:
    """The watcher's side of the front. With an `orphan`, the front has become the watcher itself."""

    def __init__(self, signals: int, news: int | None, orphan: Orphan | None = None) -> None:
        self.orphan = orphan
        self.present = True  # It has neither left nor been killed.
        self._signals, self._news = signals, news

    def listen(self, on_signal: Callable[[int], None]) -> None:
        threading.Thread(target=self._listen, args=(on_signal,), name="signals", daemon=True).start()

    def started(self, job: Orphan) -> None:
        self._tell("started", *job)

    def exit(self, status: int) -> None:
        """Nothing is left to watch."""
        self.ended(status)
        if self.orphan:
            _exit_as(status)

    def ended(self, status: int) -> None:
        """The front exits with the last such status once the watcher has gone."""
        self._tell("ended", status)

    def leave(self, status: int) -> None:
        """Have the front exit now, and let go of the caller's streams, whose end it may be waiting for."""
        if self.orphan:
            return
        self.present = False
        with open(os.devnull, "r+b") as nowhere:
            for descriptor in STANDARD_STREAMS:
                os.dup2(nowhere.fileno(), descriptor)
        self._tell("leave", status)

    def _listen(self, on_signal: Callable[[int], None]) -> None:
        while number := os.read(self._signals, 1):
            on_signal(number[0])
        self.present = False

    def _tell(self, *words: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            if self._news is not None:
                os.write(self._news, (json.dumps(words) + "\n").encode())


def fork_watcher() -> Front:
    """Return in the watcher, and in the front only if the watcher dies before its job. Call it before any thread is started."""
    while (spare := os.open(os.devnull, os.O_RDWR)) in STANDARD_STREAMS:
        pass  # This keeps our pipes off the number of a closed stream. The job does not inherit it.
    os.close(spare)
    # Under nohup the job is to ignore a signal too.
    numbers = [number for number in PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        # The watcher acts only on relayed signals, or it would get those to the process group twice.
        signal.signal(number, lambda *_: None)
    (signals_out, signals_in), (news_out, news_in) = os.pipe(), os.pipe()
    watcher = os.fork()
    _adopt_orphans()
    for descriptor in (signals_out, news_in) if watcher else (signals_in, news_out):
        os.close(descriptor)
    if watcher:
        os.set_blocking(signals_in, False)
        signal.set_wakeup_fd(signals_in)  # Python writes each signal's number to it.
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if not watcher:
        return Front(signals_out, news_in)
    orphan = _wait(watcher, news_out)
    signals_out, signals_in = os.pipe()
    os.set_blocking(signals_in, False)
    signal.set_wakeup_fd(signals_in)
    return Front(signals_out, None, orphan)


def _adopt_orphans() -> None:
    """torchrun's workers have their own sessions, and a background trainer's status goes to its parent."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def pass_signal(pid: int, number: int) -> None:
    if not (number in FROM_KEYS and _in_foreground()):  # The terminal has sent those to the job too.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _wait(watcher: int, news: int) -> Orphan:
    """Exit as the command did. If the watcher dies first, return its job, which is then our child on Linux."""
    word, values = "", [0]
    with open(news) as lines:
        for word, *values in map(json.loads, lines):
            if word == "leave":
                _exit_as(values[0])
    signal.set_wakeup_fd(-1)
    status = os.waitstatus_to_exitcode(os.waitpid(watcher, 0)[1])
    if word != "started" or sys.platform != "linux":
        _exit_as(values[0] if word == "ended" else status)
    return Orphan._make(values)


def _exit_as(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The job's core dump is the one to keep.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status % 256)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
