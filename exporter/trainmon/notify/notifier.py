"""Tells the chats what is new. The exporter, the relay and a job's own command each feed one of these."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Sequence

import msgspec

from trainmon.model.run import base_name
from trainmon.model.run_status import RunStatus
from trainmon.model.runbooks import EVENT_SECONDS, FOR_END, FOR_KIND
from trainmon.notify.alert import MAX_REMEMBERED, Alert, Deduplicator
from trainmon.notify.cards import News, merge_faults
from trainmon.notify.chat import Chat
from trainmon.notify.details import RunDetails
from trainmon.notify.digest import digest
from trainmon.notify.message import Links, Message
from trainmon.notify.outbox import Outbox
from trainmon.notify.render import render
from trainmon.notify.unsent import Unsent

log = logging.getLogger(__name__)


class State(msgspec.Struct):
    """What a restart must neither repeat nor lose."""

    announced: list[Alert] = []
    waiting: dict[str, list[Message]] = {}  # Keyed by the chat's name.
    findings: list[tuple[str, str, float]] = []  # Each event that was sent has its alert, run and time.


class Sent(msgspec.Struct):
    """What a notifier says of one run."""

    chats: int
    alerts: list[Alert]  # Every chat has taken these, or refused them for good.
    keys: list[str] = []  # These are the chats'.


class Notifier:
    def __init__(
        self, chats: Sequence[Chat], language: str, links: Links, *, transient: bool = False
    ) -> None:
        """One that is `transient` will not be restored, so it leaves what is waiting to the next sender."""
        self.outboxes = [Outbox(chat, self._save) for chat in chats]
        self._unsent = Unsent() if transient else None
        self.announced = Deduplicator()
        self._language, self._links = language, links
        self._events: deque[tuple[str, str, float]] = deque(maxlen=MAX_REMEMBERED)
        self._keep: Callable[[State], None] = lambda _: None

    def restore(self, state: State, keep: Callable[[State], None]) -> None:
        """From now on, `keep` gets the state after each change."""
        self._keep = keep
        self.announced.note(state.announced)
        self._events.extend(state.findings)
        for outbox in self.outboxes:
            for message in state.waiting.get(outbox.chat.name, ()):
                outbox.add(message)
        self._save()

    def _save(self) -> None:
        if self._unsent:
            self._unsent.keep(self.outboxes)
        waiting = {outbox.chat.name: [*outbox.waiting] for outbox in self.outboxes if not self._unsent}
        self._keep(State([*self.announced.firing.values()], waiting, [*self._events]))

    def is_news(self, alert: Alert) -> bool:
        """A clock that is set back makes a past event look recent again."""
        event = alert.name, alert.get("run_id"), alert.event_time
        return self.announced.is_news(alert) and not (alert.firing and event in self._events)

    def tell(self, news: Sequence[News]) -> list[Alert]:
        """Make one message of the alerts of each name. Return those that have had a message of their own name."""
        told, by_chats = [], defaultdict(list)
        for alert, details in news:
            if not self._is_repeat(alert, details):
                by_chats[details.covered if details else frozenset()].append((alert, details))
        for covered, rest in by_chats.items():
            faults, rest = merge_faults(rest, self._events, self._language, self._links)
            for message in faults:
                self.send(message, covered)
            for name in dict.fromkeys(alert.name for alert, _ in rest):
                group = [(alert, self._untold(alert, each)) for alert, each in rest if alert.name == name]
                if found := render(group, self._language, self._links):
                    self.send(found, covered)
                    told += [alert for alert, _ in group]
        self.announced.note(alert for alert, _ in news)
        self._save()
        return told

    def send(self, message: Message, covered: Collection[str] = ()) -> None:
        """Another sender tells the chats whose keys are `covered`."""
        for outbox in self.outboxes:
            if not (covered and outbox.key in covered):
                outbox.add(message)

    def _is_repeat(self, alert: Alert, details: RunDetails | None) -> bool:
        """An event is sent once, though Prometheus raises it again after an outage or when its run is set aside."""
        if alert.firing and alert.get("run_id"):
            self._events.append((alert.name, alert.get("run_id"), alert.event_time))
            return False
        if details and (details.is_sent_directly(alert) or details.is_of_predecessor(alert)):
            return True
        finding, run = details and details.behind(alert), details.run if details else None
        if not (alert.firing and (finding or alert.name in FOR_END.values())):
            return False
        # An older exporter gives no id. Two of its runs may share a name but for its suffix, but their starts differ.
        name, when = base_name(alert.get("run")), finding.time if finding else alert.event_time
        keys = [f"{name}@{run.began}", *filter(None, [run.id])] if run and run.began else [name]
        if any((alert.name, key, when) in self._events for key in keys):
            return not (details and finding) or details.has_seen(alert)
        self._events.extend((alert.name, key, when) for key in {name, *keys})
        return False

    def _untold(self, alert: Alert, details: RunDetails | None) -> RunDetails | None:
        """A trainer may raise several alerts of its own between two messages, and each is sent once."""
        if not (
            details and details.run and alert.name == FOR_KIND["custom"] and (latest := details.behind(alert))
        ):
            return details
        key = details.run.id or details.run.name
        before = [time for name, run, time in self._events if (name, run) == ("said", key)]
        self._events.append(("said", key, latest.time))
        return details._replace(told_until=before[-1] if before else alert.began - EVENT_SECONDS)

    def sent_of(self, run: str) -> Sent:
        def is_own(alert: Alert) -> bool:
            return base_name(alert.labels.get("run", "")) == base_name(run)

        queued = (alert for outbox in self.outboxes for each in outbox.waiting for alert in each.alerts)
        waiting = {alert.name for alert in queued if is_own(alert)}
        left = [each for each in self.announced.firing.values() if is_own(each) and each.name not in waiting]
        return Sent(len(self.outboxes), left, [outbox.key for outbox in self.outboxes])

    async def send_digests(
        self,
        seconds: float | None,
        runs: Callable[[], Awaitable[Sequence[RunStatus]]],
        covered: Callable[[], Collection[str]] = tuple,
    ) -> None:
        while seconds:
            await asyncio.sleep(seconds)
            try:
                if message := digest(await runs(), self._language, self._links):
                    # A chat that is behind gets no old progress on top of its alerts.
                    self.send(message, [*covered(), *(each.key for each in self.outboxes if each.waiting)])
            except Exception:
                log.exception("making a progress message failed")

    async def drain(self, timeout: float) -> None:
        await asyncio.gather(*(outbox.drain(timeout) for outbox in self.outboxes))

    async def close(self, timeout: float) -> None:
        await self.drain(timeout)
        for outbox in self.outboxes:
            outbox.stop()
            if outbox.waiting:
                log.warning(
                    "stopping with messages still waiting for %s: %d", outbox.chat.name, len(outbox.waiting)
                )
        self._save()
        if self._unsent:
            self._unsent.release()
