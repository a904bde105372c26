"""A plain webhook, and every service that apprise knows."""

import asyncio
import logging
from typing import Any

import msgspec

from trainmon.notify import text
from trainmon.notify.chat import Answer, Rate, call
from trainmon.notify.message import Message


class Webhook:
    """A webhook that gets Alertmanager's format, with the message's title and text added."""

    name = "webhook"
    rates: tuple[Rate, ...] = ()
    max_tries: int | None = None
    MAX_BYTES = 20_000

    def __init__(self, url: str) -> None:
        self._url = url

    async def send(self, message: Message) -> Answer:
        first, *others = message.alerts
        body = {
            "version": "4",
            "status": first.status,
            "groupLabels": {"alertname": first.name},
            "commonLabels": dict(set(first.labels.items()).intersection(*(a.labels.items() for a in others))),
            "alerts": message.alerts,
            "title": text.title(message),
            "text": text.whole_text(message, self.MAX_BYTES),
        }
        return (await call(self._url, msgspec.json.encode(body)))[0]


class AppriseChat:
    rates: tuple[Rate, ...] = (Rate(20, 61),)
    # apprise does not say which recipient failed, so the others get a copy on every retry.
    max_tries: int | None = 12
    MIN_BYTES, MAX_BYTES = 200, 8000

    def __init__(self, url: str, number: int) -> None:
        import apprise  # It is slow to import.

        logging.getLogger("apprise").disabled = True  # Its log lines quote addresses.
        self._apprise: Any = apprise.Apprise()
        if not self._apprise.add(url):
            raise ValueError
        self.name = f"apprise-{number}-{url.partition(':')[0].lower()}"

    async def send(self, message: Message) -> Answer:
        title, link = text.title(message), text.link_line(message)
        room = min(self.MAX_BYTES, self._apprise[0].body_maxlen) - len((title + link).encode()) - 4
        body = text.body(message, max(room, self.MIN_BYTES)) + link
        kind = {"bad": "failure", "good": "success", "neutral": "info"}[message.tone]
        sent = await asyncio.to_thread(self._apprise.notify, body, title, kind, body_format="text")
        return (
            Answer(True, "accepted")
            if sent
            else Answer(False, "not accepted; try it with `apprise -vv`", True)
        )
