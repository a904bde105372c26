"""A client for Prometheus's query API and remote write."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import cramjam

from trainmon.sources.schema import Field, Schema, message_class

TIMEOUT = 120
REMOTE_WRITE_HEADERS = {
    "Content-Type": "application/x-protobuf",
    "Content-Encoding": "snappy",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
RECEIVER_FLAG = "--web.enable-remote-write-receiver"
SCHEMA: Schema = {
    "WriteRequest": {"timeseries": (1, "TimeSeries")},
    "TimeSeries": {"labels": (1, "Label"), "samples": (2, "Sample")},
    "Label": {"name": (1, Field.TYPE_STRING), "value": (2, Field.TYPE_STRING)},
    "Sample": {"value": (1, Field.TYPE_DOUBLE), "timestamp": (2, Field.TYPE_INT64)},
}
WriteRequest = message_class("trainmon.prometheus", SCHEMA, repeated=("timeseries", "labels", "samples"))

# A series is its labels, and (milliseconds, value) pairs in time order.
TimeSeries = tuple[Mapping[str, str], Sequence[tuple[int, float]]]


class PrometheusError(Exception):
    pass


class Prometheus:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, path: str, **query: str) -> Any:
        try:
            return json.loads(self._call(f"{path}?{urlencode(query)}"))["data"]
        except (ValueError, KeyError, TypeError):
            raise PrometheusError(f"what answers at {self.url} is not Prometheus") from None

    def write(self, series: Sequence[TimeSeries]) -> None:
        if not series:
            return
        body = WriteRequest(timeseries=[_time_series(*each) for each in series]).SerializeToString()
        self._call("write", bytes(cramjam.snappy.compress_raw(body)))

    def _call(self, path: str, body: bytes | None = None) -> bytes:
        try:
            request = urllib.request.Request(
                f"{self.url}/api/v1/{path}", body, REMOTE_WRITE_HEADERS if body else {}
            )
            with self._opener.open(request, timeout=TIMEOUT) as answer:
                return bytes(answer.read())
        except urllib.error.HTTPError as error:
            detail = error.read(300).decode(errors="replace").strip()
            if body and error.code == 404:
                detail = f"start it with {RECEIVER_FLAG}"
            elif "out of bounds" in detail or "too old" in detail or "out of order" in detail:
                detail += "; set storage.tsdb.out_of_order_time_window in its configuration, or lower --days"
            raise PrometheusError(f"Prometheus answered {error.code}: {detail}") from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise PrometheusError(f"no Prometheus at {self.url} ({reason}); see --prometheus-url") from None


def _time_series(labels: Mapping[str, str], samples: Sequence[tuple[int, float]]) -> dict[str, Any]:
    return {
        "labels": [{"name": name, "value": text} for name, text in sorted(labels.items())],
        "samples": [{"value": value, "timestamp": time} for time, value in samples],
    }
