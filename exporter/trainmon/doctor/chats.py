"""The chat settings. Nothing is sent, and no value is shown, since each is a secret."""

from collections.abc import Iterator, Mapping

from trainmon.doctor.verdict import Verdict, note, ok, problem
from trainmon.model.chats import chat_key
from trainmon.model.translations import translated
from trainmon.notify.chat_settings import NO_CHAT, read_chats
from trainmon.notify.notifier import Sent

TEST = "; `trainmon relay --test` sends a sample", "；可用 `trainmon relay --test` 发一条测试消息"


def check_chats(variables: Mapping[str, str], of_exporter: Sent | None = None) -> Iterator[Verdict]:
    """`of_exporter` has the chats of the exporter that jobs report to, or of its relay. It is None if none answers."""
    found = read_chats(variables)
    yield from (problem(*translated(complaint)) for complaint in (*found.faults, *found.doubts))
    if of_exporter and of_exporter.chats:
        yield ok(
            f"chats that the running exporter's alerts go to: {of_exporter.chats}",
            f"正在运行的 exporter 的告警会发送到 {of_exporter.chats} 个聊天渠道",
        )
    elif not found.chats:
        yield note(*translated(NO_CHAT))
    for chat in found.chats:
        name = chat.name
        if of_exporter is None:
            yield ok(
                f"{name} gets the alerts of jobs and exporters that you start from this shell{TEST[0]}",
                f"从本 shell 启动的任务和 exporter 的告警会发送到 {name}{TEST[1]}",
            )
        elif chat_key(chat.url) in of_exporter.keys:
            yield ok(
                f"{name} is one of them, and gets each message once", f"{name} 是其中之一，每条消息只收到一次"
            )
        else:
            yield note(
                f"the running exporter does not send to {name}, so that gets only the messages of jobs that you start "
                f"from this shell with `trainmon run` or a client, or follow with `trainmon watch`{TEST[0]}",
                f"正在运行的 exporter 不会发送到 {name}，因此它只收到从本 shell 用 `trainmon run` 或客户端启动、"
                f"或用 `trainmon watch` 监控的任务的消息{TEST[1]}",
            )
