"""Messages that a chat had not taken when their job ended. They wait on disk for any sender that has this chat."""

import asyncio
import contextlib
import fcntl
import logging
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from trainmon.client.outcomes import state_directory, write_private
from trainmon.model.chats import chat_key
from trainmon.notify.chat import Chat
from trainmon.notify.message import Message
from trainmon.notify.outbox import GIVE_UP_SECONDS, MAX_WAITING, Outbox

log = logging.getLogger(__name__)


def leave_unsent(outbox: Outbox) -> None:
    try:
        while outbox.waiting:
            path = state_directory() / "unsent" / f"{outbox.key}-{time.time_ns()}.json"
            write_private(path, msgspec.json.encode(outbox.waiting[0]))
            outbox.waiting.popleft()
    except (OSError, RuntimeError) as error:
        log.warning("cannot keep the messages for %s: %s", outbox.chat.name, error)


def files_of(chat: Chat) -> list[Path]:
    """Return them with the oldest first."""
    with contextlib.suppress(OSError, RuntimeError):
        # Most of the time there is none, and the key is slow to make.
        if found := sorted((state_directory() / "unsent").glob("*.json")):
            return [path for path in found if path.name.startswith(chat_key(chat.url))]
    return []


async def send_unsent(chats: Sequence[Chat]) -> None:
    """Return when they have left, or at once if another process is sending them. Nothing is lost if it is killed."""
    await asyncio.gather(*map(_send, chats))


async def _send(chat: Chat) -> None:
    if not (paths := files_of(chat)):
        return
    outbox, deadline = Outbox(chat), time.monotonic() + GIVE_UP_SECONDS
    with contextlib.suppress(OSError), paths[0].with_name(f"{outbox.key}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            while (paths := files_of(chat)) and time.monotonic() < deadline:
                with contextlib.suppress(msgspec.DecodeError):
                    if len(paths) <= MAX_WAITING:
                        outbox.add(msgspec.json.decode(paths[0].read_bytes(), type=Message))
                await outbox.drain(None)
                paths[0].unlink()
        finally:
            outbox.stop()
