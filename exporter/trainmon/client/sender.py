"""Sends one client's calls from a thread of its own."""

import contextlib
import json
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any

from trainmon.client.buffer import Call, Inbox, Outbox
from trainmon.client.checkpoints import newest_checkpoint
from trainmon.client.clock import steady_time
from trainmon.client.exporter_client import ExporterClient, Refused
from trainmon.client.outcomes import discard_outcome, leave_outcome
from trainmon.client.stack_location import StackWatch
from trainmon.client.warn import warn_once
from trainmon.client.watcher import Watcher
from trainmon.model.finding import GATHER_SECONDS
from trainmon.model.host import ProcessRef
from trainmon.model.push_protocol import End, PushResponse, RunMetadata
from trainmon.model.run import OUTPUT_KEY
from trainmon.model.secrets import mask
from trainmon.sources.host.namespace import pid_space
from trainmon.sources.host.users import user_name

LOOK_SECONDS = 0.5
HEARTBEAT_SECONDS = 1.0
EXIT_SECONDS = 1.8
RETRY_AT_EXIT_SECONDS = 0.2
# At the end, a GPU gets this long for each value that it still owes. After an error or Ctrl-C, nobody waits long.
ARRIVAL_SECONDS, HURRIED_ARRIVAL_SECONDS = 10.0, 0.5
AWAY_SECONDS = 30.0  # An exporter that has been silent for less than this may be restarting.
CHECKPOINT_SECONDS = 10.0
OUTCOME_BYTES = 2**18

Listener = Callable[[Call, dict[str, float]], None]


@dataclass
class Route:
    """One exporter, and what it has taken so far."""

    exporter: ExporterClient
    outbox: Outbox
    receipt: PushResponse | None = None
    about: RunMetadata | None = None
    console: str = ""
    refused: bool = False
    outcome: Path | None = None  # The end waits for it on disk.

    def discard_outcome(self) -> None:
        if self.outcome:
            discard_outcome(self.outcome)
        self.outcome = None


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
        self.watcher: Watcher | None = None  # It tells those of the user's chats that the exporter does not.
        self.standing_end: End | None = None  # The training is over, though its process may log some more.
        self.delivered = False  # The exporter has taken the end.
        self.exit_seconds = EXIT_SECONDS
        self.announces = False  # Its owner tells the chats of an end that no exporter takes.
        self._outbox = Outbox()
        self._main = Route(exporter.copy(), self._outbox)  # It needs a connection of its own.
        self._copy: Route | None = None  # It leads to the watcher.
        self._covered: list[str] = []
        self._told_until = self._search_due = 0.0
        self._heard_at, self._settling = -math.inf, threading.Lock()
        self._furthest = 0
        self._stack: StackWatch | None = None
        self._end: End | None = None
        self._told: End | None = None  # Every chat's sender has taken this standing end.
        self._closing, self._woken = threading.Event(), threading.Event()
        self._closed_at = 0.0
        self._tried = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._work, name="trainmon", daemon=True)

    def take_over(self, client: str) -> None:
        """Go on for a sender that was killed. The exporter has had any number of its entries."""
        self.details["client"], self._outbox.first = client, 2**40

    def successor(self) -> "Sender":
        """Close with the standing end, and return a sender that goes on as the next launch."""
        self.close(self.standing_end or End("ended"))
        self.wait()
        details = {name: each for name, each in self.details.items() if name not in ("client", "started")}
        later = Sender(self._main.exporter, **details)
        later.about, later.listener, later.watcher = self.about, self.listener, self.watcher
        later.training_thread = self.training_thread
        later.start()
        return later

    def start(self) -> None:
        self._thread.start()

    @property
    def receipt(self) -> PushResponse | None:
        return self._main.receipt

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
        is_over = self.standing_end and end.outcome != "failed"
        self._end, self._closed_at = self.standing_end if is_over else end, time.monotonic()
        self._closing.set()
        self._woken.set()

    def wait(self) -> None:
        while (
            self._thread.is_alive() and (left := self._closed_at + self.exit_seconds - time.monotonic()) > 0
        ):
            self._thread.join(left)
        if self._thread.is_alive():  # The exporter hangs, and the process is about to exit.
            self._settle()

    def correct(self, end: End) -> None:
        """Send a failure after a finish. It runs on the caller's thread, since Python starts none at its exit."""
        if not self._thread.is_alive():
            self._end, self._closed_at, self.delivered = end, time.monotonic(), False
            for route in filter(None, (self._main, self._copy)):
                route.discard_outcome()
            self._finish()

    def _work(self) -> None:
        last_try, end = 0.0, None
        while not self._closing.is_set():
            earlier, end = end, self.standing_end
            self._take_calls()
            if time.monotonic() > self._search_due or end is not earlier:
                self._find_checkpoint()
            interval = self.receipt.interval if self.receipt else HEARTBEAT_SECONDS
            news = not self._failing and (len(self._outbox) or self._main.about is not self.about)
            # The first step goes at once, for someone who is watching to see whether it works.
            hurry = news and (self._outbox.first == 0 or self._outbox.has_full_batch)
            # Pushes go on the clock's beat, since the exporter takes them far more cheaply together.
            # A large job's ranks take turns by eights, or a scrape would wait behind them all.
            beat = interval if news else max(interval, HEARTBEAT_SECONDS)
            now = time.time() - LOOK_SECONDS * (self.details.get("rank", 0) // 8)
            if hurry or self._woken.is_set() or now // beat != last_try // beat:
                self._woken.clear()
                last_try, self._failing = now, not self._send(self._main, end)
                if time.monotonic() > self._heard_at + AWAY_SECONDS:
                    self._find_watcher(is_away=True)
                is_taken = self._send_all(self._copy, end) if self._copy else not self._failing
                if end and is_taken:  # The watcher will leave, and a new one would tell the end again.
                    self._told, self._copy = end, None
                self._tried.set()
            if (self._failing or not self._outbox.has_full_batch) and not self._closing.is_set():
                pause = min(interval, LOOK_SECONDS)
                self._woken.wait(pause - time.time() % pause)
        self._finish()
        for route in filter(None, (self._main, self._copy)):
            route.exporter.close()

    def _finish(self) -> None:
        self._take_last_calls()
        if self._end and self._end.outcome == "failed":
            self._find_checkpoint()
        deadline = self._closed_at + self.exit_seconds * (0.5 if self.watcher else 1)
        # An exporter that was there may be restarting. Nobody waits for one that never was.
        while (
            not (delivered := self._send_all(self._main, self._end))
            and self.receipt
            and time.monotonic() < deadline
        ):
            self._leave_outcome(self._main)
            time.sleep(RETRY_AT_EXIT_SECONDS)
        self.delivered = delivered
        self._settle()
        if self._copy and self._send_all(self._copy, self._end):
            self._copy.discard_outcome()

    def _settle(self) -> None:
        """Leave the end on disk for whoever has not taken it, since the process may exit at any moment."""
        with self._settling:
            self._find_watcher(is_away=not self.delivered)
            self._main.discard_outcome()
            if not self.delivered:
                self._leave_outcome(self._main)
            if self._copy:
                self._leave_outcome(self._copy)

    def _find_checkpoint(self) -> None:
        """A job that is killed cannot tell it at its end."""
        self._search_due = time.monotonic() + CHECKPOINT_SECONDS
        if self.details.get("rank", 0) == 0:
            named = (
                each
                for key, each in self.about.config.items()
                if isinstance(each, str) and OUTPUT_KEY.fullmatch(key)
            )
            with contextlib.suppress(OSError, ValueError):
                directories = [*self.details.get("log_dirs", ()), *map(os.path.abspath, filter(None, named))]
                self.details["checkpoint"] = newest_checkpoint(directories, self.details["started"])

    def _send_all(self, route: Route, end: End | None) -> bool:
        while len(route.outbox.batch()) < len(route.outbox):
            if not self._send(route, None):
                return False
        return self._send(route, end)

    def _find_watcher(self, *, is_away: bool) -> None:
        """Start the watcher if the exporter lacks one of our chats, or is away."""
        if not self.watcher or (self._told and self._end in (None, self._told)):
            return
        covered = self.receipt.chats if self.receipt and not is_away else []
        if self._copy is None and self.watcher.keys <= {*covered}:
            return
        if is_away:
            self._told_until = steady_time() - GATHER_SECONDS
        self._covered = covered
        try:
            url = self.watcher.url()
        except (OSError, RuntimeError) as error:
            warn_once("no watcher", f"no watcher can tell your chats: {error}")
            return
        self.announces = is_away
        if self._copy is None or self._copy.exporter.url != url:
            outbox = self._copy.outbox if self._copy else self._outbox.copy()
            self._copy = Route(ExporterClient(url, self._main.exporter.token), outbox)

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

    def _leave_outcome(self, route: Route) -> None:
        if not (route.outcome or route.refused):
            entries = route.outbox.newest(OUTCOME_BYTES)
            first = route.outbox.first + len(route.outbox) - len(entries)
            whole = {"about": self.about, "console": self.console()}
            announced = self.announces and route is self._main
            body = self._body(route, entries, end=self._end, first=first, announced=announced, **whole)
            route.outcome = leave_outcome(route.exporter.url, self.details["client"], body)

    def _send(self, route: Route, end: End | None) -> bool:
        batch, about, route.refused = route.outbox.batch(), self.about, False
        console, url = self.console(), mask(route.exporter.url)
        changed = {
            "about": None if about is route.about else about,
            "console": console if end or console != route.console else "",
        }
        try:
            route.receipt = route.exporter.push(self._body(route, batch, end=end, **changed))
        except Refused as refusal:
            warn_once("refused", f"{url} {refusal}")
            route.refused = True
            if refusal.for_good:
                route.outbox.remove(len(batch), dropped=True)
            return False
        except Exception as error:
            so = "a watcher beside the job tells your chats" if self.watcher else "training goes on"
            warn_once("unreachable", f"no exporter at {url} ({mask(str(error))}); {so}")
            route.console = ""  # An exporter that starts again has lost it.
            return False
        if route is self._main:
            self._heard_at = time.monotonic()
            self._find_watcher(is_away=False)  # It needs these entries too.
        route.outbox.remove(len(batch))
        route.console, route.about = console, about if route.receipt.has_about else None
        return True

    def _body(self, route: Route, batch: list[str], **more: object) -> bytes:
        fields = self.details | {"sent": steady_time(), "first": route.outbox.first} | more
        fields["dropped"] = route.outbox.dropped + self._inbox.dropped
        if route is self._copy:
            fields["covered"] = self._covered
        elif self.watcher and self._covered and {*self._covered} <= self.watcher.keys:
            fields["told_until"] = self._told_until  # It has no chat that has missed something.
        if route.receipt and route.receipt.quiet and self.training_thread:
            self._stack = self._stack or StackWatch(self.training_thread)
            fields |= self._stack.look()
        elif route.receipt:
            self._stack = None
        head = json.dumps(fields, ensure_ascii=False, default=_fields_of)
        return f'{head[:-1]}, "entries": [{",".join(batch)}]}}'.encode(errors="replace")


def _fields_of(value: Any) -> dict[str, Any]:
    assert is_dataclass(value) and not isinstance(value, type)
    return asdict(value)
