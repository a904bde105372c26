"""The shape of the chat settings. Nothing is sent, and no value is shown: each is a secret."""

import re
from collections.abc import Iterator, Mapping

from trainmon.cli.checkup.verdict import Verdict

# The ends of the bots' addresses. The host is free, since people put proxies in front.
WEBHOOKS = {"FEISHU": "/bot/v2/hook/", "DINGTALK": "/robot/send?access_token=", "WECOM": "/webhook/send?key="}


def check_chats(variables: Mapping[str, str]) -> Iterator[Verdict]:
    def value(name: str) -> str:
        return variables.get(name, "").strip()

    for chat, ending in WEBHOOKS.items():
        name, secret = f"TRAINMON_{chat}_URL", f"TRAINMON_{chat}_SECRET"
        if re.fullmatch(rf"https?://[^\s\"']+{re.escape(ending)}[\w=&%.-]+", value(name)):
            yield Verdict("ok", f"{name} has the right shape")
        elif value(name):
            yield Verdict(
                "problem", f"{name} is not https://…{ending}…; copy the bot's whole webhook address"
            )
        elif value(secret):
            yield Verdict("problem", f"{secret} has no address to go with it; set {name}")
    if (secret := value("TRAINMON_DINGTALK_SECRET")) and not secret.startswith("SEC"):
        yield Verdict(
            "problem", "TRAINMON_DINGTALK_SECRET must start with SEC; copy the bot's signing secret"
        )
    if urls := value("TRAINMON_APPRISE_URLS"):
        # A comma may also stand inside one address, so only words are told apart.
        if all(re.match(r"[a-zA-Z][\w+.-]*://", word) for word in urls.replace(", ", " ").split()):
            yield Verdict("ok", "TRAINMON_APPRISE_URLS has the right shape")
        else:
            yield Verdict(
                "problem", "TRAINMON_APPRISE_URLS holds something that is not service://…; correct it"
            )
    names = [*(f"TRAINMON_{chat}_URL" for chat in WEBHOOKS), "TRAINMON_APPRISE_URLS"]
    if not any(map(value, names)):
        yield Verdict("note", f"no chat is set, so none gets alerts; set one of {', '.join(names)}")
