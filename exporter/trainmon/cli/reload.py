"""`trainmon reload`: checks the rule files of `trainmon up`, and has its Prometheus load them."""

import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import click
import psutil

from trainmon.settings.options import CONFIG_OPTION, DATA_DIR_OPTION
from trainmon.up.services import GENERATED


@click.command()
@CONFIG_OPTION
@DATA_DIR_OPTION
def reload(data_dir: Path) -> None:
    """Check your own rule files, and load them into `trainmon up`."""
    home = (data_dir / GENERATED / "prometheus").resolve()
    if (prometheus := _prometheus_in(home)) is None:
        raise click.ClickException(
            f"no `trainmon up` runs Prometheus from {data_dir}. Start it, or give its --data-dir"
        )
    if (promtool := shutil.which("promtool")) is None:
        raise click.ClickException("promtool is not on PATH. It comes with Prometheus")
    if subprocess.run([promtool, "check", "config", "prometheus.yml"], cwd=home, check=False).returncode:
        raise click.ClickException(
            f"nothing was reloaded; correct the file named above, in {data_dir / 'rules'}"
        )
    for path in sorted((data_dir / "rules").glob("[!.]*")):
        if path.suffix not in (".yml", ".yaml"):
            click.echo(f"{path} is left out: a rule file's name ends in .yml or .yaml", err=True)
    prometheus.send_signal(signal.SIGHUP)
    click.echo("The rules are sound, and Prometheus is loading them.")


def _prometheus_in(home: Path) -> psutil.Process | None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()) == home and "--config.file=prometheus.yml" in process.cmdline():
                return process
    return None
