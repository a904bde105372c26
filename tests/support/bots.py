"""Stand-ins for the chat bots. They check signatures, sizes and rates as the vendors document them."""

import base64
import hashlib
import hmac
import json
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from support.exporter import wait_for

FEISHU_SECRET, DINGTALK_SECRET = "hush-feishu", "SEChush-dingtalk"
PATHS = {
    "feishu": "/open-apis/bot/v2/hook/hush-1",
    "dingtalk": "/robot/send?access_token=hush-2",
    "wecom": "/cgi-bin/webhook/send?key=hush-3",
    "webhook": "/hook/hush-4",
    "apprise": "/json/hush-5",
    "heartbeat": "/ping/hush-6",
}
BOTS = ("feishu", "dingtalk", "wecom")


def signature(key, message):
    return base64.b64encode(hmac.new(key.encode(), message.encode(), hashlib.sha256).digest()).decode()


class Bots(ThreadingHTTPServer):
    """`texts[chat]` is what its readers saw. `script[chat]` lists (status, body) answers to give first."""

    def __init__(self, minute=60):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.minute = minute  # in seconds
        self.texts, self.bodies, self.script, self.refusals, self.times = (
            defaultdict(list) for _ in range(5)
        )
        self.blocked_until = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_error):
        self.shutdown()
        self.server_close()

    def url(self, chat):
        return f"{'json' if chat == 'apprise' else 'http'}://127.0.0.1:{self.server_port}{PATHS[chat]}"

    def env(self, *chats):
        env = {
            f"TRAINMON_{chat.upper()}_URL{'S' * (chat == 'apprise')}": self.url(chat)
            for chat in chats or BOTS
        }
        for chat, secret in (("FEISHU", FEISHU_SECRET), ("DINGTALK", DINGTALK_SECRET)):
            if f"TRAINMON_{chat}_URL" in env:
                env[f"TRAINMON_{chat}_SECRET"] = secret
        return env

    def about(self, word, chat="wecom"):
        return [text for text in self.texts[chat] if word in text]

    def wait_about(self, word, chat="wecom"):
        return wait_for(lambda: self.about(word, chat), timeout=60, what=f"{word!r} in {chat}")

    def _over(self, chat, most, seconds):
        return sum(time.monotonic() - each < seconds for each in self.times[chat]) > most

    def feishu(self, _query, raw):
        body = json.loads(raw)
        stamp = body.get("timestamp", "0")
        if (
            body.get("sign") != signature(f"{stamp}\n{FEISHU_SECRET}", "")
            or abs(time.time() - int(stamp)) > 3600
        ):
            return 19021, "sign match fail or timestamp is not within one hour from current time"
        if self._over("feishu", 100, self.minute) or self._over("feishu", 5, self.minute / 60):
            return 11232, "frequency limited"
        if len(raw) > 20_000 or body["msg_type"] != "interactive":
            return 9499, "Bad Request"
        card = body["card"]
        parts = [
            card["header"]["title"],
            *(each["text"] for each in card["elements"] if each["tag"] == "div"),
        ]
        assert {part["tag"] for part in parts} == {"plain_text"}
        return 0, "\n\n".join(part["content"] for part in parts)

    def dingtalk(self, query, raw):
        stamp = query.get("timestamp", ["0"])[0]
        expected = signature(DINGTALK_SECRET, f"{stamp}\n{DINGTALK_SECRET}")
        if query.get("sign") != [expected] or abs(time.time() - int(stamp) / 1000) > 3600:
            return 310000, "sign not match"
        if self._over("dingtalk", 20, self.minute):
            self.blocked_until = time.monotonic() + 10 * self.minute
        if time.monotonic() < self.blocked_until:
            return 410100, "send too fast"
        return (460101, "message too long") if len(raw) > 20_000 else (0, json.loads(raw)["text"]["content"])

    def wecom(self, _query, raw):
        content = json.loads(raw)["text"]["content"]
        if self._over("wecom", 20, self.minute):
            return 45009, "api freq out of limit"
        return (
            (40058, "text.content exceed max length 2048") if len(content.encode()) > 2048 else (0, content)
        )

    def webhook(self, _query, raw):
        return 0, json.loads(raw)["text"]

    def apprise(self, _query, raw):
        return 0, "{title}\n\n{message}".format(**json.loads(raw))

    def heartbeat(self, _query, _raw):
        return 0, "alive"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        bots, raw = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chat = next(chat for chat, path in PATHS.items() if self.path.startswith(path))
        bots.times[chat].append(time.monotonic())
        if bots.script[chat]:
            status, answer = bots.script[chat].pop(0)
        else:
            code, words = getattr(bots, chat)(parse_qs(urlsplit(self.path).query), raw)
            if code == 0:
                bots.bodies[chat].append(json.loads(raw or "{}"))
            (bots.refusals if code else bots.texts)[chat].append(words)
            prefix = "" if chat == "feishu" else "err"
            status, answer = 200, {f"{prefix}code": code, f"{prefix}msg": words if code else "ok"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer.encode() if isinstance(answer, str) else json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_arguments):
        pass
