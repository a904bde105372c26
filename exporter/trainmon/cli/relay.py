"""`trainmon relay`: forward Alertmanager's alerts to the chats."""

import asyncio
import logging
import os
import signal
import time
from pathlib import Path
from typing import Any

import click
from aiohttp import hdrs, web

from trainmon.model.address import Address, is_loopback
from trainmon.model.finding import Localized
from trainmon.model.translations import translated
from trainmon.notify.alert import Alert
from trainmon.notify.chat import Answer, Chat
from trainmon.notify.chat_settings import NO_CHAT, read_chats, usable_chats
from trainmon.notify.details import Exporters, exporter_choice
from trainmon.notify.message import Item, Links, Message, reachable
from trainmon.notify.notifier import Notifier
from trainmon.notify.prometheus import OwnRules
from trainmon.notify.relay import Relay
from trainmon.notify.unsent import send_unsent
from trainmon.settings.options import DIGEST_OPTION, LANGUAGE_OPTION, PUBLIC_URL_OPTION, HomePath, option, url
from trainmon.sources.prometheus_api import Prometheus
from trainmon.web.access import Access
from trainmon.web.metrics.exposition import CONTENT_TYPE, render
from trainmon.web.metrics.host_samples import process_samples
from trainmon.web.server import ListenError, serving

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 2**20
SHUTDOWN_TIMEOUT = 5.0  # Docker kills a container ten seconds after it asks it to stop.
DELIVERED = Localized("{}: delivered ({})", "{}：已送达（{}）")
FAILED = Localized("{}: FAILED ({})", "{}：发送失败（{}）")
SAMPLE_TITLE = Localized("Test message", "测试消息")
SAMPLE = Localized("Alerts will arrive here. Nothing is wrong.", "告警将发送到这里。目前没有任何问题。")


@click.command()
@option(
    "--listen",
    envvar="TRAINMON_RELAY_LISTEN",
    type=Address.parse,
    default="127.0.0.1:9401",
    metavar="HOST:PORT",
    help="Where Alertmanager posts, at /alerts. If there is a token, posts need it.",
)
@option(
    "--exporter",
    envvar="TRAINMON_EXPORTERS",
    type=exporter_choice,
    multiple=True,
    metavar="HOST:PORT",
    default=["127.0.0.1:9400"],
    help="An exporter that may be asked for evidence and advice, as Prometheus "
    "names it. HOST may be a network, such as 10.0.0.0/24. Repeatable.",
)
@option(
    "--targets",
    type=HomePath(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Prometheus's targets files, whose exporters may be asked too.",
)
@option("--token", help="The exporters' token. Prefer the variable: `ps` shows flags.")
@LANGUAGE_OPTION
@DIGEST_OPTION
@PUBLIC_URL_OPTION
@option("--grafana-url", type=url, metavar="URL", help="Link to this Grafana, not to the page.")
@option(
    "--prometheus-url", type=url, metavar="URL", help="Asked for the value when a rule of your own fires."
)
@option("--heartbeat-url", type=url, metavar="URL", help="Fetched every minute while alerting works.")
@option(
    "--state-file",
    type=HomePath(dir_okay=False, path_type=Path),
    help="Keeps what has been sent and what is waiting over a restart.",
)
@click.option("--test", is_flag=True, help="Send a sample, say what each chat answered, and exit.")
# The stack sets these: its own addresses for links, and whether only its containers can reach the relay.
@option("--local-page", hidden=True)
@option("--local-grafana", hidden=True)
@option("--unpublished", type=bool, default=False, hidden=True)
def relay(listen: Address, exporter: tuple[Address, ...], test: bool, **options: Any) -> None:
    """Send Alertmanager's alerts to the chats. Set them with TRAINMON_FEISHU_URL and the like."""
    only = f"http://{exporter[0]}" if len(exporter) == 1 and "/" not in exporter[0].host else None
    public = options["public_url"]
    links = Links(
        public or reachable(options["local_page"] or (None if options["unpublished"] else only)),
        options["grafana_url"] or (None if public else reachable(options["local_grafana"])),
    )
    if test:
        raise SystemExit(_test(options["language"], links))
    widened = not (options["unpublished"] or is_loopback(listen.host))
    if widened and not options["token"]:
        raise click.UsageError("other hosts could post to this address, so set TRAINMON_TOKEN")
    if not (chats := usable_chats()):
        log.info("%s", NO_CHAT)

    async def run() -> None:
        exporters, state = Exporters(exporter, options["token"], options["targets"]), options["state_file"]
        rules = OwnRules(Prometheus(options["prometheus_url"]) if options["prometheus_url"] else None)
        notifier = Notifier(chats, options["language"], links, transient=not state)
        relay = Relay(notifier, exporters, rules, options["heartbeat_url"], state)
        digests = notifier.send_digests(options["digest"], exporters.live_runs)
        tasks = [*map(asyncio.create_task, (digests, send_unsent(chats)))]
        await _serve(relay, listen, Access(options["token"], widened))
        for task in tasks:
            task.cancel()
        await notifier.close(SHUTDOWN_TIMEOUT)

    try:
        asyncio.run(run())
    except ListenError as error:
        raise click.ClickException(str(error)) from None


async def _serve(relay: Relay, listen: Address, access: Access) -> None:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def metrics(request: web.Request) -> web.Response:
        if "X-Prometheus-Scrape-Timeout-Seconds" in request.headers:  # Only Prometheus sends this header.
            relay.scrapes.note(time.time())
        return web.Response(
            body=render([*relay.samples(), *process_samples()]), headers={hdrs.CONTENT_TYPE: CONTENT_TYPE}
        )

    app = web.Application(middlewares=[access.middleware()], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/health", health), web.get("/metrics", metrics), *relay.routes()])
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(app, listen):
        log.info("relaying from http://%s/alerts", listen)
        await stop.wait()


def _test(language: str, links: Links) -> int:
    found = read_chats(os.environ)
    if not (found.chats or found.faults):
        raise click.ClickException(translated(NO_CHAT).in_language(language))
    alerts = [Alert({"alertname": "Test"})]
    item = Item(time.time(), SAMPLE.in_language(language))
    message = Message(
        SAMPLE_TITLE.in_language(language), "neutral", language, [item], links.to(alerts), alerts
    )

    async def send(chats: list[Chat]) -> list[Answer]:
        return await asyncio.gather(*(chat.send(message) for chat in chats))

    answers = asyncio.run(send(found.chats))
    for chat, answer in zip(found.chats, answers, strict=True):
        verdict = DELIVERED if answer.delivered else FAILED
        click.echo(verdict.in_language(language).format(chat.name, answer.text))
    for complaint in (*found.faults, *found.doubts):
        click.echo(translated(complaint).in_language(language))
    return int(bool(found.faults) or not all(answer.delivered for answer in answers))
