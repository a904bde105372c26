"""One progress message for all live runs, at an interval."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from trainmon.model.finding import Localized
from trainmon.model.run import HEALTH_LEVELS, OUTCOMES
from trainmon.model.run_status import RunStatus
from trainmon.notify import report
from trainmon.notify.alert import Alert
from trainmon.notify.message import DIGEST, Item, Links, Message
from trainmon.notify.outbox import Outbox, send_to_all

log = logging.getLogger(__name__)

TITLE = Localized("Progress", "训练进度")


def digest(runs: Sequence[RunStatus], language: str, links: Links) -> Message | None:
    """With no live run there is nothing to say. Runs in trouble come first."""
    # A run on several nodes comes from each of them, and the one that knows of trouble speaks for it.
    live = {run.name: run for run in sorted(runs, key=_health) if run.state not in OUTCOMES}
    if not live:
        return None
    ordered = sorted(live.values(), key=lambda run: (-_health(run), run.name))
    items = [Item(time.time(), report.progress(run).in_language(language), run.name) for run in ordered]
    alerts = [Alert({"alertname": DIGEST, "severity": "info", "run": run.name}) for run in ordered]
    title = TITLE.in_language(language) + (f" ({len(items)})" if len(items) > 1 else "")
    return Message(title, "neutral", language, items, links.to(alerts), alerts)


def _health(run: RunStatus) -> int:
    return HEALTH_LEVELS.index(run.health or "ok")


async def send_digests(
    seconds: float,
    runs: Callable[[], Awaitable[Sequence[RunStatus]]],
    outboxes: Sequence[Outbox],
    language: str,
    links: Links,
) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            # A chat that is behind gets no old progress on top of its alerts.
            send_to_all(
                [each for each in outboxes if not each.waiting], digest(await runs(), language, links)
            )
        except Exception:
            log.exception("making a progress message failed")
