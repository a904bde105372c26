"""One progress message for all live runs, at an interval."""

import time
from collections.abc import Sequence

from trainmon.model.finding import Localized
from trainmon.model.run import HEALTH_LEVELS, OUTCOMES
from trainmon.model.run_status import RunStatus
from trainmon.notify import report
from trainmon.notify.alert import Alert
from trainmon.notify.message import DIGEST, Item, Links, Message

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
