"""The variables that name chats, and how two processes tell that they have the same chat."""

import hashlib
import re
from collections.abc import Mapping
from functools import cache

APPRISE, WEBHOOK = "TRAINMON_APPRISE_URLS", "TRAINMON_WEBHOOK_URL"
BOT_URLS = ("TRAINMON_FEISHU_URL", "TRAINMON_DINGTALK_URL", "TRAINMON_WECOM_URL")
KEY_ROUNDS = 100_000  # An email's address holds a password, so guessing it from the key must be slow.


def addresses(variables: Mapping[str, str], name: str) -> list[str]:
    value = variables.get(name, "").strip()
    # A comma may also stand inside one address.
    found = re.split(r"[\s,;，]+(?=[a-zA-Z][\w+.-]*://)", value.strip(",;，")) if name == APPRISE else [value]
    return [*filter(None, found)]


@cache
def chat_key(address: str) -> str:
    """An address is a secret, so only this hash of it is ever given to another process."""
    secret = address.rstrip("/").encode(errors="replace")
    return hashlib.pbkdf2_hmac("sha256", secret, b"trainmon chat", KEY_ROUNDS, dklen=8).hex()


def all_addresses(variables: Mapping[str, str]) -> list[str]:
    return [each for name in (*BOT_URLS, APPRISE, WEBHOOK) for each in addresses(variables, name)]
