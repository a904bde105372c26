"""Which of the stack's programs this host has, and what to say of the others."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from trainmon.model.finding import Localized

log = logging.getLogger(__name__)

HOW_TO_INSTALL = Localized(
    "on Debian or Ubuntu, `sudo apt-get install --no-install-recommends {}`; "
    "elsewhere, unpack it from https://prometheus.io/download/ into PATH",
    "在 Debian 或 Ubuntu 上运行 `sudo apt-get install --no-install-recommends {}`；"
    "其他系统请从 https://prometheus.io/download/ 下载，解压到 PATH 中",
)
NO_PROMETHEUS = Localized(
    "Prometheus is not on PATH, so the exporter runs embedded, with no alert rules or dashboards. "
    "To get it and Alertmanager: %s",
    "PATH 中没有 Prometheus，因此 exporter 单独运行，没有告警规则和仪表盘。安装它和 Alertmanager：%s",
)
NO_ALERTMANAGER = Localized(
    "Alertmanager is not on PATH, so Prometheus's alerts are only shown, and the exporter sends "
    "the main ones itself. To get it: %s",
    "PATH 中没有 Alertmanager，因此 Prometheus 的告警只显示、不发送，主要的告警由 exporter 自己发送。安装方法：%s",
)
NO_GRAFANA = Localized(
    "Grafana is not on PATH, so it is left out. To get it: %s",
    "PATH 中没有 Grafana，因此不启动它。下载地址：%s",
)


@dataclass(frozen=True)
class Programs:
    prometheus: Path | None = None
    alertmanager: Path | None = None
    grafana: Path | None = None


def find_programs() -> Programs:
    """Find the programs to run. Alertmanager and Grafana are of no use without Prometheus."""
    prometheus = _which("prometheus")
    if not prometheus:
        return Programs()
    alertmanager = _which("alertmanager") or _which("prometheus-alertmanager")
    # Grafana's packages put it in /usr/sbin, which is not on most users' PATH.
    return Programs(prometheus, alertmanager, _which("grafana") or _which("/usr/sbin/grafana"))


def report_missing(programs: Programs, language: str) -> None:
    install = HOW_TO_INSTALL.in_language(language)
    if not programs.prometheus:
        log.warning(NO_PROMETHEUS.in_language(language), install.format("prometheus prometheus-alertmanager"))
        return
    if not programs.alertmanager:
        log.warning(NO_ALERTMANAGER.in_language(language), install.format("prometheus-alertmanager"))
    if not programs.grafana:
        log.info(NO_GRAFANA.in_language(language), "https://grafana.com/grafana/download")


def grafana_command(program: Path, config: Path) -> list[str]:
    """Build Grafana's command. Its files are under `share` when packaged, and beside `bin` when unpacked."""
    prefix = program.resolve().parent.parent
    home = prefix / "share/grafana" if (prefix / "share/grafana").is_dir() else prefix
    # What a package puts on PATH is a wrapper, which brings in the system service's settings.
    binary = _which(str(home / "bin/grafana")) or program
    command = [str(binary), "server", f"--homepath={home}", f"--config={config}"]
    # From 13.2 the Prometheus data source is a plugin, which the packages move out of the home.
    plugins = prefix.parent / "var/lib/grafana/plugins-bundled"
    if home != prefix and os.path.isdir(plugins):
        command.append(f"cfg:default.paths.bundled_plugins={plugins}")
    return command


def _which(name: str) -> Path | None:
    found = shutil.which(name)
    return Path(found).absolute() if found else None
