"""What the page shows around every view: the runs, the GPUs as they are now, and what needs attention."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from trainmon.model.alertmanager_alert import Matcher
from trainmon.model.finding import Localized
from trainmon.model.gpu import GpuReading, Holder
from trainmon.model.point import json_number
from trainmon.model.run import OUTCOMES
from trainmon.model.run_status import NO_NOTES, Notes, RunListItem
from trainmon.model.runbooks import FOR_KIND
from trainmon.monitor.monitor import ALERTMANAGER, GPU, HISTORY, XID, Monitor
from trainmon.storage.writes import figures_of
from trainmon.web.api.run_json import alert_json
from trainmon.web.viewers import Viewer

GPUS_OFF = Localized(
    "This host has an NVIDIA GPU that trainmon cannot see. Under compose, uncomment the COMPOSE_FILE line in .env "
    "and run `docker compose up -d`. Otherwise install the NVIDIA driver.",
    "本机有 NVIDIA GPU，但 trainmon 看不到它。使用 compose 时，请取消 .env 中 COMPOSE_FILE 一行的注释，再运行 "
    "`docker compose up -d`；否则请安装 NVIDIA 驱动。",
)


def runs_json(items: Iterable[RunListItem], notes: Mapping[str, Notes]) -> list[dict[str, Any]]:
    """Live runs come by name, so that they keep their places. The others follow, the latest first."""
    ordered = sorted(
        items,
        key=lambda each: (
            (True, -(each.updated or 0), each.name) if each.state in OUTCOMES else (False, 0, each.name)
        ),
    )
    return [list_item_json(each, notes.get(each.id, NO_NOTES)) for each in ordered]


def list_item_json(item: RunListItem, notes: Notes) -> dict[str, Any]:
    return {
        "id": item.id,
        "name": item.name,
        "user": item.user or None,
        "title": notes.title,
        "state": item.state,
        "health": item.health,
        "problem": item.problem and item.problem._asdict(),
        "step": item.step,
        "total_steps": item.total_steps,
        "loss": item.loss and json_number(item.loss),
        "updated": item.updated,
        "tags": item.tags if notes.tags is None else notes.tags,
    }


def gpus_json(monitor: Monitor) -> list[dict[str, Any]]:
    fresh = monitor.gpus
    users = [(uuid, run.name) for run in monitor.live_runs() for _, uuid in monitor.gpus_of(run.name)]
    found, runs = [], monitor.runs_by_pid()
    needs = {each.uuid: each.needs for each in monitor.cards.standing_faults}
    for gpu in monitor.known_gpus:
        reading = fresh.readings.get(gpu) if fresh else None
        left = GpuReading.of(fresh.lost[gpu].values, {}) if fresh and gpu in fresh.lost else GpuReading()
        figures, holders = figures_of(reading or left), fresh.holders.get(gpu.uuid) if fresh else None
        found.append(
            {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name, "up": reading is not None}
            | dict(zip(("temperature", "utilization", "memory", "power"), figures, strict=True))
            | {"memory_bytes": (reading or left).memory_used_bytes, "needs": needs.get(gpu.uuid)}
            | {"holders": None if holders is None else _holders_json(holders, runs)}
            | {"out_of_reach": monitor.options.in_container}
            | {"runs": sorted({name for uuid, name in users if uuid == gpu.uuid})}
        )
    return found


def _holders_json(holders: Iterable[Holder], runs: Mapping[int | None, str]) -> list[dict[str, Any]]:
    return [
        {"pid": each.pid, "user": each.user, "process": each.name}
        | {"memory_bytes": each.memory_bytes, "run": runs.get(each.pid)}
        for each in sorted(holders, key=lambda each: -(each.memory_bytes or 0))
    ]


def notices(monitor: Monitor, viewer: Viewer) -> dict[str, Any]:
    """Return the active findings, alerts and silences. The silences are None unless Alertmanager answers."""
    silences = monitor.silences if monitor.fresh(ALERTMANAGER) else None
    firing = [alert for alert in monitor.current_alerts if alert.active]
    # A finding that Prometheus does not hold as an alert at present still shows the silence that was set for it.
    silenced = {frozenset(silence.matchers): silence for silence in silences or ()}
    silenced |= {_matchers(alert.name, alert.run): alert.silence for alert in firing if alert.silence}
    findings, shown = list(_active_findings(monitor, viewer)), set()
    for finding in findings:
        if name := FOR_KIND.get(finding["kind"]):
            finding["labels"] = {"alertname": name, "run": finding["run"]}
            finding["silence"] = msgspec.to_builtins(silenced.get(_matchers(name, finding["run"])))
            shown.add((name, finding["run"]))
    return {
        "findings": findings,
        "alerts": [alert_json(alert) for alert in firing if (alert.name, alert.run) not in shown],
        "silences": msgspec.to_builtins(silences),
    }


def _matchers(alert: str, run: str) -> frozenset[Matcher]:
    return frozenset({Matcher("alertname", "=", alert), Matcher("run", "=", run)})


def _active_findings(monitor: Monitor, viewer: Viewer) -> Iterator[dict[str, Any]]:
    for run in monitor.exported_runs(time.time(), old=False):
        if run.alerting.active:
            for each in run.findings(only_active=True):
                yield msgspec.to_builtins(each if viewer.may_see(run.user) else each.for_others()) | {
                    "run": run.name
                }


def problems(monitor: Monitor, of_history: str) -> list[dict[str, str]]:
    """Return the exporter's own problems. Having no GPU is none, for a host that never had one."""
    had_gpu = bool(monitor.last_gpus and monitor.last_gpus.expected)
    found = [{"source": HISTORY.kind, "message": of_history}] if of_history else []
    if monitor.last_gpus and monitor.last_gpus.out_of_reach:
        found.append({"source": GPU.kind, "message": GPUS_OFF.en, "zh": GPUS_OFF.zh})
    for source, health in monitor.sources.items():
        stuck = health.last_read is not None and not health.fresh(time.monotonic())
        if (health.error or stuck) and (source not in (GPU, XID) or (source == GPU and had_gpu)):
            found.append(
                {
                    "source": source.kind,
                    "message": health.error or f"{source.path or source.kind} does not answer",
                }
            )
    return found
