"""`trainmon up`'s stack: what docker-compose.yml runs, as this host's own programs."""

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainmon.model.address import Address
from trainmon.model.finding import Localized
from trainmon.model.translations import translated
from trainmon.sources.login import LOGIN, PASSWORD, USER, basic_auth
from trainmon.up.bundle import copy_bundle, editing
from trainmon.up.login import WEB_CONFIG, write_login
from trainmon.up.programs import Programs, grafana_command, report_missing
from trainmon.up.supervisor import LaunchError, Server, supervise

log = logging.getLogger(__name__)

RETENTION = "90d"
GENERATED = "generated"
NOTIFIER_JOBS = ("trainmon-relay", "trainmon-alertmanager")
PROMETHEUS, ALERTMANAGER, GRAFANA = (
    Localized(name, name) for name in ("Prometheus", "Alertmanager", "Grafana")
)
OWN_RULES = Localized(
    "rule files of your own go in %s; `trainmon reload` loads them",
    "自定义的规则文件请放在 %s，用 `trainmon reload` 加载",
)
HOW_TO_LOG_IN = Localized(
    "for PromQL, run `trainmon query EXPR`. To log in to Prometheus or Alertmanager, the user is %s and the password is in %s",
    "执行 PromQL 请用 `trainmon query EXPR`。登录 Prometheus 或 Alertmanager 的用户名是 %s，密码在 %s",
)


@dataclass(frozen=True)
class Stack:
    programs: Programs
    exporter: Server
    relay: Server
    data_dir: Path
    prometheus: Address
    alertmanager: Address
    grafana: Address
    page: str  # Users reach the exporter at this address.
    remote_write_url: str | None
    language: str
    token: str | None = field(repr=False)

    def run(self) -> None:
        servers = self._servers()
        _check_ports(servers)
        with _locked(self.data_dir):
            report_missing(self.programs, self.language)
            if self.programs.prometheus:
                self._configure()
                servers = self._with_login(servers)
            supervise(servers, self.language)

    def _with_login(self, servers: Sequence[Server]) -> list[Server]:
        """Write the login, which even the readiness checks of Prometheus and Alertmanager need."""
        headers = {"Authorization": basic_auth(USER, write_login(self.data_dir / LOGIN, self.token))}
        log.info(HOW_TO_LOG_IN.in_language(self.language), USER, self.data_dir / LOGIN / PASSWORD)
        return [
            replace(server, ready_headers=headers) if server.name in (PROMETHEUS, ALERTMANAGER) else server
            for server in servers
        ]

    @property
    def _config(self) -> Path:
        return self.data_dir / GENERATED

    def _servers(self) -> list[Server]:
        servers = [self.exporter]
        if self.programs.alertmanager:
            servers += [self.relay, self._alertmanager(self.programs.alertmanager)]
        if self.programs.prometheus:
            servers.append(self._prometheus(self.programs.prometheus))
        if self.programs.grafana:
            servers.append(self._grafana(self.programs.grafana))
        return servers

    def _configure(self) -> None:
        replacements = {
            "exporter:9400": str(self.exporter.address.local),
            "relay:9401": str(self.relay.address),
            "http://127.0.0.1:9400/runbooks": f"{self.page.rstrip('/')}/runbooks",
            "prometheus:9090": str(self.prometheus),
            "alertmanager:9093": str(self.alertmanager),
            "/login": f"../../{LOGIN}",
            # Grafana expands variables itself, which avoids quoting a path for YAML and for INI.
            "/etc/grafana": "${TRAINMON_GRAFANA_CONFIG}",
        }
        copy_bundle(self._config, replacements)
        for own in ("rules", "targets"):
            (self.data_dir / own).mkdir(exist_ok=True)
        log.info(OWN_RULES.in_language(self.language), self.data_dir / "rules")
        with editing(self._config / "prometheus/prometheus.yml") as config:
            # Use relative paths: Prometheus would read a `[` or `*` in the data directory as a pattern.
            config["rule_files"] = [
                *(config.get("rule_files") or []),
                "../../rules/*.yml",
                "../../rules/*.yaml",
            ]
            for job in config.get("scrape_configs") or ():
                for discovery in job.get("file_sd_configs") or ():
                    discovery["files"] += [
                        f"../../{each}" for each in discovery["files"] if each.startswith("targets/")
                    ]
            if self.remote_write_url:
                config["remote_write"] = [*(config.get("remote_write") or ()), {"url": self.remote_write_url}]
            if not self.programs.alertmanager:
                config.pop("alerting", None)
                jobs = config.get("scrape_configs") or []
                config["scrape_configs"] = [job for job in jobs if job.get("job_name") not in NOTIFIER_JOBS]

    def _prometheus(self, program: Path) -> Server:
        command = [
            str(program),
            "--config.file=prometheus.yml",
            f"--storage.tsdb.path={self.data_dir / 'prometheus'}",
            f"--storage.tsdb.retention.time={RETENTION}",
            "--web.enable-remote-write-receiver",  # `trainmon backfill` needs this.
            "--web.cors.origin=none",  # By default any site's page may read it.
            *self._web_flags(self.prometheus),
        ]
        cwd = self._config / "prometheus"
        return Server(PROMETHEUS, command, _env(), self.prometheus, "--prometheus-port", "/-/ready", cwd)

    def _alertmanager(self, program: Path) -> Server:
        command = [
            str(program),
            "--config.file=alertmanager.yml",
            f"--storage.path={self.data_dir / 'alertmanager'}",
            "--cluster.listen-address=",  # Otherwise it also listens on every interface.
            *self._web_flags(self.alertmanager),
        ]
        cwd = self._config / "alertmanager"
        return Server(
            ALERTMANAGER, command, _env(), self.alertmanager, "--alertmanager-port", "/-/ready", cwd
        )

    def _grafana(self, program: Path) -> Server:
        config, data = self._config / "grafana", self.data_dir / "grafana"
        command = ["/bin/sh", "start.sh", *grafana_command(program, config / "grafana.ini")]
        env = _env() | {
            "TRAINMON_BIND": self.grafana.host,
            "TRAINMON_GRAFANA_CONFIG": str(config),
            "TRAINMON_GRAFANA_PASSWORD": os.environ.get("TRAINMON_GRAFANA_PASSWORD", ""),
            "TRAINMON_GRAFANA_PORT": str(self.grafana.port),
            "TRAINMON_GRAFANA_URL": os.environ.get("TRAINMON_GRAFANA_URL", ""),
            "TRAINMON_HAS_TOKEN": "1" if self.token else "",
            "TRAINMON_LOGIN_DIR": str(self.data_dir / LOGIN),
            "GF_SERVER_HTTP_ADDR": self.grafana.host,
            "GF_SERVER_HTTP_PORT": str(self.grafana.port),
            "GF_PATHS_PROVISIONING": str(config / "provisioning"),
            "GF_PATHS_DATA": str(data),
            "GF_PATHS_LOGS": str(data / "logs"),
            "GF_PATHS_PLUGINS": str(data / "plugins"),
        }
        return Server(
            GRAFANA, command, env, self.grafana, "--grafana-port", "/api/health", config, essential=False
        )

    def _web_flags(self, address: Address) -> list[str]:
        return [
            f"--web.listen-address={address}",
            f"--web.external-url=http://{address}",
            f"--web.config.file={self.data_dir / LOGIN / WEB_CONFIG}",
            "--log.level=warn",
        ]


def _env() -> dict[str, str]:
    """Return the environment without trainmon's variables, which may hold secrets."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TRAINMON_")}


def _check_ports(servers: Sequence[Server]) -> None:
    """Hold every port at once, which also finds one that was given twice."""
    with ExitStack() as held:
        for server in servers:
            family = socket.AF_INET6 if ":" in server.address.host else socket.AF_INET
            try:
                held.enter_context(socket.create_server(server.address, family=family))
            except OSError as error:
                taken = error.errno == errno.EADDRINUSE
                cause = "the port is taken. Stop what uses it, or" if taken else f"{error.strerror}. Please"
                zh = (
                    "端口已被占用。请停止占用它的程序，或"
                    if taken
                    else f"{translated(str(error.strerror)).zh}。请"
                )
                raise LaunchError(
                    f"{server.name.en} cannot listen on {server.address}: "
                    f"{cause} choose another with {server.address_option}",
                    f"{server.name.zh} 无法监听 {server.address}：{zh}用 {server.address_option} 另选一个",
                ) from None


@contextmanager
def _locked(data_dir: Path) -> Iterator[None]:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (data_dir / "up.lock").open("w")
    except OSError as error:
        raise LaunchError(
            f"cannot write in {data_dir}: {error.strerror}. Choose another directory with --data-dir",
            f"无法写入 {data_dir}：{translated(str(error.strerror)).zh}。请用 --data-dir 另选一个目录",
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LaunchError(
                f"another `trainmon up` uses {data_dir}. Stop it, or give --data-dir",
                f"另一个 `trainmon up` 正在使用 {data_dir}。请停止它，或用 --data-dir 另选一个目录",
            ) from None
        yield
