"""The chat settings. Nothing is sent, and no value is shown, since each is a secret."""

from collections.abc import Iterator, Mapping

from trainmon.doctor.verdict import Verdict, note, ok, problem
from trainmon.model.translations import translated
from trainmon.notify.chat_settings import NO_CHAT, read_chats


def check_chats(variables: Mapping[str, str], of_exporter: int = 0) -> Iterator[Verdict]:
    """The exporter that runs, or its relay, has `of_exporter` chats. It may have been started from another shell."""
    found = read_chats(variables)
    yield from (problem(*translated(complaint)) for complaint in (*found.faults, *found.doubts))
    if of_exporter:
        yield ok(
            f"chats that the running exporter's alerts go to: {of_exporter}",
            f"正在运行的 exporter 的告警会发送到 {of_exporter} 个聊天渠道",
        )
    if found.chats:
        names = ", ".join(chat.name for chat in found.chats)
        yield ok(
            f"alerts go to {names}; `trainmon relay --test` sends a sample",
            f"告警将发送到 {names}；可用 `trainmon relay --test` 发一条测试消息",
        )
    elif not of_exporter:
        yield note(*translated(NO_CHAT))
