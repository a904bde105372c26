"""Sends a run's entries from a thread of its own."""

import http.client
import json
import math
import os
import threading
import time
from collections import deque
from typing import Any
from urllib.parse import urlsplit

from trainmon.client.warn import warn_once

DEFAULT_URL = "http://127.0.0.1:9400"
BUFFER_ENTRIES = 50_000
BATCH_ENTRIES = 1000
SEND_SECONDS = 0.5
EXIT_SECONDS = 2.0


class Sender:
    def __init__(self, header: dict[str, Any]) -> None:
        self._header = header
        self._url = os.environ.get("TRAINMON_URL") or DEFAULT_URL
        self._queue: deque[dict[str, Any]] = deque(maxlen=BUFFER_ENTRIES)
        self._batch: list[dict[str, Any]] = []
        self._acknowledged = 0
        self._end: dict[str, str] | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="trainmon", daemon=True)
        self._thread.start()

    def add(self, entry: dict[str, Any]) -> None:
        self._queue.append(entry)

    def close(self, end: dict[str, str]) -> None:
        self._end = end
        self._closing.set()
        self._thread.join(EXIT_SECONDS)

    def _work(self) -> None:
        while True:
            end = self._end
            while self._queue and len(self._batch) < BATCH_ENTRIES:
                entry = self._queue.popleft()
                entry["values"] = {
                    tag: v if math.isfinite(v) else str(v) for tag, v in entry["values"].items()
                }
                self._batch.append(entry)
            sent = self._send(None if self._queue else end)
            if end and not (sent and self._queue):
                return
            if not (sent and self._queue):
                self._closing.wait(SEND_SECONDS)

    def _send(self, end: dict[str, str] | None) -> bool:
        body = {"sent": time.time(), "first": self._acknowledged, "entries": self._batch, "end": end}
        token = os.environ.get("TRAINMON_TOKEN")
        try:
            connection = http.client.HTTPConnection(urlsplit(self._url).netloc, timeout=5)
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            connection.request("POST", "/api/push", json.dumps(self._header | body), headers)
            response = connection.getresponse()
            answer = response.read(1000).decode(errors="replace").strip()
            connection.close()
        except Exception as error:
            warn_once("unreachable", f"no exporter at {self._url} ({error}); training goes on")
            return False
        if response.status >= 300:
            warn_once("refused", f"{self._url} answered {response.status}: {answer}")
            return False
        self._acknowledged += len(self._batch)
        self._batch = []
        return True
