"""Serving an application on an address."""

import asyncio
import contextlib
import errno
import os
import socket
import time
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from trainmon.model.address import Address

IDLE_TIMEOUT = 60.0
DOWNLOAD_TIMEOUT = 3600.0
Deadlines = dict[web.RequestHandler, float]


class ListenError(Exception):
    pass


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, address: Address, server: socket.socket | None = None
) -> AsyncIterator[Address]:
    """Serve the app and yield the bound address, which has the real port if 0 was requested or a `server` given."""
    deadlines: Deadlines = {}
    app.on_response_prepare.append(partial(_renew, deadlines))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    sweeping = asyncio.create_task(_close_idle(runner, deadlines))
    try:
        try:
            await (web.SockSite(runner, server) if server else web.TCPSite(runner, *address)).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
            if error.errno == errno.EADDRINUSE:
                reason = "the port is taken (is trainmon or dcgm-exporter running already?)"
            raise ListenError(
                f"cannot listen on {address}: {reason}. Choose another with --listen."
            ) from None
        yield Address(address.host, runner.addresses[0][1])
    finally:
        sweeping.cancel()
        await runner.cleanup()


async def _renew(deadlines: Deadlines, request: web.Request, response: web.StreamResponse) -> None:
    seconds = IDLE_TIMEOUT if isinstance(response, web.Response) else DOWNLOAD_TIMEOUT
    deadlines[request.protocol] = time.monotonic() + seconds


async def _close_idle(runner: web.AppRunner, deadlines: Deadlines) -> None:
    """Close idle connections. aiohttp waits for ever for half a request, and each holds a file descriptor."""
    while runner.server:
        for closed in deadlines.keys() - runner.server.connections:
            del deadlines[closed]
        for connection in runner.server.connections:
            if (
                time.monotonic() > deadlines.setdefault(connection, time.monotonic() + IDLE_TIMEOUT)
                and connection.transport
            ):
                connection.transport.abort()
        await asyncio.sleep(IDLE_TIMEOUT / 4)
