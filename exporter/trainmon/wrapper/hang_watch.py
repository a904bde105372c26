"""What the wrapper does about a quiet job: it tells the exporter what it sees, and decides when to give up."""

import logging
import time

from trainmon.client.sender import Sender
from trainmon.model.finding import Localized
from trainmon.model.push_protocol import MAX_TEXT_LENGTH
from trainmon.sources.host.processes import ActivityMeter
from trainmon.wrapper.console import Console
from trainmon.wrapper.job import Job
from trainmon.wrapper.py_spy import stacks_of

log = logging.getLogger(__name__)

WAKING_SECONDS = 120.0  # A job that was suspended, as by Ctrl-Z, looks hung until its next step.
MEASURE_SECONDS = 1.0
PATIENCE_FACTOR = 4  # A job that stops at the same step again may only need longer there.
STUCK_SHARE = 0.25  # It must show no work for this share of its silence, so that a lull proves nothing.
NO_PROGRESS = Localized("{} has stopped making progress", "{} 已没有进展")


class HangWatch:
    """It lasts over all attempts."""

    def __init__(self, language: str) -> None:
        self._language = language
        self._patience: dict[int | None, float] = {}  # Keyed by the step at which an attempt was ended.
        self._awake_at = self._measured_at = 0.0
        self._meter = ActivityMeter()
        self._worked_at = self._quiet_since = 0.0

    def on_waking(self) -> None:
        self._awake_at = time.monotonic() + WAKING_SECONDS

    def report(self, job: Job, console: Console, sender: Sender) -> None:
        receipt, details, now = sender.receipt, sender.details, time.monotonic()
        # Under a flood, a write is nearly always under way, but then the job is not quiet.
        details["working"] = bool(job.blocked and receipt and receipt.quiet)
        if not (receipt and receipt.quiet):
            self._meter, self._quiet_since, details["activity"] = ActivityMeter(), now, None
        elif now >= self._measured_at + MEASURE_SECONDS:
            pids = frozenset(each.pid for each in job.processes())
            self._measured_at, details["activity"] = now, self._meter.measure(pids)
        if not (receipt and receipt.stuck):
            self._worked_at = now
        if not (receipt and receipt.state == "stalled" and now > self._awake_at):
            details.pop("stacks", None)
        elif "stacks" not in details:
            evidence = console.diagnosis().evidence or console.notice()
            stacks = "\n".join(filter(None, (evidence, stacks_of(job.processes()))))
            details["stacks"] = stacks[:MAX_TEXT_LENGTH]
            log.warning(
                "%s%s", NO_PROGRESS.in_language(self._language).format(receipt.run), stacks and f":\n{stacks}"
            )

    def gives_up(self, sender: Sender) -> bool:
        """Whether the job is to be ended now. If so, the next attempt gets longer at this step."""
        receipt, now = sender.receipt, time.monotonic()
        if receipt is None or not sender.is_in_touch() or "stacks" not in sender.details:
            return False
        patience = self._patience.get(receipt.step, 1.0)
        if receipt.stuck < patience or now - self._worked_at < STUCK_SHARE * (now - self._quiet_since):
            return False
        self._patience[receipt.step] = PATIENCE_FACTOR * patience
        return True
