"""A supervisor that keeps a set of servers running, and leaves none behind."""

import ctypes
import http.client
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainmon.model.address import Address
from trainmon.model.errors import LocalizedError
from trainmon.model.finding import Localized

log = logging.getLogger(__name__)

TICK = 0.1
FIRST_BACKOFF = 1.0
MAX_BACKOFF = 60.0
STOP_TIMEOUT = 20.0
PR_SET_PDEATHSIG = 1


class LaunchError(LocalizedError):
    """The stack cannot start. The text is shown as it is."""


@dataclass(frozen=True)
class Server:
    name: Localized
    command: Sequence[str]
    env: Mapping[str, str]
    address: Address
    address_option: str  # This option moves it to another port.
    ready_path: str
    cwd: Path | None = None
    essential: bool = True  # If an essential server fails to start, the whole stack stops.
    ready_headers: Mapping[str, str] = field(default_factory=dict, repr=False)


class Child:
    """A server's process, started again whenever it dies."""

    def __init__(self, server: Server, language: str) -> None:
        self.server, self._language = server, language
        self.was_ready = False
        self._backoff = FIRST_BACKOFF
        self._start()

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self._restart_at: float | None = None
        try:
            self.process = subprocess.Popen(
                self.server.command,
                env=self.server.env,
                cwd=self.server.cwd,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches only us, and we stop the children in order.
                preexec_fn=_stop_with_parent(),
            )
        except OSError as error:
            name = self.server.name
            raise LaunchError(f"cannot start {name.en}: {error}", f"无法启动 {name.zh}：{error}") from None
        except UnicodeEncodeError:
            raise LaunchError(
                "this locale cannot spell one of the settings; set PYTHONUTF8=1",
                "当前的 locale 无法表示某项设置；请设置 PYTHONUTF8=1",
            ) from None

    def check(self) -> None:
        name, now = self.server.name, time.monotonic()
        if self.process.poll() is None:
            if not self.was_ready and _is_ready(self.server):
                self.was_ready = True
                url = f"http://{self.server.address.local}"
                self._log(logging.INFO, Localized(f"{name.en} is at {url}", f"{name.zh} 已就绪：{url}"))
        elif self.server.essential and not self.was_ready:
            ended = self._exit_words()
            raise LaunchError(
                f"{ended.en} while starting; its own message is above",
                f"启动时 {ended.zh}；原因见上方它自己的输出",
            )
        elif self._restart_at is None:
            if now - self._started_at > MAX_BACKOFF:
                self._backoff = FIRST_BACKOFF
            ended, pause = self._exit_words(), f"{self._backoff:g}"
            words = Localized(f"{ended.en}; starting it again in {pause} s", f"{ended.zh}；{pause} 秒后重启")
            self._log(logging.WARNING, words)
            self._restart_at = now + self._backoff
            self._backoff = min(2 * self._backoff, MAX_BACKOFF)
        elif now >= self._restart_at:
            try:
                self._start()
            except LaunchError as error:  # An upgrade may be replacing the program.
                self._log(logging.WARNING, error.words)

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _exit_words(self) -> Localized:
        name, status = self.server.name, self.process.returncode
        if status < 0:
            return Localized(f"{name.en} was killed by signal {-status}", f"{name.zh} 被信号 {-status} 终止")
        return Localized(f"{name.en} exited with status {status}", f"{name.zh} 退出，状态码为 {status}")

    def _log(self, level: int, words: Localized) -> None:
        log.log(level, "%s", words.in_language(self._language))


def supervise(servers: Sequence[Server], language: str) -> None:
    """Run the servers until Ctrl-C or SIGTERM."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: signals.append(number))
    children: list[Child] = []
    try:
        for server in servers:
            children.append(Child(server, language))
        while not signals:
            for child in children:
                child.check()
            time.sleep(TICK)
    finally:
        # Stop in reverse order, so that Prometheus does not report the exporter's exit as an outage.
        for child in reversed(children):
            child.stop()


def _is_ready(server: Server) -> bool:
    connection = http.client.HTTPConnection(*server.address.local, timeout=1)
    try:
        connection.request("GET", server.ready_path, headers=server.ready_headers)
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _stop_with_parent() -> Callable[[], None] | None:
    """Return a pre-exec hook that makes the kernel stop the child even if we get `kill -9`."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def ask_kernel() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != parent:
            os._exit(1)

    return ask_kernel
