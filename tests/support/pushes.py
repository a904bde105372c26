"""Pushes made by hand, and the JSON API."""

import json
import time
from urllib.parse import urlencode


class Pusher:
    """One client of an exporter. Each push is acknowledged before the next."""

    def __init__(self, exporter, run="r", client="c", **fields):
        self.exporter, self.sent = exporter, 0
        self.fields = {"run": run, "client": client, "started": time.time(), **fields}

    def push(self, entries=(), **fields):
        body = self.fields | {"sent": time.time(), "first": self.sent, "entries": list(entries)} | fields
        status, text = self.exporter.request("/api/push", json.dumps(body).encode())
        assert status == 200, text
        self.sent += len(body["entries"])

    def train(self, steps, loss=lambda step: 5 / step**0.3, **fields):
        steps, now = list(steps), time.time()
        times = (now - (len(steps) - index) / 1e6 for index in range(len(steps)))
        entries = [
            {
                "step": step,
                "time": moment,
                "values": {"loss": loss(step)},
                "samples": 8 * (self.sent + index + 1),
            }
            for index, (step, moment) in enumerate(zip(steps, times, strict=True))
        ]
        self.push(entries, **fields)


def api(exporter, path, **query):
    status, text = exporter.request(f"/api/{path}?{urlencode(query)}")
    assert status == 200, text
    return json.loads(text)
