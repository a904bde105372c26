"""The few rules that the exporter evaluates itself when there is no Prometheus. Tests hold them equal."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from trainmon.model.gpu import Gpu, GpuReading
from trainmon.model.gpu_layout import Devices
from trainmon.model.runbooks import EVENT_SECONDS, FOR_END, FOR_KIND
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.run.view import RunView
from trainmon.notify.alert import Alert, at

HOT, FULL = "GpuTemperatureHigh", "GpuMemoryHigh"
LOST, NEEDS_RECOVERY = "GpuLost", "GpuNeedsRecovery"
THRESHOLDS = {HOT: 85.0, FULL: 0.9}
HOLD_SECONDS = 60.0  # This is the rules' `for`.
LINGER_SECONDS = 300.0  # This is their `keep_firing_for`.
SENT_DIRECTLY = {*THRESHOLDS, *FOR_KIND.values(), *FOR_END.values()}


def run_alerts(run: RunView, now: float) -> Iterator[Alert]:
    alerting = run.alerting
    for (kind, severity), time in alerting.last_raised.items():
        standing = alerting.active.get(kind) == severity and kind != "failure"
        symptom = kind == "stall" and run.state == "failed"
        if severity == "critical" and (standing or now - time < EVENT_SECONDS) and not symptom:
            yield _run_alert(FOR_KIND[kind], run, severity, time)
    outcome = "stopped" if run.stopped_by else run.state
    for state, ended in (("finished", alerting.earlier_finish), (outcome, alerting.ended)):
        if state in FOR_END and ended is not None and now - ended < EVENT_SECONDS:
            yield _run_alert(FOR_END[state], run, "info", ended)


def _run_alert(name: str, run: RunView, severity: str, time: float) -> Alert:
    labels = {"alertname": name, "run": run.name, "severity": severity, "episode": f"{time:.3f}"}
    return Alert(labels, {"run_id": run.id}, starts_at=at(time))


@dataclass
class _Excess:
    since: float
    last: float
    alert: Alert | None = None  # It is set once the excess has lasted.


class GpuAlerts:
    def __init__(
        self,
        monitor: Monitor,
        devices: Devices,
        hostname: str,
        standing: Collection[Alert] = (),
        *,
        alone: bool = False,
    ) -> None:
        """`standing` were firing when the exporter last ran. One that watches a job `alone` speaks only of that job's GPUs."""
        self._monitor, self._devices, self._hostname, self._alone = monitor, devices, hostname, alone
        self._down = {alert.get("gpu"): alert for alert in standing if alert.name in (LOST, NEEDS_RECOVERY)}
        self._excesses = {
            alert.key: _Excess(alert.began - HOLD_SECONDS, alert.began, alert)
            for alert in standing
            if alert.name in THRESHOLDS
        }

    def firing(self, now: float) -> list[Alert]:
        """A GPU that cannot be read stays as it was: not knowing is no all-clear."""
        for name, gpu, part, value in self._values():
            labels = {"alertname": name, "severity": "critical", "gpu": str(gpu.index), "UUID": gpu.uuid}
            labels |= {"Hostname": self._hostname} | ({} if part is None else {"GPU_I_ID": str(part)})
            key = Alert(labels).key
            excess = self._excesses.get(key)
            if value > THRESHOLDS[name] and not (name == FULL and self._only_cache(gpu)):
                excess = self._excesses.setdefault(key, _Excess(now, now))
                excess.last = now
                if now - excess.since >= HOLD_SECONDS:
                    excess.alert = self._alert(labels, gpu, value, excess.since + HOLD_SECONDS)
            elif excess and (excess.alert is None or now - excess.last >= LINGER_SECONDS):
                del self._excesses[key]
        return [*(excess.alert for excess in self._excesses.values() if excess.alert), *self._of_faults(now)]

    def _of_faults(self, now: float) -> Iterator[Alert]:
        monitor = self._monitor
        for gpu, reading in monitor.gpus.readings.items() if monitor.gpus else ():
            if not reading.recovery_action:
                self._down.pop(str(gpu.index), None)
        for fault in monitor.cards.faults.values():
            if fault.needs == "nothing" or not self._concerns(fault.gpu, fault.uuid):
                continue
            labels = {
                "severity": "critical",
                "gpu": str(fault.gpu),
                "UUID": fault.uuid,
                "Hostname": self._hostname,
            }
            if fault.state == "down":
                name = LOST if fault.needs == "reboot" else NEEDS_RECOVERY
                alert = Alert(labels | {"alertname": name}, {"action": fault.needs}, starts_at=at(now))
                self._down.setdefault(str(fault.gpu), alert)
            if fault.xids and now - fault.last < EVENT_SECONDS:
                yield Alert(
                    labels | {"alertname": "GpuSeriousXid", "xid": str(fault.xids[0])},
                    starts_at=at(fault.since),
                )
        yield from self._down.values()

    def _concerns(self, index: int, uuid: str) -> bool:
        monitor = self._monitor
        own = (each for run in monitor.live_runs() for _, each in monitor.gpus_of(run.name))
        return self._devices.watches(index) and (not self._alone or uuid in own)

    def _values(self) -> Iterator[tuple[str, Gpu, int | None, float]]:
        snapshot = self._monitor.gpus
        for gpu, reading in snapshot.readings.items() if snapshot else ():
            if not (snapshot and self._concerns(gpu.index, gpu.uuid)):
                continue
            if reading.temperature_celsius is not None:
                yield HOT, gpu, None, reading.temperature_celsius
            parts: dict[int | None, GpuReading] = {
                instance.id: own for instance, own in snapshot.instances.get(gpu, {}).items()
            }
            for part, own in (parts or {None: reading}).items():
                if own.memory_share is not None:
                    yield FULL, gpu, part, own.memory_share

    def _only_cache(self, gpu: Gpu) -> bool:
        ranks = (rank for run in self._monitor.live_runs() for rank in run.live_ranks.values())
        counts = (rank.memory for rank in ranks if gpu.uuid in rank.gpus)
        pressures = [count.pressure for count in counts if count and count.pressure is not None]
        return bool(pressures) and max(pressures) < THRESHOLDS[FULL]

    def _alert(self, labels: dict[str, str], gpu: Gpu, value: float, time: float) -> Alert:
        monitor = self._monitor
        runs = (
            run.name
            for run in monitor.live_runs()
            if any(gpu.uuid in pair for pair in monitor.gpus_of(run.name))
        )
        shown = f"{value:.0f}" if labels["alertname"] == HOT else f"{100 * value:.1f}"
        return Alert(labels, {"value": shown, "run": ", ".join(sorted(runs))}, starts_at=at(time))
