"""A client for Prometheus's query API and remote write."""

import http.client
import json
import urllib.error
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import cramjam

from trainmon.model.errors import LocalizedError
from trainmon.sources.login import Endpoint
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


class PrometheusError(LocalizedError):
    pass


class LoginError(PrometheusError):
    pass


class Prometheus:
    def __init__(self, url: str, data_dir: Path | None = None) -> None:
        self._endpoint = Endpoint(url, data_dir)
        self.url = self._endpoint.url

    def get(self, path: str, **query: str) -> Any:
        try:
            return json.loads(self._call(f"{path}?{urlencode(query)}"))["data"]
        except (ValueError, KeyError, TypeError):
            raise PrometheusError(
                f"what answers at {self.url} is not Prometheus", f"{self.url} 上应答的不是 Prometheus"
            ) from None

    def write(self, series: Sequence[TimeSeries]) -> None:
        if not series:
            return
        body = WriteRequest(timeseries=[_time_series(*each) for each in series]).SerializeToString()
        self._call("write", bytes(cramjam.snappy.compress_raw(body)))

    def _call(self, path: str, body: bytes | None = None) -> bytes:
        headers = REMOTE_WRITE_HEADERS if body else {}
        try:
            return self._endpoint.call(f"/api/v1/{path}", body, timeout=TIMEOUT, headers=headers)
        except urllib.error.HTTPError as error:
            raise self._refusal(error, writing=bool(body)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise PrometheusError(
                f"no Prometheus at {self.url} ({reason}); see --prometheus-url",
                f"{self.url} 上没有 Prometheus（{reason}）；请检查 --prometheus-url",
            ) from None

    def _refusal(self, error: urllib.error.HTTPError, writing: bool) -> PrometheusError:
        if error.code == http.HTTPStatus.UNAUTHORIZED:
            return LoginError(
                f"Prometheus at {self.url} needs a login; give the --data-dir of `trainmon up`, run this in "
                "compose's exporter, or give --prometheus-url as http://USER:PASSWORD@HOST:PORT",
                f"{self.url} 上的 Prometheus 需要登录；请指定 `trainmon up` 所用的 --data-dir，或在 compose 的 "
                "exporter 容器里运行，或把 --prometheus-url 写成 http://USER:PASSWORD@HOST:PORT",
            )
        text = error.read(2000).decode(errors="replace").strip()
        with suppress(ValueError, KeyError, TypeError):
            text = str(json.loads(text)["error"])
        en = zh = text[:300]
        if writing and error.code == http.HTTPStatus.NOT_FOUND:
            en, zh = f"start it with {RECEIVER_FLAG}", f"请加上 {RECEIVER_FLAG} 启动它"
        elif "out of bounds" in text or "too old" in text or "out of order" in text:
            en += "; set storage.tsdb.out_of_order_time_window in its configuration, or lower --days"
            zh += "；请在它的配置里设置 storage.tsdb.out_of_order_time_window，或调小 --days"
        return PrometheusError(
            f"Prometheus answered {error.code}: {en}", f"Prometheus 返回 {error.code}：{zh}"
        )


def result_lines(answer: Mapping[str, Any]) -> Iterator[str]:
    """Yield a query's answer in the form of a scrape. The samples of a range are followed by their times."""
    if answer["resultType"] in ("scalar", "string"):
        yield answer["result"][1]
        return
    for series in answer["result"]:
        labels = dict(series["metric"])
        name = labels.pop("__name__", "")
        pairs = ", ".join(f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items())
        if "value" in series:
            yield f"{name}{{{pairs}}} {series['value'][1]}"
        for time, value in series.get("values", ()):
            yield f"{name}{{{pairs}}} {value} @{time}"


def _time_series(labels: Mapping[str, str], samples: Sequence[tuple[int, float]]) -> dict[str, Any]:
    return {
        "labels": [{"name": name, "value": text} for name, text in sorted(labels.items())],
        "samples": [{"value": value, "timestamp": time} for time, value in samples],
    }
