"""The exporter's own notifications, for where there is no Alertmanager."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence

from trainmon.model.address import Address
from trainmon.model.run_status import RunStatus
from trainmon.monitor.monitor import Monitor
from trainmon.notify.alert import Alert, Deduplicator
from trainmon.notify.chat import Chat
from trainmon.notify.chat_settings import read_chats
from trainmon.notify.conditions import GpuAlerts
from trainmon.notify.digest import send_digests
from trainmon.notify.direct import Announcer, DirectNotifier
from trainmon.notify.message import Links, Message
from trainmon.notify.outbox import Outbox, close_all, send_to_all
from trainmon.settings.options import Settings
from trainmon.storage.lone_runs import ANNOUNCED
from trainmon.storage.recorder import Recorder

log = logging.getLogger(__name__)

WAITING = "waiting"


def usable_chats() -> list[Chat]:
    """A slip in one chat's setting stops neither the others nor a training job."""
    found = read_chats(os.environ)
    for complaint in (*found.faults, *found.doubts):
        log.warning("%s", complaint)
    return found.chats


@contextlib.asynccontextmanager
async def notifying(
    settings: Settings,
    monitor: Monitor,
    address: Address,
    outboxes: Sequence[Outbox],
    announced: Deduplicator,
    recorder: Recorder,
) -> AsyncIterator[None]:
    """What is still unsent at the end goes out at once, and gets a bounded wait."""
    if not outboxes:
        yield
        return
    # With no record of what was announced, nothing from before this start is news.
    before = await recorder.recall(ANNOUNCED, list[Alert])
    announced.note(before or ())
    announced.since = monitor.started if before is None else None
    waiting = await recorder.recall(WAITING, dict[str, list[Message]]) or {}
    for outbox in outboxes:
        for message in waiting.get(outbox.chat.name, ()):
            outbox.add(message)
    gpus = GpuAlerts(monitor, settings.devices, settings.hostname, before or (), alone=settings.transient)
    notifier = DirectNotifier(monitor, gpus, settings.hostname, Announcer(announced, settings.language))
    # The page of a `trainmon run` is gone by the time that someone follows the link.
    links = Links(
        settings.public_url
        or (None if settings.transient else f"http://{address.as_seen(settings.hostname)}")
    )

    kept: dict[str, object] = {}

    def keep() -> None:
        """Save what a restart must neither lose nor repeat."""
        unsent = {outbox.chat.name: [*outbox.waiting] for outbox in outboxes}
        for name, value in ((WAITING, unsent), (ANNOUNCED, [*announced.firing.values()])):
            if kept.get(name) != value:
                recorder.keep(name, value)
                kept[name] = value

    def send(*, last_chance: bool = False) -> None:
        try:
            for message in notifier.due(links, time.time(), time.monotonic(), last_chance=last_chance):
                send_to_all(outboxes, message)
        except Exception:
            log.exception("making a message failed")

    async def each_second(action: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(1)
            action()

    async def live_runs() -> list[RunStatus]:
        return [run.status(only_active=True) for run in monitor.views() if not run.over]

    keep()
    keeping, sending = asyncio.create_task(each_second(keep)), [asyncio.create_task(each_second(send))]
    if settings.digest:
        sending.append(
            asyncio.create_task(send_digests(settings.digest, live_runs, outboxes, settings.language, links))
        )
    try:
        yield
    finally:
        for task in sending:
            task.cancel()
        send(last_chance=True)
        await close_all(outboxes)
        keeping.cancel()
        keep()
