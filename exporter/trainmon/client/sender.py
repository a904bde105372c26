"""Sends one client's calls from a thread of its own."""

import json
import os
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from typing import Any

from trainmon.client.clock import steady_time
from trainmon.client.exporter_client import ExporterClient, Refused
from trainmon.client.outbox import Call, Outbox
from trainmon.client.stack_location import whereabouts
from trainmon.client.warn import warn_once
from trainmon.model.host import ProcessRef
from trainmon.model.push_protocol import End, PushResponse, RunMetadata
from trainmon.model.secrets import mask
from trainmon.sources.host.namespace import pid_space

INBOX_CALLS = 100_000
LOOK_SECONDS = 0.5
HEARTBEAT_SECONDS = 1.0
EXIT_SECONDS = 1.8
RETRY_AT_EXIT_SECONDS = 0.2
ARRIVAL_SECONDS = 0.5  # at the end, for values that a GPU has yet to hand over

Listener = Callable[[Call, dict[str, float]], None]


class Sender:
    def __init__(self, link: ExporterClient, run: str, **details: object) -> None:
        """`details` are further fields of `Push`. The owner may set them, and `about`, at any time."""
        self.inbox: deque[Call] = deque(maxlen=INBOX_CALLS)
        self.calls = 0  # that were put there
        self.details: dict[str, Any] = {
            "run": run,
            "client": uuid.uuid4().hex,
            "started": steady_time(),
            "host": os.environ.get("TRAINMON_HOSTNAME")
            or os.environ.get("NODE_NAME")
            or socket.gethostname(),
            "process": ProcessRef(os.getpid(), pid_space()),
            **details,
        }
        self.about = RunMetadata()
        self.listener: Listener | None = None
        self.training_thread: int | None = None
        self.receipt: PushResponse | None = None
        self.delivered = False  # whether the exporter has taken the end
        self._link = ExporterClient(link.url, link.token)  # a connection of its own
        self._outbox = Outbox()
        self._taken = self._overrun = self._furthest = 0
        self._told: RunMetadata | None = None
        self._end: End | None = None
        self._closing = threading.Event()
        self._closed_at = 0.0
        self._tried = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._work, name="trainmon", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add(self, call: Call) -> None:
        self.inbox.append(call)
        self.calls += 1

    def furthest_step(self) -> int:
        return max([*(call.step or 0 for call in list(self.inbox)), self._furthest])

    def wait_for_receipt(self, seconds: float) -> None:
        self._tried.wait(seconds)

    def is_in_touch(self) -> bool:
        """Whether the receipt is of the last push."""
        return not self._failing

    def close(self, end: End) -> None:
        self._end, self._closed_at = end, time.monotonic()
        self._closing.set()

    def wait(self) -> None:
        self._thread.join(max(0.0, self._closed_at + EXIT_SECONDS - time.monotonic()))

    def _work(self) -> None:
        last_try = 0.0
        while not self._closing.is_set():
            self._take_calls()
            interval = self.receipt.interval if self.receipt else HEARTBEAT_SECONDS
            news = not self._failing and (len(self._outbox) or self._told is not self.about)
            # The first step goes at once, for someone who is watching to see whether it works.
            hurry = news and (self._outbox.first == 0 or self._outbox.has_full_batch)
            # On the clock's beat, since pushes that come together cost the exporter far less than spread ones.
            # A large job's ranks take turns by eights, or a scrape would wait behind them all.
            beat = interval if news else max(interval, HEARTBEAT_SECONDS)
            now = time.time() - LOOK_SECONDS * (self.details.get("rank", 0) // 8)
            if hurry or now // beat != last_try // beat:
                last_try, self._failing = now, not self._send(None)
                self._tried.set()
            if self._failing or not self._outbox.has_full_batch:
                pause = min(interval, LOOK_SECONDS)
                self._closing.wait(pause - time.time() % pause)
        self._finish()
        self._link.close()

    def _finish(self) -> None:
        self._take_calls()
        while self.inbox and time.monotonic() < self._closed_at + ARRIVAL_SECONDS:
            time.sleep(0.01)
            self._take_calls()
        while not self.delivered:
            last = len(self._outbox.batch()) == len(self._outbox)
            if self._send(self._end if last else None):
                self.delivered = last
            # An exporter that was there may be restarting; for one that never was, nobody waits.
            elif self.receipt is None or time.monotonic() > self._closed_at + EXIT_SECONDS:
                return
            else:
                time.sleep(RETRY_AT_EXIT_SECONDS)

    def _take_calls(self) -> None:
        inbox = self.inbox
        for _ in range(len(inbox)):
            if not inbox[0].arrived:
                return
            self._furthest = max(self._furthest, inbox[0].step or 0)
            call = inbox.popleft()
            self._taken += 1
            values = self._outbox.add(call)
            if self.listener:
                self.listener(call, values)
        # In this order, so that a call made meanwhile is not counted as lost.
        calls, waiting = self.calls, len(inbox)
        self._overrun = max(self._overrun, calls - waiting - self._taken)

    def _send(self, end: End | None) -> bool:
        batch, about = self._outbox.batch(), self.about
        try:
            self.receipt = self._link.push(self._body(batch, about, end))
        except Refused as refusal:
            warn_once("refused", f"{mask(self._link.url)} {refusal}")
            if refusal.for_good:
                self._outbox.remove(len(batch), dropped=True)
            return False
        except Exception as error:
            warn_once(
                "unreachable", f"no exporter at {mask(self._link.url)} ({mask(str(error))}); training goes on"
            )
            return False
        self._outbox.remove(len(batch))
        self._told = about if self.receipt.has_about else None
        return True

    def _body(self, batch: list[str], about: RunMetadata, end: End | None) -> bytes:
        fields = self.details | {"sent": steady_time(), "first": self._outbox.first, "end": end}
        fields["dropped"] = self._outbox.dropped + self._overrun
        if about is not self._told:
            fields["about"] = about
        if self.receipt and self.receipt.quiet and self.training_thread:
            fields["where"], fields["waiting"] = whereabouts(self.training_thread)
        head = json.dumps(fields, ensure_ascii=False, default=_fields_of)
        return f'{head[:-1]}, "entries": [{",".join(batch)}]}}'.encode(errors="replace")


def _fields_of(value: Any) -> dict[str, Any]:
    assert is_dataclass(value) and not isinstance(value, type)
    return asdict(value)
