"""The ports, the exporter and Prometheus's targets."""

import errno
import http.client
import os
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from trainmon.doctor.rules import groups_in, never_sent
from trainmon.doctor.verdict import Verdict, note, ok, problem
from trainmon.model import metrics
from trainmon.model.address import Address
from trainmon.model.finding import Localized
from trainmon.model.secrets import mask
from trainmon.model.translations import translated
from trainmon.notify.notifier import Sent
from trainmon.settings.options import Settings
from trainmon.sources.host.users import other_user_at
from trainmon.sources.login import DIRECT, Endpoint
from trainmon.sources.prometheus_api import LoginError, Prometheus, PrometheusError
from trainmon.up.services import NOTIFIER_JOBS
from trainmon.web.metrics.scrape import VERSION

TIMEOUT = 3
STARTING_SECONDS = 20.0  # Prometheus finds its targets after 5 s, and scrapes each within its interval.
MAX_ANSWER_BYTES = 2**25
# Each server is recognised by a word in its answer at this path.
PROBES = {
    "the exporter": ("/metrics", metrics.BUILD_INFO.name),
    "Prometheus": ("/-/ready", "Prometheus"),
    "Alertmanager": ("/api/v2/status", '"cluster"'),
    "Grafana": ("/api/health", '"database"'),
}


class Port(NamedTuple):
    server: str
    address: Address
    option: str
    login_in: Path | None = None  # This data directory has the server's login.

    @property
    def name(self) -> Localized:
        return Localized(self.server, self.server.removeprefix("the "))

    @property
    def fix(self) -> Localized:
        return Localized(f"choose another with {self.option}", f"用 {self.option} 另选一个")


def check_ports(ports: Sequence[Port]) -> Iterator[Verdict]:
    first_user: dict[int, Localized] = {}
    for port in ports:
        server, address, fix = port.name, port.address, port.fix
        if (other := first_user.setdefault(address.port, server)) != server:
            yield problem(
                f"{server.en} and {other.en} are both given port {address.port}; {fix.en}",
                f"{server.zh} 和 {other.zh} 都被分配了端口 {address.port}；请{fix.zh}",
            )
            continue
        try:
            socket.create_server(
                address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET
            ).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                yield _occupant(port)
            else:
                reason = translated(str(error.strerror))
                yield problem(
                    f"{server.en} cannot listen on {address}: {reason.en}; {fix.en}",
                    f"{server.zh} 无法监听 {address}：{reason.zh}；请{fix.zh}",
                )
        else:
            yield ok(f"{address} is free for {server.en}", f"{address} 空闲，可供 {server.zh} 使用")


def _occupant(port: Port) -> Verdict:
    server, address, fix = port.name, port.address, port.fix
    path, marker = PROBES[port.server]
    status, answer = _fetch(f"http://{address.local}{path}")
    if status == http.HTTPStatus.UNAUTHORIZED and port.login_in:
        try:
            answer = Endpoint(f"http://{address.local}", port.login_in).call(path, timeout=TIMEOUT).decode()
        except (OSError, ValueError, http.client.HTTPException):
            return note(
                f"what holds {address} needs a login that --data-dir does not have; it may be {server.en} "
                "under compose, or of another `trainmon up`",
                f"占用 {address} 的程序需要登录，而 --data-dir 中没有它的密码；"
                f"它可能是 compose 或另一个 `trainmon up` 的 {server.zh}",
            )
    if marker in answer:
        return ok(f"{server.en} is on {address}", f"{server.zh} 正在 {address} 上运行")
    other = (
        Localized("dcgm-exporter", " dcgm-exporter ")
        if "DCGM_FI_" in answer
        else Localized("another program", "其他程序")
    )
    return problem(
        f"{other.en} holds {address}, which is meant for {server.en}; stop it, or {fix.en}",
        f"{server.zh} 要用的 {address} 已被{other.zh}占用；请停止它，或{fix.zh}",
    )


def exporters_chats(settings: Settings) -> Sent | None:
    status, answer = _fetch(f"{_exporter_url(settings)}/api/chats", token=settings.token)
    if status != http.HTTPStatus.OK or _others_exporter(settings):
        return None
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(answer, type=Sent)
    return Sent(int(answer) if answer.isdecimal() else 0, [])  # An older exporter only counts them.


def _others_exporter(settings: Settings) -> str | None:
    return None if os.environ.get("TRAINMON_URL") else other_user_at(settings.listen.port)


def _exporter_url(settings: Settings) -> str:
    return (os.environ.get("TRAINMON_URL") or f"http://{settings.listen.local}").rstrip("/")


def check_exporter(settings: Settings) -> Iterator[Verdict]:
    """Check the exporter that trainers push to."""
    chosen, url = os.environ.get("TRAINMON_URL"), _exporter_url(settings)
    if settings.refusal:
        yield problem(*translated(settings.refusal))
    _, scrape = _fetch(f"{url}/metrics")
    builds = _series(scrape, metrics.BUILD_INFO.name)
    if not builds:
        en = f"no trainmon answers at {mask(url)}; start it with `trainmon up` or `trainmon serve`"
        zh = f"{mask(url)} 上没有 trainmon 应答；请用 `trainmon up` 或 `trainmon serve` 启动"
        yield (
            problem(f"{en}, or correct TRAINMON_URL", f"{zh}，或改正 TRAINMON_URL")
            if chosen
            else note(en, zh)
        )
        return
    version = builds[0][0].get("version")
    yield ok(f"trainmon {version} answers at {mask(url)}", f"trainmon {version} 正在 {mask(url)} 上运行")
    if user := _others_exporter(settings):
        yield note(
            f"it is {user}'s, so your jobs do not report to it unless you set TRAINMON_URL",
            f"它属于 {user}；除非设置 TRAINMON_URL，你的任务不会向它上报",
        )
    if version != VERSION:
        yield note(
            f"this command is version {VERSION}; restart the exporter after an upgrade",
            f"本命令的版本是 {VERSION}；升级后请重启 exporter",
        )
    gpu_expected = any(value for _, value in _series(scrape, metrics.GPU_EXPECTED.name))
    for labels, up in _series(scrape, metrics.SOURCE_UP.name):
        if not up and (gpu_expected or labels["source"] != "gpu"):
            source = " ".join(labels.values())
            yield problem(
                f"it cannot read its source {source}; its log gives the fix",
                f"它无法读取数据源 {source}；解决办法见它的日志",
            )
    # An empty push is refused whole, after its token has been checked.
    if _fetch(f"{url}/api/push", b"", settings.token)[0] == http.HTTPStatus.UNAUTHORIZED:
        yield problem(
            "it refuses pushes from here; set the same TRAINMON_TOKEN for it and for trainers",
            "它拒绝来自这里的推送；请为它和训练程序设置相同的 TRAINMON_TOKEN",
        )


def check_prometheus(url: str, chosen: bool, data_dir: Path | None = None) -> Iterator[Verdict]:
    prometheus, groups = Prometheus(url, data_dir), [*groups_in(data_dir / "rules")] if data_dir else []
    with suppress(PrometheusError):  # Under compose, the files lie elsewhere.
        groups += prometheus.get("rules")["groups"]
    yield from (note(*each) for each in dict.fromkeys(never_sent(groups)))
    try:
        targets = prometheus.get("targets", state="active")["activeTargets"]
        exporters = prometheus.get("query", query=metrics.BUILD_INFO.name)["result"]
        alertmanagers = prometheus.get("alertmanagers")["activeAlertmanagers"]
        started = prometheus.get("status/runtimeinfo")["startTime"] if not exporters else None
    except LoginError as error:
        yield Verdict("problem" if chosen else "note", error.words)
        return
    except PrometheusError as error:
        en, zh = map(mask, error.words)
        yield (problem if chosen else note)(
            f"{en}, or start it with `trainmon up`", f"{zh}，或用 `trainmon up` 启动"
        )
        return
    if started and time.time() - msgspec.convert(started, datetime).timestamp() < STARTING_SECONDS:
        yield note(
            "it has only just started, and has no series from trainmon yet; run this again in half a minute",
            "它刚刚启动，还没有来自 trainmon 的数据；请半分钟后再运行本命令",
        )
        return
    ours = {each["metric"].get("instance") for each in exporters}
    for target in targets:
        job, instance = target["labels"].get("job"), target["labels"].get("instance")
        is_ours = instance in ours or job in ("trainmon", *NOTIFIER_JOBS)
        if target["health"] == "down":
            reason = mask(target["lastError"])
            yield (problem if is_ours else note)(
                f"target {instance} of job {job} is down; start it, or correct prometheus.yml",
                f"job {job} 的目标 {instance} 无法抓取；请启动它，或改正 prometheus.yml",
                Localized(reason, reason),
            )
        elif instance in ours:
            yield ok(f"it scrapes trainmon at {instance}", f"它正在抓取 {instance} 上的 trainmon")
    if not ours:
        yield problem(
            "it has no series from trainmon; list the exporter under its scrape_configs",
            "它没有来自 trainmon 的数据；请把 exporter 加入它的 scrape_configs",
        )
    if not alertmanagers:
        yield note(
            "it has no Alertmanager, so its alerts are shown but not sent",
            "它没有连接 Alertmanager，因此告警只显示、不发送",
        )


def _series(scrape: str, name: str) -> list[tuple[dict[str, str], float]]:
    lines = "".join(line + "\n" for line in scrape.split("\n") if line.startswith((name + "{", name + " ")))
    return [
        (each.labels, each.value)
        for family in text_string_to_metric_families(lines)
        for each in family.samples
    ]


def _fetch(url: str, body: bytes | None = None, token: str | None = None) -> tuple[int | None, str]:
    """Return the status, or None if nothing answers, and the body of a successful response."""
    try:
        request = urllib.request.Request(url, body)
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with DIRECT.open(request, timeout=TIMEOUT) as answer:
            return answer.status, answer.read(MAX_ANSWER_BYTES).decode(errors="replace")
    except urllib.error.HTTPError as error:
        return error.code, ""
    except (OSError, ValueError, http.client.HTTPException):
        return None, ""
