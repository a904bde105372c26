"""The watcher that a client starts for its user's chats. People do not type this command."""

import asyncio
import os
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from trainmon.cli.run import exporter_alone
from trainmon.model.address import Address
from trainmon.model.push_protocol import Push
from trainmon.notify.chat_settings import usable_chats
from trainmon.notify.unsent import send_unsent
from trainmon.settings.options import Settings, serve_options

IDLE_SECONDS = 15.0  # A sweep's next job may come by then.
SEND_SECONDS = 1.0  # A client waits under two seconds for its last answer.
SHUTDOWN_SECONDS = 8.0  # A host that shuts down signals the job and its watcher together.


class Lenient(click.Command):
    """A setting that is wrong must not cost a job its message, and nobody is there to correct it."""

    def make_context(self, info_name: str | None, args: list[str], *more: Any, **extra: Any) -> click.Context:
        try:
            return super().make_context(info_name, [*args], *more, **extra)
        except click.BadParameter as error:
            variable = error.param and error.param.envvar
            if not (isinstance(variable, str) and os.environ.pop(variable, "")):
                raise
            click.echo(f"ignored: {error.format_message()}", err=True)
            return self.make_context(info_name, args, *more, **extra)


@click.command(cls=Lenient, hidden=True)
@click.argument("server", type=int)
@click.argument("lock", type=click.Path(readable=False, path_type=Path))
@serve_options
def clients(server: int, lock: Path, **options: Any) -> None:
    """SERVER is the descriptor of a socket that listens, and LOCK the file that has its address."""
    listening = socket.socket(fileno=server)
    # A job that ends before we answer leaves its end on disk, under the number of this port.
    address = Address(*listening.getsockname())
    settings = replace(Settings(**options), listen=address, bind=None, logdir=(), log=())
    asyncio.run(_watch(settings, listening, lock))


async def _watch(settings: Settings, server: socket.socket, lock: Path) -> None:
    signalled: list[float] = []
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: signalled.append(time.monotonic()))
    async with exporter_alone(settings, listed=False, server=server) as exporter:
        if not (feed := exporter.deliveries.feed):
            return  # None of the chats can be used, and the log says why.
        feed.notifier.announced.since = None  # What made the client start us came before our start.
        feed.send(bool)  # An end that was left on disk has waited long enough.

        async def send_last(push: Push) -> None:
            """A container or a scheduler's job ends with its trainer, and takes us along."""
            if push.end and not exporter.monitor.live_runs():
                feed.send(bool)
                await feed.notifier.drain(SEND_SECONDS)

        exporter.after_push, live_at = send_last, time.monotonic()
        while time.monotonic() < (signalled[0] + SHUTDOWN_SECONDS if signalled else live_at + IDLE_SECONDS):
            await asyncio.sleep(0.5)
            if exporter.monitor.live_runs():
                live_at = time.monotonic()
            elif signalled:
                break
        lock.unlink(missing_ok=True)
        await exporter.ingest_outcomes()
    loop.remove_signal_handler(signal.SIGTERM)
    await send_unsent([] if signalled else usable_chats())
    lock.with_suffix(".log").unlink(missing_ok=True)
