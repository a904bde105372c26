"""Takes Alertmanager's webhook, and tells the chats what is new in it."""

import asyncio
import logging
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from aiohttp import web

from trainmon.model import metrics
from trainmon.model.metrics import Sample
from trainmon.model.run import base_name
from trainmon.model.runbooks import FOR_END
from trainmon.notify.alert import MAX_REMEMBERED, Alert, Deduplicator, posted_alerts
from trainmon.notify.cards import News, merge_faults
from trainmon.notify.chat import Chat, call
from trainmon.notify.conditions import SENT_DIRECTLY
from trainmon.notify.deliveries import sent_of
from trainmon.notify.details import OF_FAULTS, Exporters, OwnMessages, RunDetails
from trainmon.notify.message import Links, Message
from trainmon.notify.outbox import Outbox, outbox_samples, send_to_all
from trainmon.notify.prometheus import OwnRules, PrometheusLiveness
from trainmon.notify.render import render

log = logging.getLogger(__name__)

# Alertmanager posts each run's alerts apart, so those that fired together arrive within this many seconds.
MERGE_SECONDS = 0.3
MAX_OPEN_QUESTIONS = 16
ASKING_SECONDS = 5.0  # After this, a message goes out with the details that there are.


class State(msgspec.Struct):
    """What a restart must neither repeat nor lose."""

    announced: list[Alert] = []
    waiting: dict[str, list[Message]] = {}
    findings: list[tuple[str, str, float]] = []  # Each event that was sent has its alert, run and time.


class Relay:
    def __init__(
        self,
        chats: Sequence[Chat],
        exporters: Exporters,
        language: str,
        links: Links,
        heartbeat_url: str | None = None,
        state_file: Path | None = None,
        rules: OwnRules | None = None,
    ) -> None:
        self._exporters, self._language, self._links = exporters, language, links
        self._heartbeat_url, self._state_file = heartbeat_url, state_file
        self._heartbeat_failing = False
        self._arrived: list[Alert] = []
        self._merging: asyncio.Task[None] | None = None
        self._own_messages, self._rules = OwnMessages(), rules or OwnRules(None)
        self.outboxes = [Outbox(chat, self._save) for chat in chats]
        self.scrapes = PrometheusLiveness()
        kept = self._load()
        self._remembers_since, state = (0.0, kept) if kept else (time.time(), State())
        self._inherited: set[str] = set()
        self._findings = deque(state.findings, MAX_REMEMBERED)
        self._announced = Deduplicator(state.announced)
        for outbox in self.outboxes:
            for message in state.waiting.get(outbox.chat.name, ()):
                outbox.add(message)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/alerts", self._receive_alerts),
            web.post("/heartbeat", self._pass_heartbeat),
            web.get("/sent", self._tell_sent),
        ]

    def samples(self) -> Iterator[Sample]:
        yield from outbox_samples(self.outboxes)
        if self._heartbeat_url:
            yield Sample(metrics.HEARTBEAT_FAILING, {}, int(self._heartbeat_failing))

    async def _receive_alerts(self, request: web.Request) -> web.Response:
        try:
            alerts = posted_alerts(await request.read())
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise web.HTTPBadRequest(text=f"This is not Alertmanager's webhook: {error}\n") from None
        # With no chat nothing counts as announced, so one that is added later hears of what still stands.
        if self.outboxes:
            self._arrived += filter(_is_for_chats, alerts)
            self._merging = self._merging or asyncio.create_task(self._merge())
            await asyncio.shield(self._merging)  # Alertmanager hears OK only once the message is kept.
        return web.Response(text="OK")

    async def _merge(self) -> None:
        await asyncio.sleep(MERGE_SECONDS)
        alerts, self._arrived, self._merging = self._arrived, [], None
        await self._announce([*{alert.key: alert for alert in alerts}.values()])

    async def _tell_sent(self, request: web.Request) -> web.Response:
        sent = sent_of(request.query.get("run", ""), self._announced, self.outboxes)
        return web.json_response(body=msgspec.json.encode(sent))

    async def _announce(self, alerts: Sequence[Alert]) -> None:
        self._inherit(alerts)
        alerts = [alert for alert in alerts if not self._only_lapsed(alert)]
        news = [alert for alert in alerts if self._announced.is_news(alert)]
        details, news = await asyncio.gather(self._ask(news), self._rules.with_values(news))
        # A second copy may have come in meanwhile, so they are judged again, with no wait from here on.
        news = [alert for alert in news if self._announced.is_news(alert)]
        unsent: list[News] = []
        for alert in news:
            known = details.get(_question(alert))
            if known and (_is_sent_directly(alert, known) or known.is_of_predecessor(alert)):
                continue
            if not self._sent_before(alert, known):
                unsent.append((alert, self._own_messages.untold(alert, known)))
        faults, unsent = merge_faults(unsent, self._findings, self._language, self._links)
        for message in faults:
            send_to_all(self.outboxes, message)
        by_name = defaultdict(list)
        for each in unsent:
            by_name[each[0].name].append(each)
        for group in by_name.values():
            send_to_all(self.outboxes, render(group, self._language, self._links))
        self._announced.note(news)
        self._save()

    def _inherit(self, alerts: Sequence[Alert]) -> None:
        """With no record of the time before the start, what began then counts as sent."""
        for alert in alerts:
            if alert.began < self._remembers_since and alert.key not in self._inherited:
                self._inherited.add(alert.key)
                if not alert.firing:
                    self._announced.note([alert.standing(self._remembers_since)])

    def _only_lapsed(self, alert: Alert) -> bool:
        """Treat an alert that only a Prometheus outage resolved as still firing, so that its return is no news."""
        lapsed = not alert.firing and self.scrapes.may_have_lapsed(alert.ended)
        if lapsed and self._announced.is_news(alert):
            self._announced.note([alert.standing(alert.ended)])
        return lapsed

    def _sent_before(self, alert: Alert, details: RunDetails | None) -> bool:
        """An event is sent once, though Prometheus raises it again after an outage or when its run is set aside."""
        finding = details and details.behind(alert)
        if not (alert.firing and (finding or alert.name in FOR_END.values())):
            return False
        # Two live runs may share a name but for its suffix. An older exporter gives no id, but their starts differ.
        name, when = base_name(alert.get("run")), finding.time if finding else alert.event_time
        began = details.run.began if details and details.run else None
        runs = (
            [name]
            if began is None
            else [f"{name}@{began}", *filter(None, [details and details.run and details.run.id])]
        )
        if any((alert.name, run, when) in self._findings for run in runs):
            return not (details and finding) or details.has_seen(alert)
        self._findings.extend((alert.name, run, when) for run in {name, *runs})
        return False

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

    def _load(self) -> State | None:
        try:
            return (
                msgspec.json.decode(self._state_file.read_bytes(), type=State) if self._state_file else None
            )
        except FileNotFoundError:
            return None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("cannot read %s, so what still fires may be sent again: %s", self._state_file, error)
            return None

    def _save(self) -> None:
        if not self._state_file:
            return
        waiting = {outbox.chat.name: list(outbox.waiting) for outbox in self.outboxes}
        state = State([*self._announced.firing.values()], waiting, [*self._findings])
        draft = self._state_file.with_suffix(".new")
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(msgspec.json.encode(state))
            draft.replace(self._state_file)
        except OSError as error:  # Messages must go out most of all when the disk is full.
            log.warning("cannot write %s: %s", self._state_file, error.strerror)


def _is_for_chats(alert: Alert) -> bool:
    """Filter as the bundle's routes do, for an Alertmanager that posts everything."""
    return alert.labels.get("severity") != "warning" and alert.name != "Heartbeat"


def _is_sent_directly(alert: Alert, details: RunDetails) -> bool:
    """An exporter tells of a card that has failed, but not of one that is only silent."""
    return details.sends_directly and (alert.name in SENT_DIRECTLY or bool(details.failed_card(alert)))


def _question(alert: Alert) -> tuple[str, str] | None:
    """Return which exporter to ask, and about which run."""
    is_known = alert.name in SENT_DIRECTLY or alert.name in OF_FAULTS
    return (alert.get("instance"), alert.labels.get("run", "")) if is_known else None
