"""`trainmon reload`: checks the rule files of `trainmon up`, and has its Prometheus load them."""

import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import click
import psutil

from trainmon.doctor.rules import groups_in, never_sent
from trainmon.model.finding import Localized
from trainmon.settings.options import CONFIG_OPTION, DATA_DIR_OPTION, LANGUAGE_OPTION
from trainmon.up.services import GENERATED

NOT_RUNNING = Localized(
    "no `trainmon up` runs Prometheus from {}. Start it, or give its --data-dir",
    "没有 `trainmon up` 在 {} 下运行 Prometheus。请先启动，或指定它所用的 --data-dir",
)
NO_PROMTOOL = Localized(
    "promtool is not on PATH. It comes with Prometheus", "PATH 中没有 promtool，它随 Prometheus 一起发布"
)
BROKEN = Localized(
    "nothing was reloaded; correct the file named above, in {}", "没有重新加载；请在 {} 中改正上面指出的文件"
)
LEFT_OUT = Localized(
    "{} is left out: a rule file's name ends in .yml or .yaml",
    "已忽略 {}：规则文件的名称须以 .yml 或 .yaml 结尾",
)
LOADING = Localized(
    "The rules are sound, and Prometheus is loading them.", "规则检查通过，Prometheus 正在加载。"
)


@click.command()
@CONFIG_OPTION
@DATA_DIR_OPTION
@LANGUAGE_OPTION
def reload(data_dir: Path, language: str) -> None:
    """Check your own rule files, and load them into `trainmon up`."""
    home = (data_dir / GENERATED / "prometheus").resolve()
    if (prometheus := _prometheus_in(home)) is None:
        raise click.ClickException(NOT_RUNNING.in_language(language).format(data_dir))
    if (promtool := shutil.which("promtool")) is None:
        raise click.ClickException(NO_PROMTOOL.in_language(language))
    command = [promtool, "check", "config", "prometheus.yml"]
    if (checked := subprocess.run(command, cwd=home, capture_output=True, check=False)).returncode:
        click.echo(checked.stderr, err=True)
        raise click.ClickException(BROKEN.in_language(language).format(data_dir / "rules"))
    for path in sorted((data_dir / "rules").glob("[!.]*")):
        if path.suffix not in (".yml", ".yaml"):
            click.echo(LEFT_OUT.in_language(language).format(path), err=True)
    for warning in never_sent(groups_in(data_dir / "rules")):
        click.echo(warning.in_language(language), err=True)
    prometheus.send_signal(signal.SIGHUP)
    click.echo(LOADING.in_language(language))


def _prometheus_in(home: Path) -> psutil.Process | None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()) == home and "--config.file=prometheus.yml" in process.cmdline():
                return process
    return None
