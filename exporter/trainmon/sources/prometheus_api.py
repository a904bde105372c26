"""A client for Prometheus's query API and remote write."""

import json
import struct
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import cramjam

TIMEOUT = 120
REMOTE_WRITE_HEADERS = {
    "Content-Type": "application/x-protobuf",
    "Content-Encoding": "snappy",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
RECEIVER_FLAG = "--web.enable-remote-write-receiver"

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
        body = b"".join(_field(1, _time_series(*each)) for each in series)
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


def _time_series(labels: Mapping[str, str], samples: Sequence[tuple[int, float]]) -> bytes:
    pairs = (_field(1, name.encode()) + _field(2, text.encode()) for name, text in sorted(labels.items()))
    points = (struct.pack("<BdB", 0x09, value, 0x10) + _varint(time) for time, value in samples)
    return b"".join([*(_field(1, pair) for pair in pairs), *(_field(2, point) for point in points)])


def _field(number: int, payload: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
