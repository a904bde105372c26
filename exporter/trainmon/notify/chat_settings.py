"""The chats that the variables name. No value is ever shown: each is a secret."""

import asyncio
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from trainmon.model.address import web_address
from trainmon.model.chats import APPRISE, BOT_URLS, WEBHOOK, addresses
from trainmon.notify import text
from trainmon.notify.bots import Bot, DingTalk, Feishu, WeCom
from trainmon.notify.chat import Answer, Chat, Rate, call
from trainmon.notify.message import Message

log = logging.getLogger(__name__)


class Webhook:
    """A webhook that gets Alertmanager's format, with the message's title and text added."""

    name = "webhook"
    rates: tuple[Rate, ...] = ()
    max_tries: int | None = None
    MAX_BYTES = 20_000

    def __init__(self, url: str) -> None:
        self.url = url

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
        return (await call(self.url, msgspec.json.encode(body)))[0]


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
        self.url, self.name = url, f"apprise-{number}-{url.partition(':')[0].lower()}"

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


BOTS: dict[str, type[Bot]] = dict(zip(BOT_URLS, (Feishu, DingTalk, WeCom), strict=True))
ADDRESSES = (*BOTS, APPRISE, WEBHOOK)
VARIABLES = (*ADDRESSES, *(name.removesuffix("URL") + "SECRET" for name in BOTS))
NO_CHAT = f"no chat is set, so none gets alerts; set one of {', '.join(ADDRESSES)}"


@dataclass
class ChatSettings:
    chats: list[Chat] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # Each of these leaves a chat unusable.
    doubts: list[str] = field(default_factory=list)  # The chat is used despite these.


def read_chats(variables: Mapping[str, str]) -> ChatSettings:
    found = ChatSettings()

    def value(name: str) -> str:
        return variables.get(name, "").strip()

    def address(name: str) -> str | None:
        try:
            return web_address(value(name)) if value(name) else None
        except ValueError as error:
            found.faults.append(f"{name}: {error}")
            return None

    for name, bot in BOTS.items():
        secret = name.removesuffix("URL") + "SECRET"
        if url := address(name):
            found.chats.append(bot(url, value(secret)))
            if not re.search(rf"{re.escape(bot.url_path)}[\w=&%.-]+$", url):
                found.doubts.append(f"{name} is not https://…{bot.url_path}…; copy the bot's whole address")
        elif value(secret) and not value(name):
            found.faults.append(f"{secret} has no address to go with it; set {name}")
    if (secret := value("TRAINMON_DINGTALK_SECRET")) and not secret.startswith("SEC"):
        found.doubts.append("TRAINMON_DINGTALK_SECRET must start with SEC; copy the bot's signing secret")
    for number, url in enumerate(addresses(variables, APPRISE), 1):
        try:
            if len(url.split()) > 1:
                raise ValueError
            found.chats.append(AppriseChat(url, number))
        except ValueError:
            found.faults.append(f"{APPRISE}: apprise does not understand address {number}; correct it")
    if url := address(WEBHOOK):
        found.chats.append(Webhook(url))
    return found


def usable_chats() -> list[Chat]:
    """A slip in one chat's setting stops neither the others nor a training job."""
    found = read_chats(os.environ)
    for complaint in (*found.faults, *found.doubts):
        log.warning("%s", complaint)
    return found.chats
