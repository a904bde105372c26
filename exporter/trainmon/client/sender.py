"""Sends one client's calls from a thread of its own."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from trainmon.client.buffer import Call, Inbox, Outbox
from trainmon.client.clock import steady_time
from trainmon.client.exporter_client import ExporterClient, Refused
from trainmon.client.outcomes import discard_outcome, leave_outcome
from trainmon.client.stack_location import StackWatch
from trainmon.client.warn import warn_once
from trainmon.model.host import ProcessRef
from trainmon.model.push_protocol import End, PushResponse, RunMetadata
from trainmon.model.secrets import mask
from trainmon.sources.host.namespace import pid_space, user_name

LOOK_SECONDS = 0.5
HEARTBEAT_SECONDS = 1.0
EXIT_SECONDS = 1.8
RETRY_AT_EXIT_SECONDS = 0.2
# At the end, a GPU gets this long for each value that it still owes. After an error or Ctrl-C, nobody waits long.
ARRIVAL_SECONDS, HURRIED_ARRIVAL_SECONDS = 10.0, 0.5
OUTCOME_BYTES = 2**18

Listener = Callable[[Call, dict[str, float]], None]


class Sender:
    def __init__(self, exporter: ExporterClient, run: str, **details: object) -> None:
        """`details` are further fields of `Push`. The owner may set them, and `about`, at any time."""
        self._inbox = Inbox()
        self.add = self._inbox.add
        self.details: dict[str, Any] = {
            "run": run,
            "client": uuid.uuid4().hex,
            "started": steady_time(),
            "host": os.environ.get("TRAINMON_HOSTNAME")
            or os.environ.get("NODE_NAME")
            or socket.gethostname(),
            "user": user_name(os.getuid()),
            "process": ProcessRef(os.getpid(), pid_space()),
            **details,
        }
        self.about = RunMetadata()
        self.console: Callable[[], str] = str  # It returns the end of the job's output.
        self.listener: Listener | None = None
        self.training_thread: int | None = None
        self.receipt: PushResponse | None = None
        self.delivered = False  # The exporter has taken the end.
        self.exit_seconds = EXIT_SECONDS
        self.announces = False  # Its owner tells the chats of an end that no exporter takes.
        self._exporter = ExporterClient(exporter.url, exporter.token)  # It needs a connection of its own.
        self._outbox = Outbox()
        self._furthest = 0
        self._stack: StackWatch | None = None
        self._sent_about: RunMetadata | None = None
        self._sent_console = ""
        self._end: End | None = None
        self._closing, self._woken = threading.Event(), threading.Event()
        self._closed_at = 0.0
        self._tried = threading.Event()
        self._failing = self._refused = False
        self._outcome: Path | None = None
        self._thread = threading.Thread(target=self._work, name="trainmon", daemon=True)

    def take_over(self, client: str) -> None:
        """Go on for a sender that was killed. The exporter has had any number of its entries."""
        self.details["client"], self._outbox.first = client, 2**40

    def start(self) -> None:
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closing.is_set()

    def furthest_step(self) -> int:
        return max([*(call.step or 0 for call in self._inbox.waiting()), self._furthest])

    def wait_for_receipt(self, seconds: float) -> None:
        self._tried.wait(seconds)

    def send_now(self, timeout: float) -> None:
        self._tried.clear()
        self._woken.set()
        self._tried.wait(timeout)

    def is_in_touch(self) -> bool:
        """Whether the receipt is of the last push."""
        return not self._failing

    def close(self, end: End) -> None:
        self._end, self._closed_at = end, time.monotonic()
        self._closing.set()
        self._woken.set()

    def wait(self) -> None:
        while (
            self._thread.is_alive() and (left := self._closed_at + self.exit_seconds - time.monotonic()) > 0
        ):
            self._thread.join(left)
        if self._thread.is_alive():  # The exporter hangs, and the process is about to exit.
            self._leave_outcome()

    def correct(self, end: End) -> None:
        """Send a failure after a finish. It runs on the caller's thread, since Python starts none at its exit."""
        if not self._thread.is_alive():
            self._end, self._closed_at, self.delivered = end, time.monotonic(), False
            if self._outcome:
                discard_outcome(self._outcome)
            self._outcome = None
            self._finish()

    def _work(self) -> None:
        last_try = 0.0
        while not self._closing.is_set():
            self._take_calls()
            interval = self.receipt.interval if self.receipt else HEARTBEAT_SECONDS
            news = not self._failing and (len(self._outbox) or self._sent_about is not self.about)
            # The first step goes at once, for someone who is watching to see whether it works.
            hurry = news and (self._outbox.first == 0 or self._outbox.has_full_batch)
            # Pushes go on the clock's beat, since the exporter takes them far more cheaply together.
            # A large job's ranks take turns by eights, or a scrape would wait behind them all.
            beat = interval if news else max(interval, HEARTBEAT_SECONDS)
            now = time.time() - LOOK_SECONDS * (self.details.get("rank", 0) // 8)
            if hurry or self._woken.is_set() or now // beat != last_try // beat:
                self._woken.clear()
                last_try, self._failing = now, not self._send(None)
                self._tried.set()
            if (self._failing or not self._outbox.has_full_batch) and not self._closing.is_set():
                pause = min(interval, LOOK_SECONDS)
                self._woken.wait(pause - time.time() % pause)
        self._finish()
        self._exporter.close()

    def _finish(self) -> None:
        self._take_last_calls()
        while not self.delivered:
            last = len(self._outbox.batch()) == len(self._outbox)
            if self._send(self._end if last else None):
                self.delivered = last
                continue
            self._leave_outcome()
            # An exporter that was there may be restarting. Nobody waits for one that never was.
            if self.receipt is None or time.monotonic() > self._closed_at + self.exit_seconds:
                return
            time.sleep(RETRY_AT_EXIT_SECONDS)
        if self._outcome:
            discard_outcome(self._outcome)

    def _leave_outcome(self) -> None:
        if not (self._outcome or self._refused or self.delivered):
            entries = self._outbox.newest(OUTCOME_BYTES)
            first = self._outbox.first + len(self._outbox) - len(entries)
            whole = {"about": self.about, "console": self.console(), "announced": self.announces}
            body = self._body(entries, end=self._end, first=first, **whole)
            self._outcome = leave_outcome(self._exporter.url, self.details["client"], body)

    def _take_last_calls(self) -> None:
        """A GPU may be many steps behind, and the last loss may be the NaN. One that is stuck costs only its own values."""
        is_hurried = self._end and (self._end.outcome == "failed" or self._end.stopped_by)
        self._take_calls()
        owed, heard = len(self._inbox), time.monotonic()
        while owed and time.monotonic() < heard + (
            HURRIED_ARRIVAL_SECONDS if is_hurried else ARRIVAL_SECONDS
        ):
            time.sleep(0.01)
            self._take_calls()
            if not is_hurried:
                self._closed_at = time.monotonic()  # The exporter's time begins when the GPU is done.
                heard = self._closed_at if len(self._inbox) < owed else heard
            owed = len(self._inbox)
        self._take_calls(waits=False)

    def _take_calls(self, *, waits: bool = True) -> None:
        for call in self._inbox.drain(waits=waits):
            self._furthest = max(self._furthest, call.step or 0)
            values = self._outbox.add(call)
            if self.listener:
                self.listener(call, values)

    def _send(self, end: End | None) -> bool:
        batch, about, self._refused = self._outbox.batch(), self.about, False
        console = self.console()
        changed = {
            "about": None if about is self._sent_about else about,
            "console": console if end or console != self._sent_console else "",
        }
        try:
            self.receipt = self._exporter.push(self._body(batch, end=end, **changed))
        except Refused as refusal:
            warn_once("refused", f"{mask(self._exporter.url)} {refusal}")
            self._refused = True
            if refusal.for_good:
                self._outbox.remove(len(batch), dropped=True)
            return False
        except Exception as error:
            warn_once(
                "unreachable",
                f"no exporter at {mask(self._exporter.url)} ({mask(str(error))}); training goes on",
            )
            self._sent_console = ""  # An exporter that starts again has lost it.
            return False
        self._outbox.remove(len(batch))
        self._sent_console = console
        self._sent_about = about if self.receipt.has_about else None
        return True

    def _body(self, batch: list[str], **more: object) -> bytes:
        fields = self.details | {"sent": steady_time(), "first": self._outbox.first} | more
        fields["dropped"] = self._outbox.dropped + self._inbox.dropped
        if self.receipt and self.receipt.quiet and self.training_thread:
            self._stack = self._stack or StackWatch(self.training_thread)
            fields |= self._stack.look()
        else:
            self._stack = None
        head = json.dumps(fields, ensure_ascii=False, default=_fields_of)
        return f'{head[:-1]}, "entries": [{",".join(batch)}]}}'.encode(errors="replace")


def _fields_of(value: Any) -> dict[str, Any]:
    assert is_dataclass(value) and not isinstance(value, type)
    return asdict(value)
