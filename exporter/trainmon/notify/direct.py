"""The exporter's own alerts, for where there is no Alertmanager."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from functools import cache, partial

from msgspec.structs import asdict, replace

from trainmon.model.run_status import RunStatus
from trainmon.monitor.monitor import Monitor
from trainmon.monitor.sweeps import Sweeps
from trainmon.notify.alert import Alert
from trainmon.notify.conditions import GpuAlerts, run_alerts
from trainmon.notify.details import RunDetails
from trainmon.notify.message import Message
from trainmon.notify.notifier import Notifier, State
from trainmon.notify.pacer import Pacer
from trainmon.notify.unsent import send_unsent
from trainmon.settings.options import Settings
from trainmon.storage.lone_runs import ANNOUNCED, WAITING
from trainmon.storage.recorder import Recorder

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT = 15.0


class DirectFeed:
    def __init__(self, monitor: Monitor, notifier: Notifier, gpus: GpuAlerts, hostname: str) -> None:
        self.notifier, self._pacer = notifier, Pacer(notifier)
        self._monitor, self._gpus, self._hostname = monitor, gpus, hostname

    def feed(self, now: float, clock: float, hurries: Callable[[Alert], bool] | None = None) -> None:
        monitor, announced = self._monitor, self.notifier.announced.firing.values()
        firing = [alert for run in monitor.views() for alert in run_alerts(run, now)]
        # Until a run's files have been read again, what was said of it stands.
        firing += [alert for alert in announced if monitor.is_being_read(alert.labels.get("run", ""))]
        details = partial(self._details, cache(monitor.note_sweeps))
        self._pacer.take([*firing, *self._gpus.firing(now)], details, now, clock, hurries)

    def send(self, hurries: Callable[[Alert], bool] | None = None) -> None:
        try:
            self.feed(time.time(), time.monotonic(), hurries)
        except Exception:
            log.exception("making a message failed")

    def covered(self) -> frozenset[str]:
        return frozenset(key for run in self._monitor.live_runs() for key in run.covered)

    def _details(self, sweeps: Callable[[], Sweeps], alert: Alert) -> RunDetails | None:
        monitor = self._monitor
        names = monitor.registry.names_of([alert.get("run_id") or alert.labels.get("run", "")])
        run = monitor.view(next(iter(names.values()), ""))
        if run is None and "gpu" not in alert.labels:
            return None
        covered = run.covered if run else self.covered()
        status = run.status(sweeps().trial_of(run)) if run else None
        return RunDetails(self._hostname, run=status, cards=monitor.card_statuses(), covered=covered)


@contextlib.asynccontextmanager
async def notifying(
    settings: Settings, monitor: Monitor, notifier: Notifier, recorder: Recorder
) -> AsyncIterator[DirectFeed]:
    """What is still unsent at the end goes out at once, and gets a bounded wait."""
    before = await recorder.recall(ANNOUNCED, list[Alert])
    # With no record of what was announced, nothing from before this start is news.
    notifier.announced.since = monitor.started if before is None else None
    state = State(
        [_with_run_id(alert, monitor) for alert in before or ()],
        await recorder.recall(WAITING, dict[str, list[Message]]) or {},
        await recorder.recall("findings", list[tuple[str, str, float]]) or [],
    )
    notifier.restore(state, lambda state: recorder.keep(**asdict(state)))
    gpus = GpuAlerts(monitor, settings.devices, settings.hostname, before or (), alone=settings.transient)
    feed = DirectFeed(monitor, notifier, gpus, settings.hostname)

    async def each_second() -> None:
        while True:
            await asyncio.sleep(1)
            feed.send()

    async def live_runs() -> list[RunStatus]:
        return [run.status(only_active=True) for run in monitor.live_runs()]

    unsent = send_unsent([] if settings.transient else [each.chat for each in notifier.outboxes])
    digests = notifier.send_digests(settings.digest, live_runs, feed.covered)
    tasks = [*map(asyncio.create_task, (each_second(), digests, unsent))]
    try:
        yield feed
    finally:
        for task in tasks:
            task.cancel()
        feed.send(bool)
        await notifier.close(SHUTDOWN_TIMEOUT)


def _with_run_id(alert: Alert, monitor: Monitor) -> Alert:
    """Earlier releases stored only the run's name."""
    run = monitor.runs.get(alert.labels.get("run", ""))
    return replace(alert, annotations={"run_id": run.id} | alert.annotations) if run else alert
