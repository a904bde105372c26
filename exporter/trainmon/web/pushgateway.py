"""The Pushgateway's routes."""

import asyncio
import gzip
import io
import time
import zlib

from aiohttp import web

from trainmon.model.errors import PushError
from trainmon.monitor.pushgateway_store import PushedGroups
from trainmon.sources.pushgateway import parse_group, parse_samples

PREFIX = "/metrics/"
GZIP_MAGIC = b"\x1f\x8b"


def pushgateway_routes(groups: PushedGroups) -> list[web.RouteDef]:
    async def push(request: web.Request) -> web.Response:
        group = _group(request)
        body = await _body(request)
        # Parse on a thread, so that a large push does not hold up scrapes and other trainers.
        samples = await asyncio.to_thread(parse_samples, body, group)
        store = groups.put if request.method == "PUT" else groups.post
        store(group, samples, time.time())
        return web.Response()

    async def delete(request: web.Request) -> web.Response:
        groups.delete(_group(request))
        return web.Response(status=202)

    path = PREFIX + r"{group:[\s\S]*}"
    # A push without a job gets an error that shows the right path, instead of a bare 405.
    jobless = [web.put("/metrics", push), web.post("/metrics", push)]
    return [web.put(path, push), web.post(path, push), web.delete(path, delete), *jobless]


def _group(request: web.Request) -> dict[str, str]:
    # Use the raw path, in which an encoded slash is not yet a separator.
    return parse_group(request.rel_url.raw_path.removeprefix(PREFIX))


async def _body(request: web.Request) -> bytes:
    if "protobuf" in request.content_type:
        raise PushError("protobuf is not read; have the client send the text format")
    encoding = request.headers.get("Content-Encoding", "identity")
    if encoding.lower() not in ("identity", "gzip"):
        raise PushError(f"the encoding {encoding!r} is not read; use gzip or none")
    body = await request.read()
    return _gunzip(body, request.client_max_size) if body.startswith(GZIP_MAGIC) else body


def _gunzip(packed: bytes, limit: int) -> bytes:
    """Decompress the body here, since aiohttp accepts a truncated stream, and with it half a number."""
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise PushError(f"the gzip data is damaged: {error}") from None
    if len(body) > limit:
        raise web.HTTPRequestEntityTooLarge(limit, len(body))
    return body
