"""Serving an application on an address."""

import contextlib
import errno
import os
from collections.abc import AsyncIterator

from aiohttp import web

from trainmon.model.address import Address


class ListenError(Exception):
    pass


@contextlib.asynccontextmanager
async def serving(app: web.Application, address: Address) -> AsyncIterator[Address]:
    """Gives the address that it got, which tells the port if 0 was asked for."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
            if error.errno == errno.EADDRINUSE:
                reason = "the port is taken (is trainmon or dcgm-exporter running already?)"
            raise ListenError(
                f"cannot listen on {address}: {reason}. Choose another with --listen."
            ) from None
        yield Address(address.host, runner.addresses[0][1])
    finally:
        await runner.cleanup()
