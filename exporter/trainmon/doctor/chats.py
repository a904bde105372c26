"""The check of the chat settings. Nothing is sent, and no value is shown, since each is a secret."""

from collections.abc import Iterator, Mapping

from trainmon.doctor.verdict import Verdict, note, ok, problem
from trainmon.model.translations import translated
from trainmon.notify.chat_settings import NO_CHAT, read_chats


def check_chats(variables: Mapping[str, str]) -> Iterator[Verdict]:
    found = read_chats(variables)
    yield from (problem(*translated(complaint)) for complaint in (*found.faults, *found.doubts))
    if found.chats:
        names = ", ".join(chat.name for chat in found.chats)
        yield ok(
            f"alerts go to {names}; `trainmon relay --test` sends a sample",
            f"告警将发送到 {names}；可用 `trainmon relay --test` 发一条测试消息",
        )
    else:
        yield note(*translated(NO_CHAT))
