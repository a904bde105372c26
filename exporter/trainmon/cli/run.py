"""`trainmon run`: runs a training command and watches it."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from trainmon.app import Exporter, exporting
from trainmon.client.exporter_client import ExporterClient
from trainmon.client.run import disabled
from trainmon.client.sender import Sender
from trainmon.model.address import Address
from trainmon.model.errors import SourceError
from trainmon.model.finding import Kind, Localized
from trainmon.model.runbooks import FOR_END, FOR_KIND
from trainmon.model.secrets import mask
from trainmon.model.translations import translated
from trainmon.notify.chat import Chat
from trainmon.notify.chat_settings import read_chats, usable_chats
from trainmon.notify.job_messages import JobMessages
from trainmon.notify.message import Links, reachable
from trainmon.notify.notifier import Notifier
from trainmon.notify.unsent import files_of, send_unsent
from trainmon.settings.options import Settings, option, serve_options
from trainmon.storage.lone_runs import folder_name, leave_address, names_beside, new_folder
from trainmon.terminal.layout import print_failure
from trainmon.web.server import ListenError
from trainmon.wrapper.attempts import Attempts
from trainmon.wrapper.front import Orphan, fork_watcher
from trainmon.wrapper.senders import Result, Senders
from trainmon.wrapper.stopping import STOPPABLE, StopOn

log = logging.getLogger(__name__)

CANNOT_RUN, NOT_FOUND = 126, 127  # A shell has the same statuses.
FIRST_OPTIONS = ("name", "restarts", "stop_on", "stall_after", "language", "digest", "tags", "notify")
FINDING_MESSAGE_SECONDS = 120.0
# The next command may shut the machine down. With --stop-on it surely does.
END_MESSAGE_SECONDS, LONG_END_MESSAGE_SECONDS = 45.0, 400.0
ENDS = (*FOR_END.values(), FOR_KIND["failure"])
CHAT_IS_DOWN = Localized(
    "a chat has not taken the last message, so this waits up to {:.0f} s more; Ctrl-C ends the wait",
    "聊天渠道尚未接收最后一条消息，最多再等 {:.0f} 秒；按 Ctrl-C 可结束等待",
)
KEPT = Localized(
    "the last message is kept, and will be sent when the chat answers",
    "最后一条消息已保存，聊天渠道恢复后会发出",
)
REPORTS_TO = Localized("{name} reports to {url}/monitor", "{name} 上报到 {url}/monitor")
TAKES_OVER = Localized(
    "the process that watched the job was killed, so this one watches it now",
    "监控任务的进程已被终止，现由本进程接管",
)
WATCHES_ALONE = Localized(
    "{fault}, so this command watches {name} itself: {url}/monitor",
    "没有可用的 exporter（{fault}），由本命令自行监控 {name}：{url}/monitor",
)


class RunCommand(click.Command):
    """Most of its options are the exporter's, and matter only when it watches alone."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        records = {each.name: record for each in options if (record := each.get_help_record(ctx))}
        with formatter.section("Options"):
            formatter.write_dl([records[name] for name in FIRST_OPTIONS])
        formatter.write_paragraph()
        formatter.write_text("When no exporter answers, it takes the options of `trainmon serve --help` too.")


def kinds(text: str) -> tuple[Kind, ...]:
    given = [word.replace("-", "_") for word in re.split(r"[\s,，]+", text.lower()) if word]
    for word in given:
        if word not in STOPPABLE:
            raise click.BadParameter(f"{word!r} is no kind of finding. The kinds are {', '.join(STOPPABLE)}")
    return tuple(kind for kind in STOPPABLE if kind in given)


@click.command(cls=RunCommand, context_settings={"allow_interspersed_args": False})
@option(
    "--name", envvar="TRAINMON_RUN", metavar="RUN", help="The run's name. It overrides a name in the code."
)
@option("--restarts", type=click.IntRange(min=0), default=0, metavar="N",
        help="Restart a crashed or hung job up to N times, where that can cure it.")  # fmt: skip
@option("--stop-on", type=kinds, multiple=True, metavar="KIND,...",
        help="Stop the job on these findings, such as non_finite,divergence,stall. The message is sent first.")  # fmt: skip
@serve_options
@click.argument("command", nargs=-1, required=True)
def run(
    name: str | None,
    restarts: int,
    stop_on: tuple[tuple[Kind, ...], ...],
    command: tuple[str, ...],
    **options: Any,
) -> None:
    """Run a training command and watch it. It needs no exporter, but reports to one that answers."""
    settings = alone(Settings(**options))
    try:
        if disabled():
            os.execvp(command[0], command)
        chats = read_chats(os.environ).chats if settings.notify == "direct" else []
        folder, front = folder_name(), fork_watcher()
        if front.orphan:
            log.warning("%s", TAKES_OVER.in_language(settings.language))
        senders = Senders(command, name, front, announces=bool(chats))
        attempts = Attempts(command, senders, restarts, front, settings.language)
        front.listen(attempts.on_signal)
        status = asyncio.run(_run(attempts, settings, chats, sum(stop_on, ()), folder, front.orphan))
        front.ended(status)
        seconds = LONG_END_MESSAGE_SECONDS if stop_on else END_MESSAGE_SECONDS
        if (
            not asyncio.run(
                wait_for_chats(
                    chats, seconds, settings.language, lambda: attempts.interrupted, insists=bool(stop_on)
                )
            )
            and not front.orphan
        ):
            front.leave(status)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            asyncio.run(send_unsent(chats))
        front.exit(status)
    except (ListenError, SourceError) as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        log.error("cannot run %s: %s", command[0], error.strerror)
        sys.exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)


def alone(settings: Settings) -> Settings:
    """It takes a port of its own, since another job that reported here would lose its watcher when this one ends."""
    is_chosen = click.get_current_context().get_parameter_source("listen") is not ParameterSource.DEFAULT
    return settings if is_chosen else replace(settings, listen=Address("127.0.0.1", 0))


@contextlib.asynccontextmanager
async def exporter_alone(
    settings: Settings, *, listed: bool, name: str = "", server: socket.socket | None = None
) -> AsyncIterator[Exporter]:
    """An exporter for one job. If it is `listed`, `trainmon status` finds it, and the next exporter takes its history."""
    with contextlib.ExitStack() as cleanup:
        if listed:
            folder = new_folder(settings.data_dir, settings.history_days, name or folder_name())
        else:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trainmon-")))
        async with exporting(replace(settings, data_dir=folder, transient=True), server) as exporter:
            if listed:  # A name that a message gives, such as `tune~2`, must not be an earlier run's.
                exporter.monitor.registry.elsewhere = await asyncio.to_thread(names_beside, folder)
            leave_address(folder, f"http://{exporter.address.local}")
            yield exporter


async def _run(
    attempts: Attempts,
    settings: Settings,
    chats: list[Chat],
    stop_on: tuple[Kind, ...],
    name: str,
    orphan: Orphan | None,
) -> int:
    loop, language = asyncio.get_running_loop(), settings.language
    client, senders = ExporterClient(token=settings.token), attempts.senders
    async with contextlib.AsyncExitStack() as stack:
        exporter = None
        if fault := await asyncio.to_thread(client.fault):
            if orphan and orphan.url != client.url:  # The job's own client knows only that address.
                settings = replace(
                    settings, listen=Address(settings.listen.host, urlsplit(orphan.url).port or 0)
                )
            exporter = await stack.enter_async_context(exporter_alone(settings, listed=True, name=name))
            client = ExporterClient(f"http://{exporter.address.local}", settings.token)
            log.info(
                "%s",
                WATCHES_ALONE.in_language(language).format(
                    fault=translated(fault).in_language(language), name=senders.name, url=client.url
                ),
            )
        else:
            usable_chats()  # It says what is wrong with their settings, as an exporter of our own would.
            log.info("%s", REPORTS_TO.in_language(language).format(name=senders.name, url=mask(client.url)))
        links = Links(settings.public_url or reachable(mask(client.url)))
        # An exporter of our own has the chats.
        notifier = Notifier([] if exporter else chats, language, links, transient=True)
        messages = JobMessages(client.url, client.token, lambda: senders.job, notifier, language)
        stack.push_async_callback(messages.close)
        stack.callback(asyncio.create_task(messages.follow(settings.digest)).cancel)

        def watch(directory: str) -> None:
            if exporter:
                loop.call_soon_threadsafe(exporter.watch, Path(directory))

        def announce(kind: Kind) -> Future[None]:
            sent = messages.wait_until_sent([FOR_KIND[kind]], FINDING_MESSAGE_SECONDS)
            return asyncio.run_coroutine_threadsafe(sent, loop)

        def report(result: Result) -> None:
            if not exporter:
                asyncio.run_coroutine_threadsafe(_report_to_ourselves(settings, result), loop).result()

        senders.connect(client, report)
        status = await asyncio.to_thread(
            attempts.run, watch, partial(_print_end, settings), StopOn(stop_on, announce)
        )
        # The next command may shut the machine down. An exporter of our own sends what is left as it stops.
        if stop_on and not exporter:
            await messages.wait_until_sent(ENDS, LONG_END_MESSAGE_SECONDS, lambda: attempts.interrupted)
        return status


async def wait_for_chats(
    chats: list[Chat],
    seconds: float,
    language: str,
    interrupted: Callable[[], bool] = bool,
    *,
    insists: bool = False,
) -> bool:
    """Return whether all has left. If an earlier job already waits for that chat, this one does only if it `insists`."""
    if not any(map(files_of, chats)):
        return True
    log.warning("%s", CHAT_IS_DOWN.in_language(language).format(seconds))
    deadline, sending = time.monotonic() + seconds, asyncio.create_task(send_unsent(chats))
    while any(map(files_of, chats)):
        if time.monotonic() > deadline or interrupted() or (sending.done() and not insists):
            log.warning("%s", KEPT.in_language(language))
            return False
        await asyncio.sleep(0.2)
    return True


def _print_end(settings: Settings, result: Result) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone.
        if result.end.diagnosis:
            print_failure(result.end.diagnosis, result.sender.about.config, settings.language, err=True)
        if result.end.action:
            log.warning("%s", result.end.action.in_language(settings.language))


async def _report_to_ourselves(settings: Settings, result: Result) -> None:
    """The exporter went away during the run, so nobody else will notify."""
    own = replace(settings, listen=Address("127.0.0.1", 0), logdir=(), log=())
    async with exporter_alone(own, listed=False) as exporter:
        sender = Sender(
            ExporterClient(f"http://{exporter.address}", settings.token),
            result.sender.details["run"],
            launcher=True,
        )
        sender.about = result.sender.about
        sender.close(result.end)
        sender.start()
        await asyncio.to_thread(sender.wait)
