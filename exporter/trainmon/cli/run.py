"""`trainmon run`: runs a training command and watches it."""

import asyncio
import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trainmon.app import Exporter, exporting
from trainmon.client.exporter_client import ExporterClient
from trainmon.client.run import disabled
from trainmon.client.sender import Sender
from trainmon.model.address import Address
from trainmon.model.errors import SourceError
from trainmon.model.secrets import mask
from trainmon.notify.chat_settings import read_chats
from trainmon.settings.options import Settings, option, serve_options
from trainmon.storage.lone_runs import new_folder
from trainmon.terminal.finding_text import print_failure
from trainmon.web.server import ListenError
from trainmon.wrapper.attempts import Attempts, Result
from trainmon.wrapper.front import fork_watcher

log = logging.getLogger(__name__)

CANNOT_RUN, NOT_FOUND = 126, 127  # A shell has the same statuses.


@click.command(context_settings={"allow_interspersed_args": False})
@option("--name", envvar="TRAINMON_RUN", metavar="RUN", help="The run's name, whatever the job calls it.")
@option("--restarts", type=click.IntRange(min=0), default=0, metavar="N",
        help="Restart a crashed or hung job up to N times, where that can cure it.")  # fmt: skip
@serve_options
@click.argument("command", nargs=-1, required=True)
def run(name: str | None, restarts: int, command: tuple[str, ...], **options: Any) -> None:
    """Run a training command and watch it. With no exporter to report to, watch it alone."""
    settings = Settings(**options)
    if click.get_current_context().get_parameter_source("listen") is ParameterSource.DEFAULT:
        # It takes a port of its own, since another job that reported here would lose its watcher when this one ends.
        settings = replace(settings, listen=Address("127.0.0.1", 0))
    try:
        if disabled():
            os.execvp(command[0], command)
        announces = settings.notify == "direct" and bool(read_chats(os.environ).chats)
        front = fork_watcher()
        attempts = Attempts(command, name, restarts, front, announces=announces, language=settings.language)
        front.listen(attempts.on_signal)
        front.ended(asyncio.run(_run(attempts, settings)))
    except (ListenError, SourceError) as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        log.error("cannot run %s: %s", command[0], error.strerror)
        sys.exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)


async def _run(attempts: Attempts, settings: Settings) -> int:
    loop = asyncio.get_running_loop()
    client = ExporterClient(token=settings.token)
    if not (fault := await asyncio.to_thread(client.fault)):
        log.info("%s reports to %s/monitor", attempts.name, mask(client.url))
        ended = partial(_print_and_report, loop, settings)
        return await asyncio.to_thread(attempts.run, client, lambda _: None, ended)
    folder = new_folder(settings.data_dir, settings.history_days)
    async with exporting(replace(settings, data_dir=folder, transient=True)) as exporter:
        client = ExporterClient(f"http://{exporter.address.local}", settings.token)
        log.info("%s, so this command watches %s itself: %s/monitor", fault, attempts.name, client.url)

        def watch(directory: str) -> None:
            loop.call_soon_threadsafe(exporter.watch, Path(directory))

        return await asyncio.to_thread(attempts.run, client, watch, partial(_print_end, settings))


@contextlib.asynccontextmanager
async def _own_exporter(settings: Settings) -> AsyncIterator[Exporter]:
    with tempfile.TemporaryDirectory(prefix="trainmon-") as data_dir:
        async with exporting(replace(settings, data_dir=Path(data_dir), transient=True)) as exporter:
            yield exporter


def _print_end(settings: Settings, result: Result) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone.
        if result.end.diagnosis:
            print_failure(result.end.diagnosis, result.sender.about.config, settings.language, err=True)
        if result.end.action:
            log.warning("%s", result.end.action.in_language(settings.language))


def _print_and_report(loop: asyncio.AbstractEventLoop, settings: Settings, result: Result) -> None:
    _print_end(settings, result)
    if not result.sender.delivered:
        asyncio.run_coroutine_threadsafe(_report_to_ourselves(settings, result), loop).result()


async def _report_to_ourselves(settings: Settings, result: Result) -> None:
    """The exporter went away during the run, so nobody else will notify."""
    alone = replace(settings, listen=Address("127.0.0.1", 0), logdir=(), log=())
    async with _own_exporter(alone) as exporter:
        sender = Sender(
            ExporterClient(f"http://{exporter.address}", settings.token),
            result.sender.details["run"],
            launcher=True,
        )
        sender.about = result.sender.about
        sender.close(result.end)
        sender.start()
        await asyncio.to_thread(sender.wait)
