"""`trainmon serve`: the exporter."""

import asyncio
import gc
import logging
import signal
from typing import Any

import click

from trainmon.app import exporting
from trainmon.model.errors import SourceError
from trainmon.settings.options import Settings, serve_options
from trainmon.web.server import ListenError

log = logging.getLogger(__name__)


@click.command()
@serve_options
def serve(**options: Any) -> None:
    """Export GPU and training metrics at /metrics."""
    try:
        asyncio.run(_serve(Settings(**options)))
    except (ListenError, SourceError) as error:
        raise click.ClickException(str(error)) from None


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with exporting(settings):
        log.info(
            "serving on http://%s; the page is at http://%s/monitor", settings.listen, settings.listen.local
        )
        if settings.refusal:
            log.warning("%s", settings.refusal)
        gc.freeze()  # What start-up has made lasts, so no collection need walk through it.
        await stop.wait()
