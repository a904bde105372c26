"""The process that the caller sees. It relays signals to the watcher, and exits with the command's status.

The watcher is its child, and can so outlive a script that leaves its trainer in the background.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH, signal.SIGCONT)
FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
PR_SET_CHILD_SUBREAPER = 36
STANDARD_STREAMS = (0, 1, 2)


class Front:
    """The watcher's side of the front."""

    def __init__(self, signals: int, news: int) -> None:
        self.present = True  # It has neither left nor been killed.
        self._signals, self._news = signals, news

    def listen(self, on_signal: Callable[[int], None]) -> None:
        threading.Thread(target=self._listen, args=(on_signal,), name="signals", daemon=True).start()

    def started(self, pid: int) -> None:
        self._tell("started", pid)

    def ended(self, status: int) -> None:
        """The front exits with the last such status once the watcher has gone."""
        self._tell("ended", status)

    def leave(self, status: int) -> None:
        """Have the front exit now, and let go of the caller's streams, whose end it may be waiting for."""
        self.present = False
        with open(os.devnull, "r+b") as nowhere:
            for descriptor in STANDARD_STREAMS:
                os.dup2(nowhere.fileno(), descriptor)
        self._tell("leave", status)

    def _listen(self, on_signal: Callable[[int], None]) -> None:
        while number := os.read(self._signals, 1):
            on_signal(number[0])
        self.present = False

    def _tell(self, word: str, number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._news, f"{word} {number}\n".encode())


def fork_watcher() -> Front:
    """Return in the watcher only. Call it before any thread is started."""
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
    if watcher:
        _exit_as(_wait(watcher, news_out, numbers))
    return Front(signals_out, news_in)


def _adopt_orphans() -> None:
    """torchrun's workers have their own sessions, and a background trainer's status goes to its parent."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def pass_signal(pid: int, number: int) -> None:
    if not (number in FROM_KEYS and _in_foreground()):  # The terminal has sent those to the job too.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _wait(watcher: int, news: int, numbers: list[signal.Signals]) -> int:
    word, value = "", 0
    with open(news) as lines:
        for line in lines:
            word, value = line.split()[0], int(line.split()[1])
            if word == "leave":
                return value
    signal.set_wakeup_fd(-1)
    status = _status_of(watcher)
    if word == "started":  # The watcher has died before the job, which is now our child on Linux.
        for number in numbers:
            signal.signal(number, lambda received, _: pass_signal(value, received))
        with contextlib.suppress(ChildProcessError):
            return _status_of(value)
    return value if word == "ended" else status


def _status_of(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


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
