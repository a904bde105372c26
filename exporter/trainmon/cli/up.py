"""`trainmon up`: the whole stack without Docker."""

import dataclasses
import os
import socket
import sys
from typing import Any

import click

from trainmon.model.address import Address
from trainmon.model.chats import WEBHOOK
from trainmon.model.finding import Localized
from trainmon.model.translations import translated
from trainmon.notify.chat_settings import read_chats
from trainmon.settings.options import Settings, option, serve_options, url
from trainmon.sources.login import LOGIN
from trainmon.up.bundle import PACKAGE
from trainmon.up.programs import find_programs
from trainmon.up.services import Stack
from trainmon.up.supervisor import LaunchError, Server

PORT = click.IntRange(1, 65535)
EXPORTER, RELAY = Localized("The exporter", "Exporter"), Localized("The relay", "Relay")


# The script is run by path: under `-m`, a file in the working directory could shadow a library.
TRAINMON = (sys.executable, str(PACKAGE / "__main__.py"))


@click.command()
@serve_options
@option("--prometheus-port", type=PORT, default=9090, metavar="PORT", help="It listens on 127.0.0.1.")
@option("--alertmanager-port", type=PORT, default=9093, metavar="PORT", help="It listens on 127.0.0.1.")
@option("--grafana-port", type=PORT, default=3000, metavar="PORT", help="On the same host as --listen.")
@option("--webhook-url", type=url, metavar="URL", help="A plain webhook that alerts are posted to.")
@option(
    "--remote-write-url", type=url, metavar="URL", help="A long-term store that Prometheus also writes to."
)
def up(
    prometheus_port: int,
    alertmanager_port: int,
    grafana_port: int,
    webhook_url: str | None,
    remote_write_url: str | None,
    **options: Any,
) -> None:
    """Run the whole stack without Docker.

    That is the exporter, with Prometheus, Alertmanager and Grafana where they are installed.
    """
    settings = Settings(**options)
    if webhook_url:
        os.environ[WEBHOOK] = webhook_url
    found = read_chats(os.environ)
    if found.faults:
        raise click.UsageError(translated(found.faults[0]).in_language(settings.language))
    programs = find_programs()
    prometheus, grafana = Address("127.0.0.1", prometheus_port), Address(settings.listen.host, grafana_port)
    relay = relay_for(settings, prometheus, grafana if programs.grafana else None)
    if programs.alertmanager:
        settings = dataclasses.replace(
            settings,
            notify="off",
            alertmanager_url=f"http://127.0.0.1:{alertmanager_port}",
            relay_url=f"http://{relay.address}",
        )
    stack = Stack(
        programs,
        exporter_for(settings, up.params),
        relay,
        data_dir=settings.data_dir.absolute(),
        prometheus=prometheus,
        alertmanager=Address("127.0.0.1", alertmanager_port),
        grafana=grafana,
        page=settings.page,
        remote_write_url=remote_write_url,
        language=settings.language,
        token=settings.token,
    )
    try:
        stack.run()
    except LaunchError as error:
        raise click.ClickException(error.words.in_language(settings.language)) from None
    except OSError as error:
        raise click.ClickException(str(error)) from None


def exporter_for(settings: Settings, params: list[click.Parameter]) -> Server:
    """Build the `trainmon serve` process. Settings go in variables, since `ps` shows flags to everyone."""
    command = [*TRAINMON, "serve", "--notify", settings.notify]
    env = dict(os.environ)
    for param in params:
        variable = param.envvar if isinstance(param.envvar, str) else next(iter(param.envvar or ()))
        if variable != WEBHOOK:  # The webhook is a chat, and the exporter reads it from the environment.
            env.pop(variable, None)
        value = getattr(settings, str(param.name), None)
        if param.multiple:  # A variable would be split at a colon or a space in a path.
            command += [f"{param.opts[0]}={item}" for item in value or ()]
        elif value is not None:
            env[variable] = str(value)
    return Server(EXPORTER, command, env, settings.listen, "--listen", "/health")


def relay_for(settings: Settings, prometheus: Address, grafana: Address | None) -> Server:
    """Build the relay's process. Only Alertmanager and Prometheus call it, so any free port will do."""
    address = Address("127.0.0.1", free_port())
    given = {
        "RELAY_LISTEN": address,
        "EXPORTERS": settings.listen.local,
        "TARGETS": settings.data_dir.absolute() / "targets",
        "TOKEN": settings.token,
        "LANGUAGE": settings.language,
        "DIGEST": settings.digest,
        "PUBLIC_URL": settings.public_url,
        "LOCAL_PAGE": settings.page,
        "PROMETHEUS_URL": f"http://{prometheus}",
        "LOGIN_DIR": settings.data_dir.absolute() / LOGIN,
        "LOCAL_GRAFANA": grafana and f"http://{grafana.as_seen(settings.hostname)}",
        "STATE_FILE": settings.data_dir.absolute() / "relay.json",
    }
    env = os.environ | {f"TRAINMON_{name}": str(value or "") for name, value in given.items()}
    return Server(RELAY, [*TRAINMON, "relay"], env, address, "another start", "/health")


def free_port(wanted: int = 0) -> int:
    """Return the wanted port if it is free, and else any other."""
    try:
        probe = socket.create_server(("127.0.0.1", wanted))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])
