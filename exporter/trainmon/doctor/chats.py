"""The check of the chat settings. Nothing is sent, and no value is shown, since each is a secret."""

from collections.abc import Iterator, Mapping

from trainmon.doctor.verdict import Verdict
from trainmon.notify.chat_settings import NO_CHAT, read_chats


def check_chats(variables: Mapping[str, str]) -> Iterator[Verdict]:
    found = read_chats(variables)
    yield from (Verdict("problem", complaint) for complaint in (*found.faults, *found.doubts))
    if found.chats:
        names = ", ".join(chat.name for chat in found.chats)
        yield Verdict("ok", f"alerts go to {names}; `trainmon relay --test` sends a sample")
    else:
        yield Verdict("note", NO_CHAT)
