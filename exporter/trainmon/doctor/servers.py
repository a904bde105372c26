"""The ports, the exporter and Prometheus's targets."""

import errno
import http.client
import os
import socket
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from trainmon.doctor.verdict import Verdict
from trainmon.model import metrics
from trainmon.model.address import Address
from trainmon.model.secrets import mask
from trainmon.settings.options import Settings
from trainmon.sources.prometheus_api import Prometheus, PrometheusError
from trainmon.web.metrics.scrape import VERSION

TIMEOUT = 3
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


def check_ports(ports: Sequence[Port]) -> Iterator[Verdict]:
    first_user: dict[int, str] = {}
    for server, address, option in ports:
        fix = f"choose another with {option}"
        if (other := first_user.setdefault(address.port, server)) != server:
            yield Verdict("problem", f"{server} and {other} are both given port {address.port}; {fix}")
            continue
        try:
            socket.create_server(
                address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET
            ).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                yield _occupant(server, address, fix)
            else:
                yield Verdict("problem", f"{server} cannot listen on {address}: {error.strerror}; {fix}")
        else:
            yield Verdict("ok", f"{address} is free for {server}")


def _occupant(server: str, address: Address, fix: str) -> Verdict:
    path, marker = PROBES[server]
    _, answer = _fetch(f"http://{address.local}{path}")
    if marker in answer:
        return Verdict("ok", f"{server} is on {address}")
    other = "dcgm-exporter" if "DCGM_FI_" in answer else "another program"
    return Verdict("problem", f"{other} holds {address}, which is meant for {server}; stop it, or {fix}")


def check_exporter(settings: Settings) -> Iterator[Verdict]:
    """Check the exporter that trainers push to."""
    chosen = os.environ.get("TRAINMON_URL")
    url = (chosen or f"http://{settings.listen.local}").rstrip("/")
    if settings.refusal:
        yield Verdict("problem", settings.refusal)
    _, scrape = _fetch(f"{url}/metrics")
    builds = _series(scrape, metrics.BUILD_INFO.name)
    if not builds:
        fix = "start it with `trainmon up` or `trainmon serve`" + (
            ", or correct TRAINMON_URL" if chosen else ""
        )
        yield Verdict("problem" if chosen else "note", f"no trainmon answers at {mask(url)}; {fix}")
        return
    version = builds[0][0].get("version")
    yield Verdict("ok", f"trainmon {version} answers at {mask(url)}")
    if version != VERSION:
        yield Verdict("note", f"this command is version {VERSION}; restart the exporter after an upgrade")
    gpu_expected = any(value for _, value in _series(scrape, metrics.GPU_EXPECTED.name))
    for labels, up in _series(scrape, metrics.SOURCE_UP.name):
        if not up and (gpu_expected or labels["source"] != "gpu"):
            yield Verdict(
                "problem", f"it cannot read its source {' '.join(labels.values())}; its log gives the fix"
            )
    # An empty push is refused whole, after its token has been checked.
    if _fetch(f"{url}/api/push", b"", settings.token)[0] == http.HTTPStatus.UNAUTHORIZED:
        yield Verdict(
            "problem", "it refuses pushes from here; set the same TRAINMON_TOKEN for it and for trainers"
        )


def check_prometheus(url: str, chosen: bool) -> Iterator[Verdict]:
    prometheus = Prometheus(url)
    try:
        targets = prometheus.get("targets", state="active")["activeTargets"]
        exporters = prometheus.get("query", query=metrics.BUILD_INFO.name)["result"]
        alertmanagers = prometheus.get("alertmanagers")["activeAlertmanagers"]
    except PrometheusError as error:
        yield Verdict("problem" if chosen else "note", f"{mask(str(error))}, or start it with `trainmon up`")
        return
    ours = {each["metric"].get("instance") for each in exporters}
    for target in targets:
        job, instance = target["labels"].get("job"), target["labels"].get("instance")
        is_ours = instance in ours or job == "trainmon"
        if target["health"] == "down":
            text = f"target {instance} of job {job} is down; start it, or correct prometheus.yml"
            yield Verdict("problem" if is_ours else "note", text, (mask(target["lastError"]),))
        elif instance in ours:
            yield Verdict("ok", f"it scrapes trainmon at {instance}")
    if not ours:
        yield Verdict("problem", "it has no series from trainmon; list the exporter under its scrape_configs")
    if not alertmanagers:
        yield Verdict("note", "it has no Alertmanager, so its alerts are shown but not sent")


def _series(scrape: str, name: str) -> list[tuple[dict[str, str], float]]:
    lines = "".join(line + "\n" for line in scrape.split("\n") if line.startswith((name + "{", name + " ")))
    return [
        (each.labels, each.value)
        for family in text_string_to_metric_families(lines)
        for each in family.samples
    ]


def _fetch(url: str, body: bytes | None = None, token: str | None = None) -> tuple[int | None, str]:
    """Return the status, or None if nothing answers, and the body of a successful response."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(url, body)
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with direct.open(request, timeout=TIMEOUT) as answer:
            return answer.status, answer.read(MAX_ANSWER_BYTES).decode(errors="replace")
    except urllib.error.HTTPError as error:
        return error.code, ""
    except (OSError, ValueError, http.client.HTTPException):
        return None, ""
