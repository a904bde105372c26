"""The alerts and silences that Alertmanager holds, for the page."""

import http.client
import urllib.error
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from trainmon.model.alertmanager_alert import AlertmanagerAlert, AlertmanagerReading, Matcher, Silence
from trainmon.model.errors import SourceError
from trainmon.sources.login import Endpoint

Answer = TypeVar("Answer")

TIMEOUT = 5.0
NON_CRITICAL = ("warning", "info", "none")  # Any other severity reaches a chat.
JSON = {"Content-Type": "application/json"}
# The keys say whether a matcher is for equality, and whether it is a regular expression.
OPERATORS: dict[tuple[bool, bool], Literal["=", "!=", "=~", "!~"]] = {
    (True, False): "=",
    (False, False): "!=",
    (True, True): "=~",
    (False, True): "!~",
}


class _Status(msgspec.Struct, rename="camel"):
    state: str = ""
    silenced_by: list[str] | None = None


class _Alert(msgspec.Struct, rename="camel"):
    fingerprint: str
    starts_at: datetime
    labels: dict[str, str]
    status: _Status
    annotations: dict[str, str] = {}


class _Matcher(msgspec.Struct, rename="camel"):
    name: str
    value: str
    is_regex: bool = False
    is_equal: bool = True


class _NewSilence(msgspec.Struct, rename="camel"):
    matchers: list[_Matcher]
    starts_at: datetime
    ends_at: datetime
    created_by: str
    comment: str


class _Silence(_NewSilence):
    id: str
    status: _Status


class Alertmanager:
    def __init__(self, url: str, data_dir: Path) -> None:
        self._endpoint = Endpoint(url, data_dir)

    def poll(self) -> Iterator[AlertmanagerReading]:
        yield self.read()

    def read(self) -> AlertmanagerReading:
        alerts = self._get("alerts?inhibited=false", list[_Alert])
        silences = {
            each.id: _silence(each)
            for each in self._get("silences", list[_Silence])
            if each.status.state != "expired"
        }
        return AlertmanagerReading([_alert(each, silences) for each in alerts], list(silences.values()))

    def silence(self, labels: Mapping[str, str], seconds: float, author: str, comment: str) -> None:
        now, matchers = datetime.now(timezone.utc), [_Matcher(*each) for each in labels.items()]
        new = _NewSilence(matchers, now, now + timedelta(seconds=seconds), author, comment)
        self._call("silences", "POST", msgspec.json.encode(new))

    def end_silence(self, silence_id: str) -> None:
        self._call(f"silence/{silence_id}", "DELETE")

    def _get(self, path: str, kind: type[Answer]) -> Answer:
        try:
            return msgspec.json.decode(self._call(path, "GET"), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise SourceError(f"cannot read Alertmanager's answer: {error}") from None

    def _call(self, path: str, method: str, body: bytes | None = None) -> bytes:
        try:
            return self._endpoint.call(f"/api/v2/{path}", body, timeout=TIMEOUT, method=method, headers=JSON)
        except urllib.error.HTTPError as error:
            detail = error.read(300).decode(errors="replace").strip()
            if error.code == http.HTTPStatus.UNAUTHORIZED:
                detail = "put its login in the address, as in http://USER:PASSWORD@HOST:9093"
            raise SourceError(f"Alertmanager answered {error.code}: {detail}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SourceError(f"cannot ask Alertmanager: {error}") from None


def _silence(found: _Silence) -> Silence:
    return Silence(
        id=found.id,
        matchers=tuple(
            Matcher(each.name, OPERATORS[each.is_equal, each.is_regex], each.value) for each in found.matchers
        ),
        author=found.created_by,
        comment=found.comment,
        start=found.starts_at.timestamp(),
        end=found.ends_at.timestamp(),
    )


def _alert(found: _Alert, silences: Mapping[str, Silence]) -> AlertmanagerAlert:
    labels, annotations = found.labels, found.annotations
    own = [silences[each] for each in found.status.silenced_by or () if each in silences]
    return AlertmanagerAlert(
        id=f"{found.fingerprint}/{found.starts_at.timestamp()}",
        name=labels.get("alertname", ""),
        severity=severity if (severity := labels.get("severity")) in NON_CRITICAL else "critical",
        run=labels.get("run") or annotations.get("run", ""),
        gpu=labels.get("UUID", ""),
        details=annotations | labels,
        message=annotations.get("description") or annotations.get("summary", ""),
        time=found.starts_at.timestamp(),
        labels=labels,
        silence=max(own, key=lambda silence: silence.end, default=None),
    )
