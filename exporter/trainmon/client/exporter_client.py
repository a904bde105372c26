"""HTTP to the exporter. `http.client` knows no proxies, so HTTP_PROXY cannot divert a push."""

import copy

# The first lookup would import this, and a fork at that moment could inherit the import lock.
import encodings.idna  # noqa: F401
import http.client
import io
import json
import os
import time
from dataclasses import fields
from typing import Any
from urllib.parse import urlsplit

from trainmon.model.push_protocol import PushResponse
from trainmon.model.secrets import mask
from trainmon.sources.host.users import other_user_at

DEFAULT_URL = "http://127.0.0.1:9400"
TIMEOUT = 5.0


class Refused(Exception):
    def __init__(self, status: int, answer: str) -> None:
        super().__init__(f"answered {status}: {answer}")
        self.for_good = status in (400, 413)  # The same push would be refused again.


class OthersExporterError(PermissionError):
    """A job's command and output are private, and its messages are not for that user's chats."""

    def __init__(self, user: str) -> None:
        super().__init__(f"that port is {user}'s, and TRAINMON_URL does not name it")
        self.user = user


class _Answer(io.RawIOBase):
    """A socket's timeout holds for each read, so a server that drips its answer needs a limit on the whole."""

    def __init__(self, socket: Any) -> None:
        self._raw, self._deadline = socket.makefile("rb", buffering=0), time.monotonic() + 2 * TIMEOUT

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if time.monotonic() > self._deadline:
            raise TimeoutError("the answer takes too long")
        return int(self._raw.readinto(buffer))

    def close(self) -> None:
        self._raw.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, socket: Any, *arguments: Any, **options: Any) -> None:
        limited: Any = _Answer(socket)
        super().__init__(limited, *arguments, **options)


class ExporterClient:
    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        url = url or os.environ.get("TRAINMON_URL")
        self._is_chosen = bool(url)
        url = (url or DEFAULT_URL).strip()
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.token = (token or os.environ.get("TRAINMON_TOKEN") or "").strip()
        self._connection: http.client.HTTPConnection | None = None

    def copy(self) -> "ExporterClient":
        """Return one with a connection of its own."""
        other = copy.copy(self)
        other._connection = None
        return other

    def push(self, body: bytes) -> PushResponse:
        answer = json.loads(self._post(body))
        # An exporter of another release has fewer or more fields.
        return PushResponse(
            **{each.name: answer[each.name] for each in fields(PushResponse) if each.name in answer}
        )

    def fault(self) -> str | None:
        """Return why no push would be taken. The port may be dcgm-exporter's, so only trainmon's own refusal will do."""
        try:
            self._post(b"{}")
        except Refused as refusal:
            if "Push refused" in str(refusal):
                return None
            if "TRAINMON_" in str(refusal):
                return f"{mask(self.url)} {str(refusal).rstrip('.')}"
        except OthersExporterError as error:
            return f"the exporter at {mask(self.url)} is {error.user}'s, and TRAINMON_URL does not name it"
        except (OSError, ValueError, http.client.HTTPException):
            pass
        return f"no exporter is at {mask(self.url)}"

    def _post(self, body: bytes) -> bytes:
        """The connection is kept open. A push may be sent twice, so one that has gone stale is simply replaced."""
        reused = self._connection is not None
        try:
            status, answer = self._exchange(body)
        except Exception as error:
            self.close()
            if not (reused and isinstance(error, ConnectionError)):
                raise
            return self._post(body)
        if status >= 300:
            self.close()
            raise Refused(status, answer[:500].decode(errors="replace").strip())
        return answer

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _exchange(self, body: bytes) -> tuple[int, bytes]:
        parts = urlsplit(self.url)
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = connection = self._connection or connect(
            parts.hostname or "", parts.port, timeout=TIMEOUT
        )
        connection.response_class = _Response
        if connection.sock is None and not self._is_chosen:
            connection.connect()
            if user := other_user_at(connection.port):
                raise OthersExporterError(user)
        headers = {"Authorization": f"Bearer {self.token}".encode()} if self.token else {}
        connection.request(
            "POST", f"{parts.path}/api/push", body, {"Content-Type": b"application/json", **headers}
        )
        response = connection.getresponse()
        return response.status, response.read(2**16)
