"""Takes Alertmanager's webhook, and tells the chats what is new in it."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from trainmon.model import metrics
from trainmon.model.metrics import Sample
from trainmon.model.runbooks import RUNBOOKS
from trainmon.notify.alert import Alert, posted_alerts
from trainmon.notify.chat import call
from trainmon.notify.conditions import SENT_DIRECTLY
from trainmon.notify.details import OF_FAULTS, Exporters, RunDetails
from trainmon.notify.notifier import Notifier, State
from trainmon.notify.outbox import outbox_samples
from trainmon.notify.prometheus import OwnRules, PrometheusLiveness

log = logging.getLogger(__name__)

# Alertmanager posts each run's alerts apart, so those that fired together arrive within this many seconds.
MERGE_SECONDS = 0.3
MAX_OPEN_QUESTIONS = 16
ASKING_SECONDS = 5.0  # After this, a message goes out with the details that there are.


class Relay:
    def __init__(
        self,
        notifier: Notifier,
        exporters: Exporters,
        rules: OwnRules,
        heartbeat_url: str | None,
        state_file: Path | None,
    ) -> None:
        self._notifier, self._exporters, self._rules = notifier, exporters, rules
        self._heartbeat_url, self._heartbeat_failing = heartbeat_url, False
        self._arrived: list[Alert] = []
        self._merging: asyncio.Task[None] | None = None
        self.scrapes = PrometheusLiveness()
        kept = state_file and _load(state_file)
        self._remembers_since, self._inherited = 0.0 if kept else time.time(), set[str]()
        if state_file:
            notifier.restore(kept or State(), partial(_save, state_file))

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/alerts", self._receive_alerts),
            web.post("/heartbeat", self._pass_heartbeat),
            web.get("/sent", self._tell_sent),
        ]

    def samples(self) -> Iterator[Sample]:
        yield from outbox_samples(self._notifier.outboxes)
        if self._heartbeat_url:
            yield Sample(metrics.HEARTBEAT_FAILING, {}, int(self._heartbeat_failing))

    async def _receive_alerts(self, request: web.Request) -> web.Response:
        try:
            alerts = posted_alerts(await request.read())
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise web.HTTPBadRequest(text=f"This is not Alertmanager's webhook: {error}\n") from None
        # With no chat nothing counts as announced, so one that is added later hears of what still stands.
        if self._notifier.outboxes:
            self._arrived += filter(_is_for_chats, alerts)
            self._merging = self._merging or asyncio.create_task(self._merge())
            await asyncio.shield(self._merging)  # Alertmanager hears OK only once the message is kept.
        return web.Response(text="OK")

    async def _merge(self) -> None:
        await asyncio.sleep(MERGE_SECONDS)
        alerts, self._arrived, self._merging = self._arrived, [], None
        await self._announce([*{alert.key: alert for alert in alerts}.values()])

    async def _tell_sent(self, request: web.Request) -> web.Response:
        sent = self._notifier.sent_of(request.query.get("run", ""))
        return web.json_response(body=msgspec.json.encode(sent))

    async def _announce(self, alerts: Sequence[Alert]) -> None:
        self._inherit(alerts)
        alerts = [alert for alert in alerts if not self._only_lapsed(alert)]
        news = [*filter(self._notifier.is_news, alerts)]
        details, news = await asyncio.gather(self._ask(news), self._rules.with_values(news))
        # A second copy may have come in meanwhile, so they are judged again, with no wait from here on.
        self._notifier.tell(
            [(each, details.get(_question(each))) for each in news if self._notifier.is_news(each)]
        )

    def _inherit(self, alerts: Sequence[Alert]) -> None:
        """With no record of the time before the start, what began then counts as sent."""
        for alert in alerts:
            if alert.began < self._remembers_since and alert.key not in self._inherited:
                self._inherited.add(alert.key)
                if not alert.firing:
                    self._notifier.announced.note([alert.standing(self._remembers_since)])

    def _only_lapsed(self, alert: Alert) -> bool:
        """Treat an alert that only a Prometheus outage resolved as still firing, so that its return is no news."""
        lapsed = not alert.firing and self.scrapes.may_have_lapsed(alert.ended)
        if lapsed and self._notifier.is_news(alert):
            self._notifier.announced.note([alert.standing(alert.ended)])
        return lapsed

    async def _ask(self, alerts: Sequence[Alert]) -> dict[tuple[str, str] | None, RunDetails | None]:
        answers: dict[tuple[str, str] | None, RunDetails | None] = {}
        questions = iter(dict.fromkeys(filter(None, map(_question, alerts))))

        async def ask_in_turn() -> None:
            for question in questions:
                answers[question] = await self._exporters.ask(*question)

        with suppress(asyncio.TimeoutError):
            asking = asyncio.gather(*(ask_in_turn() for _ in range(MAX_OPEN_QUESTIONS)))
            await asyncio.wait_for(asking, ASKING_SECONDS)
        return answers

    async def _pass_heartbeat(self, _: web.Request) -> web.Response:
        if self._heartbeat_url:
            answer, _content = await call(self._heartbeat_url)
            if not answer.delivered and not self._heartbeat_failing:
                log.warning("the heartbeat was not taken: %s", answer.text)
            self._heartbeat_failing = not answer.delivered
        return web.Response(text="OK")


def _load(path: Path) -> State | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=State)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning("cannot read %s, so what still fires may be sent again: %s", path, error)
        return None


def _save(path: Path, state: State) -> None:
    draft = path.with_suffix(".new")
    try:
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(msgspec.json.encode(state))
        draft.replace(path)
    except OSError as error:  # Messages must go out most of all when the disk is full.
        log.warning("cannot write %s: %s", path, error.strerror)


def _is_for_chats(alert: Alert) -> bool:
    """Filter as the bundle's routes do, for an Alertmanager that posts everything."""
    return alert.labels.get("severity") != "warning" and alert.name != "Heartbeat"


def _question(alert: Alert) -> tuple[str, str] | None:
    """Return which exporter to ask, and about which run."""
    if alert.name not in RUNBOOKS and not (alert.get("host") or alert.get("Hostname")):
        return alert.get("instance"), ""  # A user's own rule needs only the host's name.
    is_known = alert.name in SENT_DIRECTLY or alert.name in OF_FAULTS
    return (alert.get("instance"), alert.labels.get("run", "")) if is_known else None
