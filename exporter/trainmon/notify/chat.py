"""What every chat has in common."""

import asyncio
import os
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from trainmon.model.address import is_loopback
from trainmon.notify.message import Message

TIMEOUT = aiohttp.ClientTimeout(total=10)
MAX_ANSWER_BYTES = 2**16


class Answer(NamedTuple):
    delivered: bool
    text: str  # It is safe to log, since it never holds the chat's address.
    retry: bool = False
    doubtful: bool = False  # Nobody knows whether this refusal will pass, so it gets only a few more tries.


class Rate(NamedTuple):
    messages: int
    seconds: float


class Chat(Protocol):
    name: str
    url: str
    rates: tuple[Rate, ...]
    max_tries: int | None

    async def send(self, message: Message) -> Answer: ...


async def call(url: str | URL, body: bytes | None = None) -> tuple[Answer, bytes]:
    """POST the JSON body, or GET if there is none. Return the HTTP outcome, and the response body."""
    # Clusters often set a proxy, which cannot reach this host's loopback.
    direct = is_loopback(urlsplit(str(url)).hostname or "")
    options: dict[str, Any] = {"data": body, "headers": {"Content-Type": "application/json"}} if body else {}
    try:
        async with (
            aiohttp.ClientSession(timeout=TIMEOUT, trust_env=not direct) as session,
            session.request("POST" if body else "GET", url, allow_redirects=False, **options) as answer,
        ):
            content = b""
            while len(content) < MAX_ANSWER_BYTES and (more := await answer.content.readany()):
                content += more
    except (aiohttp.ClientError, OSError, ValueError, asyncio.TimeoutError) as error:
        return Answer(False, f"no answer ({_reason(error)})", retry=True), b""
    status = answer.status
    return Answer(200 <= status < 300, f"HTTP {status}", status in (408, 429) or status >= 500), content


def _reason(error: Exception) -> str:
    """Describe the error without its own text, which may quote the address."""
    if type(error) is aiohttp.ClientConnectorError and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return type(error).__name__
