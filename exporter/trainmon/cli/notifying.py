"""The exporter's own notifications, for where there is no Alertmanager."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Sequence

from trainmon.cli.settings import Settings
from trainmon.model.address import Address
from trainmon.monitor.history.recorder import Recorder
from trainmon.notify.alert import Alert
from trainmon.notify.announced import Announced
from trainmon.notify.chat import Chat
from trainmon.notify.chat_settings import read_chats
from trainmon.notify.conditions import GpuAlerts
from trainmon.notify.direct import DirectNotifier
from trainmon.notify.links import Links
from trainmon.notify.outbox import Outbox, close_all
from trainmon.web.api import Api

log = logging.getLogger(__name__)

ANNOUNCED = "announced"


def usable_chats() -> list[Chat]:
    """A slip in one chat's setting stops neither the others nor a training job."""
    found = read_chats(os.environ)
    for complaint in (*found.faults, *found.doubts):
        log.warning("%s", complaint)
    return found.chats


@contextlib.asynccontextmanager
async def notifying(
    settings: Settings, api: Api, address: Address, outboxes: Sequence[Outbox], recorder: Recorder
) -> AsyncIterator[None]:
    """What is still unsent at the end goes out at once, and gets a bounded wait."""
    if not outboxes:
        yield
        return
    # With no record of what was announced, nothing from before this start is news.
    before = await recorder.recall(ANNOUNCED, list[Alert])
    announced = Announced(since=time.time()) if before is None else Announced(before)
    recorder.keep(ANNOUNCED, [*announced.firing.values()])
    gpus = GpuAlerts(api.monitor, settings.devices, settings.hostname, before or ())
    notifier = DirectNotifier(api.monitor, gpus, api.run, settings.language, announced)
    links = Links(settings.public_url or f"http://{address.as_seen(settings.hostname)}")

    def send(links: Links, *, last_chance: bool = False) -> None:
        try:
            known = dict(announced.firing)
            for message in notifier.due(time.time(), links, last_chance=last_chance):
                for outbox in outboxes:
                    outbox.add(message)
            if announced.firing != known:
                recorder.keep(ANNOUNCED, [*announced.firing.values()])
        except Exception:
            log.exception("making a message failed")

    async def keep_sending() -> None:
        while True:
            await asyncio.sleep(1)
            send(links)

    sending = asyncio.create_task(keep_sending())
    try:
        yield
    finally:
        sending.cancel()
        # A page on a port picked for one job is gone with the job.
        send(links if settings.listen.port or settings.public_url else Links(None), last_chance=True)
        await close_all(outboxes)
