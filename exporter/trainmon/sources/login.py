"""Requests to Prometheus and Alertmanager, with the login that they ask for."""

import base64
import contextlib
import os
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from trainmon.model.address import is_loopback

USER = "trainmon"
LOGIN = "login"  # This directory lies in the data directory.
PASSWORD = "password"
COMPOSE_HOSTS = ("prometheus", "alertmanager")
# A proxy cannot reach this host's loopback, and must not see a login.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def basic_auth(user: str, password: str) -> str:
    """Return the value of an Authorization header."""
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def stack_password(data_dir: Path | None = None) -> str | None:
    """`trainmon up` and Compose set TRAINMON_LOGIN_DIR for a server whose own data lies elsewhere."""
    if folder := os.environ.get("TRAINMON_LOGIN_DIR") or (data_dir and data_dir / LOGIN):
        with contextlib.suppress(OSError):
            return Path(folder, PASSWORD).read_text("utf-8").strip()
    return None


class Endpoint:
    """A server to call. It gets the login in its URL. Without one, a local server gets the bundled stack's password."""

    def __init__(self, url: str, data_dir: Path | None = None) -> None:
        self._given, self._data_dir = url, data_dir
        scheme, slashes, rest = url.rstrip("/").rpartition("://")
        self.url = scheme + slashes + rest.rpartition("@")[2]  # This has no login, so it may be shown.

    def call(
        self,
        path: str,
        body: bytes | None = None,
        *,
        timeout: float,
        method: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        request = urllib.request.Request(self.url + path, body, dict(headers or {}), method=method)
        if login := self._login():
            request.add_unredirected_header("Authorization", login)
        with DIRECT.open(request, timeout=timeout) as answer:
            return bytes(answer.read())

    def _login(self) -> str | None:
        parts = urlsplit(self._given)
        if parts.username is not None:
            return basic_auth(unquote(parts.username), unquote(parts.password or ""))
        host = parts.hostname or ""
        password = stack_password(self._data_dir) if is_loopback(host) or host in COMPOSE_HOSTS else None
        return basic_auth(USER, password) if password else None
