"""Questions to an exporter or a relay. Each carries the token, so none follows a redirect."""

import asyncio
from contextlib import suppress
from typing import TypeVar

import aiohttp
import msgspec

from trainmon.sources.login import USER, basic_auth, stack_password

Answer = TypeVar("Answer")

FAULTS = (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError, asyncio.TimeoutError)


class Asker:
    def __init__(self, token: str | None, timeout: float = 3.0) -> None:
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._timeout = aiohttp.ClientTimeout(total=timeout)

    async def get(self, url: str, **query: str) -> tuple[int, bytes]:
        """Return the status and the body, or raise one of `FAULTS`."""
        # Under compose the exporter cannot tell who asks, so the relay gives the stack's login.
        password = stack_password() if url.startswith("http://exporter:") else None
        headers = self._headers or ({"Authorization": basic_auth(USER, password)} if password else {})
        async with (
            aiohttp.ClientSession(timeout=self._timeout, headers=headers) as session,
            session.get(url, params=query, allow_redirects=False) as answer,
        ):
            return answer.status, await answer.read()

    async def ask(self, url: str, kind: type[Answer], **query: str) -> Answer | None:
        """Return None unless the answer is JSON of that kind."""
        with suppress(*FAULTS):
            return msgspec.json.decode((await self.get(url, **query))[1], type=kind)
        return None
