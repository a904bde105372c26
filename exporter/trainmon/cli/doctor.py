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
from trainmon.doctor.servers import Port, check_exporter, check_ports, check_prometheus, exporters_chats
from trainmon.doctor.verdict import Verdict, problem
from trainmon.model.address import Address
from trainmon.model.chats import WEBHOOK
from trainmon.model.errors import SourceError
from trainmon.model.finding import Localized
from trainmon.model.translations import translated
from trainmon.settings.dcgm import resolve_aliases
from trainmon.settings.options import SECONDS, Settings, option
from trainmon.terminal.layout import padded

LEVELS = {
    "ok": (Localized("ok", "正常"), "green"),
    "note": (Localized("note", "提示"), "yellow"),
    "problem": (Localized("problem", "问题"), "red"),
}
MARGIN = 11
HUNG_DRIVER = Localized("the driver hangs: see dmesg, and reboot", "驱动卡住了：请查看 dmesg 并重启主机")
HUNG_MOUNT = Localized("check the mounts, or raise --patience", "请检查挂载，或调大 --patience")
HUNG_SERVER = Localized("restart the server, or raise --patience", "请重启该服务，或调大 --patience")
SLOW = Localized("raise --patience", "请调大 --patience")


class Section(threading.Thread):
    """One group of checks. It is a daemon thread, since a driver or a mount may hang it."""

    def __init__(self, title: Localized, check: Callable[[], Iterable[Verdict]], if_hung: Localized) -> None:
        super().__init__(name=title.en, daemon=True)
        self.title, self._check, self._if_hung = title, check, if_hung
        self._verdicts: list[Verdict] = []

    def run(self) -> None:
        try:
            for verdict in self._check():
                self._verdicts.append(verdict)
        except SourceError as error:
            self._verdicts.append(problem(*translated(str(error))))
        except Exception as error:
            name = type(error).__name__
            self._verdicts.append(problem(f"this check failed with {name}", f"这项检查出错：{name}"))

    def verdicts(self, deadline: float) -> list[Verdict]:
        self.join(max(0, deadline - time.monotonic()))
        hung = problem(f"no answer in time; {self._if_hung.en}", f"等待超时；{self._if_hung.zh}")
        return self._verdicts + ([hung] if self.is_alive() else [])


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
        Port("Prometheus", prometheus, "--prometheus-port", settings.data_dir),
        Port(
            "Alertmanager", Address("127.0.0.1", alertmanager_port), "--alertmanager-port", settings.data_dir
        ),
        Port("Grafana", Address(settings.listen.host, grafana_port), "--grafana-port"),
    ]
    url = prometheus_url or f"http://{prometheus}"
    chats = os.environ | ({WEBHOOK: webhook_url} if webhook_url else {})
    sections = [
        Section(Localized("GPUs", "GPU"), lambda: check_gpus(settings), HUNG_DRIVER),
        Section(Localized("Files", "文件"), lambda: check_files(settings), HUNG_MOUNT),
        Section(Localized("Ports", "端口"), lambda: check_ports(ports), HUNG_SERVER),
        Section(Localized("Exporter", "Exporter"), lambda: check_exporter(settings), HUNG_SERVER),
        Section(
            Localized("Prometheus", "Prometheus"),
            lambda: check_prometheus(url, bool(prometheus_url), settings.data_dir),
            HUNG_SERVER,
        ),
        Section(Localized("Chats", "通知渠道"), lambda: check_chats(chats, exporters_chats(settings)), SLOW),
    ]
    deadline, problems = time.monotonic() + patience, 0
    for section in sections:
        section.start()
    for section in sections:
        click.secho(section.title.in_language(settings.language), bold=True)
        for verdict in section.verdicts(deadline):
            _show(verdict, settings.language)
            if verdict.level == "problem":
                problems += 1
    total = Localized(
        f"Problems: {problems or 'none'}", f"发现 {problems} 个问题" if problems else "没有发现问题"
    )
    click.echo(f"\n{total.in_language(settings.language)}")
    raise SystemExit(int(problems > 0))


def _show(verdict: Verdict, language: str) -> None:
    level, colour = LEVELS[verdict.level]
    click.echo(
        padded(f"  {level.in_language(language)}", MARGIN, colour) + verdict.text.in_language(language)
    )
    for detail in verdict.details:
        text = detail.in_language(language)
        click.echo(
            textwrap.fill(text, 110, initial_indent=" " * MARGIN, subsequent_indent=" " * (MARGIN + 2))
        )
