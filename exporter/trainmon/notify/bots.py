"""Feishu's, DingTalk's and WeCom's group bots. Each reports failure inside an HTTP 200."""

import base64
import hmac
import json
import re
import time
from collections.abc import Mapping
from typing import Any, ClassVar

from yarl import URL

from trainmon.notify import text
from trainmon.notify.chat import Answer, Rate, call
from trainmon.notify.message import Message

WRONG_SIGNATURE = "check the secret and this host's clock"
COPY_AGAIN = "copy the bot's whole address again"
THROTTLED = re.compile(r"(?i)too many|too fast|frequen")


def feishu_signature(secret: str, seconds: int) -> str:
    return base64.b64encode(hmac.digest(f"{seconds}\n{secret}".encode(), b"", "sha256")).decode()


def dingtalk_signature(secret: str, milliseconds: int) -> str:
    signed = f"{milliseconds}\n{secret}".encode()
    return base64.b64encode(hmac.digest(secret.encode(), signed, "sha256")).decode()


class Bot:
    name: str
    rates: tuple[Rate, ...] = (Rate(20, 61),)  # The extra second allows for network delay.
    max_tries: int | None = None
    url_path: ClassVar[str]  # Only the path is checked, since people put proxies in front.
    retry_codes: ClassVar[tuple[int, ...]]
    fixes: ClassVar[Mapping[int, str]]  # These refusals last until someone changes a setting.

    def __init__(self, url: str, secret: str) -> None:
        self.url, self._secret = url, secret

    def request(self, message: Message) -> tuple[URL, dict[str, Any]]:
        raise NotImplementedError

    async def send(self, message: Message) -> Answer:
        url, body = self.request(message)
        answer, content = await call(url, json.dumps(body, ensure_ascii=False).encode())
        try:
            reply = json.loads(content)
            code = int(next(reply[key] for key in ("code", "errcode", "StatusCode") if key in reply))
        except (ValueError, TypeError, StopIteration):
            # A page from a proxy or a captive portal does not mean that the message was delivered.
            return Answer(False, f"{answer.text}, but not from a bot", True) if answer.delivered else answer
        if code == 0:
            return answer
        detail = self._redact(str(reply.get("msg") or reply.get("errmsg") or ""))
        fix = f"; {self.fixes[code]}" if code in self.fixes else ""
        # Feishu has one code for a bad request and for throttling, so the words count too.
        passing = answer.retry or code in self.retry_codes or bool(THROTTLED.search(detail))
        return Answer(False, f"code {code}: {detail}{fix}", passing or not fix, doubtful=not passing)

    def _redact(self, detail: str) -> str:
        token = re.split(r"[/=]", self.url.rstrip("/"))[-1]
        for secret in filter(None, (self.url, token, self._secret, *URL(self.url).query.values())):
            detail = detail.replace(secret, "***")
        return " ".join(detail.split())[:200]


class Feishu(Bot):
    name = "feishu"
    rates = (Rate(100, 61), Rate(5, 1.2))
    url_path = "/bot/v2/hook/"
    retry_codes = (11232,)
    fixes: ClassVar = {
        19001: COPY_AGAIN,
        19021: WRONG_SIGNATURE,
        19022: "allow this host's IP address in the bot's settings",
        19024: "add the keyword trainmon in the bot's settings",
    }
    COLOURS: ClassVar = {"bad": "red", "good": "green", "neutral": "grey"}
    MAX_BYTES = 8000  # The whole request may have 20 KB, and JSON may double the text.

    def request(self, message: Message) -> tuple[URL, dict[str, Any]]:
        def plain(content: str) -> dict[str, str]:
            return {"tag": "plain_text", "content": content}

        elements: list[Any] = [{"tag": "div", "text": plain(text.body(message, self.MAX_BYTES))}]
        if message.link:
            label = plain(text.DASHBOARD.in_language(message.language))
            button = {"tag": "button", "text": label, "type": "primary", "url": message.link}
            elements.append({"tag": "action", "actions": [button]})
        header = {"title": plain(text.title(message)), "template": self.COLOURS[message.tone]}
        body: dict[str, Any] = {"msg_type": "interactive", "card": {"header": header, "elements": elements}}
        if self._secret:
            now = int(time.time())
            body |= {"timestamp": str(now), "sign": feishu_signature(self._secret, now)}
        return URL(self.url), body


class DingTalk(Bot):
    name = "dingtalk"
    url_path = "/robot/send?access_token="
    retry_codes = (-1, 130101, 410100, 660026)
    fixes: ClassVar = {
        300001: COPY_AGAIN,
        300005: COPY_AGAIN,
        400101: COPY_AGAIN,
        310000: f"{WRONG_SIGNATURE}, or allow this host's IP address or the keyword trainmon",
    }
    MAX_BYTES = 8000

    def request(self, message: Message) -> tuple[URL, dict[str, Any]]:
        url, now = URL(self.url), int(time.time() * 1000)
        if self._secret:
            url = url.update_query(timestamp=now, sign=dingtalk_signature(self._secret, now))
        return url, {"msgtype": "text", "text": {"content": text.whole_text(message, self.MAX_BYTES)}}


class WeCom(Bot):
    name = "wecom"
    url_path = "/webhook/send?key="
    retry_codes = (-1, 45009, 45033)
    fixes: ClassVar = {93000: COPY_AGAIN}
    MAX_BYTES = 2048

    def request(self, message: Message) -> tuple[URL, dict[str, Any]]:
        content = text.whole_text(message, self.MAX_BYTES)
        return URL(self.url), {"msgtype": "text", "text": {"content": content}}
