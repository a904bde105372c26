"""`trainmon doctor`: checks the set-up, and gives the fix for what is wrong."""

import logging
import os
import textwrap
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import click

from trainmon.cli.up import up
from trainmon.doctor.chats import check_chats
from trainmon.doctor.files import check_files
from trainmon.doctor.gpus import check_gpus
from trainmon.doctor.servers import Port, check_exporter, check_ports, check_prometheus
from trainmon.doctor.verdict import Verdict
from trainmon.model.address import Address
from trainmon.model.errors import SourceError
from trainmon.notify.chat_settings import WEBHOOK
from trainmon.settings.dcgm import resolve_aliases
from trainmon.settings.options import SECONDS, Settings, option

COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}
MARGIN = 11


class Section(threading.Thread):
    """One group of checks. It is a daemon thread, since a driver or a mount may hang it."""

    def __init__(self, title: str, check: Callable[[], Iterable[Verdict]], if_hung: str) -> None:
        super().__init__(name=title, daemon=True)
        self._check, self._if_hung = check, if_hung
        self._verdicts: list[Verdict] = []

    def run(self) -> None:
        try:
            for verdict in self._check():
                self._verdicts.append(verdict)
        except SourceError as error:
            self._verdicts.append(Verdict("problem", str(error)))
        except Exception as error:
            self._verdicts.append(Verdict("problem", f"this check failed with {type(error).__name__}"))

    def verdicts(self, deadline: float) -> list[Verdict]:
        self.join(max(0, deadline - time.monotonic()))
        hung = [Verdict("problem", f"no answer in time; {self._if_hung}")] if self.is_alive() else []
        return self._verdicts + hung


@click.command(params=[*up.params])
@option("--prometheus-url", metavar="URL", help="A Prometheus other than that of `trainmon up`.")
@option("--patience", type=SECONDS, default=30.0, metavar="SECONDS", help="How long a check may take.")
@resolve_aliases
def doctor(
    prometheus_port: int,
    alertmanager_port: int,
    grafana_port: int,
    webhook_url: str | None,
    remote_write_url: str | None,
    prometheus_url: str | None,
    patience: float,
    **options: Any,
) -> None:
    """Check the set-up, and say how to fix it.

    It looks at the driver, log directories, ports, the exporter, Prometheus and the chat settings.
    Give it the options that you give `up` or `serve`. It exits with 1 if it finds a problem.
    """
    logging.disable()  # Log lines would only repeat the report.
    settings = Settings(**options)
    prometheus = Address("127.0.0.1", prometheus_port)
    ports = [
        Port("the exporter", settings.listen, "--listen"),
        Port("Prometheus", prometheus, "--prometheus-port"),
        Port("Alertmanager", Address("127.0.0.1", alertmanager_port), "--alertmanager-port"),
        Port("Grafana", Address(settings.listen.host, grafana_port), "--grafana-port"),
    ]
    url, slow = prometheus_url or f"http://{prometheus}", "restart the server, or raise --patience"
    chats = os.environ | ({WEBHOOK: webhook_url} if webhook_url else {})
    sections = [
        Section("GPUs", lambda: check_gpus(settings), "the driver hangs: see dmesg, and reboot"),
        Section("Files", lambda: check_files(settings), "check the mounts, or raise --patience"),
        Section("Ports", lambda: check_ports(ports), slow),
        Section("Exporter", lambda: check_exporter(settings), slow),
        Section("Prometheus", lambda: check_prometheus(url, chosen=bool(prometheus_url)), slow),
        Section("Chats", lambda: check_chats(chats), "raise --patience"),
    ]
    deadline, problems = time.monotonic() + patience, 0
    for section in sections:
        section.start()
    for section in sections:
        click.secho(section.name, bold=True)
        for verdict in section.verdicts(deadline):
            _show(verdict)
            if verdict.level == "problem":
                problems += 1
    click.echo(f"\nProblems: {problems or 'none'}")
    raise SystemExit(int(problems > 0))


def _show(verdict: Verdict) -> None:
    click.echo(click.style(f"  {verdict.level}".ljust(MARGIN), COLOURS[verdict.level]) + verdict.text)
    for detail in verdict.details:
        click.echo(
            textwrap.fill(detail, 110, initial_indent=" " * MARGIN, subsequent_indent=" " * (MARGIN + 2))
        )
