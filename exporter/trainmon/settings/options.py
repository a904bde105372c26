"""The exporter's settings. Flags beat `TRAINMON_*` variables, which beat the YAML file."""

import contextlib
import math
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import click

from trainmon.client.outcomes import state_directory
from trainmon.model.address import Address, is_loopback, web_address
from trainmon.model.tags import ROLES
from trainmon.settings.config_file import load_config, unknown_key
from trainmon.settings.dcgm import DCGM_OPTIONS, DcgmSettings, resolve_aliases

Command = TypeVar("Command", bound=Callable[..., Any])


@dataclass(frozen=True)
class Settings(DcgmSettings):
    logdir: tuple[Path, ...]
    log: tuple[str, ...]
    listen: Address
    data_dir: Path
    history_days: int
    history_mib: int
    alertmanager_url: str | None
    relay_url: str | None
    interval: float
    stall_after: float
    keep_ended: float
    tags: tuple[str, ...]
    max_tags: int
    max_series: int
    notify: str
    digest: float | None
    language: str
    token: str | None
    hostname: str
    public_url: str | None
    bind: str | None
    host_logdir: str | None
    local_page: str | None
    own_container: bool
    demo: bool
    no_discover: bool
    transient: bool = False  # The exporter lasts only as long as one job.

    @property
    def widened(self) -> bool:
        """Whether other hosts can reach the exporter. In a container the published address decides."""
        under_compose = self.bind and (self.own_container or self.host_logdir)
        hosts = [self.bind] if under_compose else [self.bind, self.listen.host]
        return not all(is_loopback(host) for host in hosts if host)

    @property
    def page(self) -> str:
        """The address at which people reach the exporter."""
        return (self.public_url or self.local_page or f"http://{self.listen.as_seen(self.hostname)}").rstrip(
            "/"
        )

    @property
    def refusal(self) -> str | None:
        """Why pushes are refused, if they are."""
        if self.token or not self.widened:
            return None
        by_bind = self.bind and not is_loopback(self.bind)
        cause = f"TRAINMON_BIND={self.bind}" if by_bind else f"listening on {self.listen}"
        return (
            f"{cause} means that other hosts can reach the exporter, so it refuses pushes; set TRAINMON_TOKEN"
        )


def option(flag: str, **details: Any) -> Callable[[Command], Command]:
    """An option that can also be given as a variable or a YAML key of the same name."""
    details.setdefault("envvar", "TRAINMON_" + flag[2:].upper().replace("-", "_"))
    details.setdefault("show_default", True)
    return click.option(flag, show_envvar=True, **details)


class Language(click.Choice):  # type: ignore[type-arg]
    """People also type a locale, such as `zh_CN.UTF-8`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(str(value).replace("-", "_").partition("_")[0], param, ctx)


class HomePath(click.Path):
    """A path in which `~` works, since no shell expands it in a YAML or `.env` file."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(Path(os.path.expanduser(value)), param, ctx)


class Seconds(click.types.FloatParamType):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds = 0.0
        with contextlib.suppress(ValueError):
            seconds = float(value)
        if not 0 < seconds < math.inf:  # NaN fails this too.
            self.fail(f"{value!r} is not a number of seconds above 0, such as 300", param, ctx)
        return seconds


class Duration(Seconds):
    """A time as Prometheus writes it, such as 90m or 1h30m. A bare number is of seconds."""

    name = "TIME"
    UNITS: ClassVar = {"s": 1, "m": 60, "h": 3600, "d": 86400}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = "".join(str(value).lower().split())
        text += "s" if text[-1:].isdigit() and not any(unit in text for unit in self.UNITS) else ""
        parts = re.findall(r"(\d+(?:\.\d+)?)([smhd])", text)
        seconds = sum(float(number) * self.UNITS[unit] for number, unit in parts)
        if "".join(map("".join, parts)) != text or not seconds:
            self.fail(f"{value!r} is not a time above 0, such as 30m or 2h", param, ctx)
        return float(seconds)


class TagChoice(click.types.StringParamType):
    name = "ROLE=NAME"
    envvar_list_splitter = ";"  # Metric names hold spaces and commas.

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        role, _, pattern = (part.strip() for part in str(value).partition("="))
        if not pattern:
            self.fail(f"{value!r} is not ROLE=NAME, such as loss=train/total", param, ctx)
        if role not in (*ROLES, "include", "exclude"):
            self.fail(unknown_key(role, (*ROLES, "include", "exclude")), param, ctx)
        return f"{role}={pattern}"


def url(text: str) -> str:
    try:
        return web_address(text)
    except ValueError as error:  # An older click would answer this by printing the secret address.
        raise click.BadParameter(str(error)) from None


DIRECTORY = HomePath(file_okay=False, readable=False, path_type=Path)
SECONDS = Seconds()

# fmt: off
CONFIG_OPTION = option("--config", type=HomePath(exists=True, dir_okay=False, path_type=Path), is_eager=True,
                       expose_value=False, callback=load_config, help="YAML file whose keys are these options.")
DATA_DIR_OPTION = option("--data-dir", type=DIRECTORY, default=state_directory,
                         show_default="~/.local/state/trainmon", help="Where trainmon keeps its own files.")
LANGUAGE_OPTION = option("--language", type=Language(["en", "zh"], case_sensitive=False), default="en",
                         help="Language of messages and advice.")
PUBLIC_URL_OPTION = option("--public-url", type=url, metavar="URL",
                           help="The address at which people reach this host's pages.")
PROMETHEUS_URL_OPTION = option("--prometheus-url", default="http://127.0.0.1:9090", metavar="URL",
                               help="Prometheus's address. The stack's own login is found in --data-dir.")
DIGEST_OPTION = option("--digest", type=Duration(), help="Send one progress message for all live runs this often, such as 2h.")
READING_OPTIONS: list[Callable[[Any], Any]] = [
    CONFIG_OPTION,
    option("--stall-after", type=SECONDS, default=120.0, metavar="SECONDS",
           help="The minimum time without progress that counts as a hang."),
    option("--tags", type=TagChoice(), multiple=True,
           help="Say what a metric name means (loss=G_loss), or give include=GLOB or exclude=GLOB. Repeatable."),
    option("--max-tags", type=click.IntRange(min=1), default=1000, metavar="N",
           help="Maximum number of metrics per run or rank."),
]
SERVE_OPTIONS: list[Callable[[Any], Any]] = [
    *READING_OPTIONS,
    option("--logdir", type=DIRECTORY, multiple=True, help="Directory of training logs. Repeatable."),
    option("--log", type=click.Path(readable=False), multiple=True, metavar="GLOB",
           help="Console logs to read, besides those under --logdir. Repeatable."),
    option("--no-discover", is_flag=True, help="Do not look for your own jobs among the processes that hold a GPU."),
    option("--listen", type=Address.parse, default="127.0.0.1:9400", metavar="HOST:PORT",
           help="Address to listen on. If other hosts can reach it, pushes and the page need a token."),
    DATA_DIR_OPTION,
    option("--history-days", type=click.IntRange(min=1), default=90, metavar="DAYS",
           help="How long the history keeps a run that is over."),
    option("--history-mib", type=click.IntRange(min=1), default=2048, metavar="MIB",
           help="The history's size limit. The oldest runs go first."),
    option("--alertmanager-url", metavar="URL", help="An Alertmanager whose alerts the page shows too."),
    option("--relay-url", type=url, metavar="URL", help="The relay that sends this exporter's alerts."),
    option("--interval", type=SECONDS, default=3.0, metavar="SECONDS", help="Time between polls."),
    option("--keep-ended", type=SECONDS, default=3600.0, metavar="SECONDS",
           help="How long a run stays in /metrics once it is over."),
    option("--max-series", type=click.IntRange(min=1), default=20_000, metavar="N",
           help="Maximum number of series about runs in one scrape."),
    option("--notify", type=click.Choice(["direct", "off"]), default="direct",
           help="Whether to send to the configured chats without Alertmanager."),
    DIGEST_OPTION,
    LANGUAGE_OPTION,
    option("--token", help="Secret that pushes, the page and the API need. Prefer the variable: `ps` shows flags."),
    option("--hostname", envvar=["TRAINMON_HOSTNAME", "NODE_NAME"], default=socket.gethostname,
           show_default=False, help="This host's name in labels and messages."),
    PUBLIC_URL_OPTION,
    *DCGM_OPTIONS,
    # Compose sets these three, to say what the container looks like from its host.
    option("--bind", hidden=True),
    option("--host-logdir", hidden=True),
    option("--local-page", hidden=True),
    option("--demo", type=bool, default=False, hidden=True),  # `trainmon demo` sets it.
    option("--own-container", type=bool, default=False, hidden=True),  # The image sets it.
]
# fmt: on


def serve_options(command: Command) -> Command:
    """Give a command `serve`'s options, which arrive as the keyword arguments of `Settings`."""
    command = resolve_aliases(command)
    for add_option in reversed(SERVE_OPTIONS):
        command = add_option(command)
    return command


def reading_options(command: Command) -> Command:
    """Give a command the options that decide how logs are read."""
    for add_option in reversed(READING_OPTIONS):
        command = add_option(command)
    return command
