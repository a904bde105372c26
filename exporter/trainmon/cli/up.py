"""`trainmon up`: the whole stack without Docker."""

import dataclasses
import os
import sys
from typing import Any
from urllib.parse import urlsplit

import click

from trainmon.cli.settings import Settings, option, serve_options
from trainmon.launch.bundle import PACKAGE
from trainmon.launch.programs import find_programs
from trainmon.launch.stack import Stack
from trainmon.launch.supervisor import LaunchError, Server
from trainmon.model.address import Address

PORT = click.IntRange(1, 65535)


def web_address(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("it must start with http:// or https:// and a host")  # no echo: it is a secret
    return text.strip()


@click.command()
@serve_options
@option("--prometheus-port", type=PORT, default=9090, metavar="PORT", help="Always on loopback.")
@option("--alertmanager-port", type=PORT, default=9093, metavar="PORT", help="Always on loopback.")
@option("--grafana-port", type=PORT, default=3000, metavar="PORT", help="On the same host as --listen.")
@option("--webhook-url", type=web_address, metavar="URL", help="Where Alertmanager posts alerts.")
def up(
    prometheus_port: int, alertmanager_port: int, grafana_port: int, webhook_url: str | None, **options: Any
) -> None:
    """Run the exporter with Prometheus, Alertmanager and Grafana, where they are installed."""
    settings = Settings(**options)
    programs = find_programs()
    if programs.alertmanager:
        settings = dataclasses.replace(settings, notify="off")
    stack = Stack(
        programs,
        exporter_for(settings, up.params),
        data_dir=settings.data_dir.absolute(),
        prometheus=Address("127.0.0.1", prometheus_port),
        alertmanager=Address("127.0.0.1", alertmanager_port),
        grafana=Address(settings.listen.host, grafana_port),
        webhook_url=webhook_url,
    )
    try:
        stack.run()
    except (LaunchError, OSError) as error:
        raise click.ClickException(str(error)) from None


def exporter_for(settings: Settings, params: list[click.Parameter]) -> Server:
    """`trainmon serve` with these settings. They travel as variables, since `ps` shows flags to everyone."""
    # By path: under `-m`, a script in the working directory named like a library is imported in its place.
    command = [sys.executable, str(PACKAGE / "__main__.py"), "serve", "--notify", settings.notify]
    env = dict(os.environ)
    for param in params:
        variable = param.envvar if isinstance(param.envvar, str) else next(iter(param.envvar or ()))
        env.pop(variable, None)
        value = getattr(settings, str(param.name), None)
        if param.multiple:  # a variable would be split at a colon or space inside a path
            command += [f"{param.opts[0]}={item}" for item in value or ()]
        elif value is not None:
            env[variable] = str(value)
    return Server("The exporter", command, env, settings.listen, "--listen", "/health")
