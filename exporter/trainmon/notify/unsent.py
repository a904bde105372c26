"""Messages that a chat had not taken when their job ended. They wait on disk for any sender that has this chat."""

import asyncio
import contextlib
import fcntl
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from trainmon.client.outcomes import make_private, state_directory
from trainmon.model.chats import chat_key
from trainmon.notify.chat import Chat
from trainmon.notify.message import Message
from trainmon.notify.outbox import GIVE_UP_SECONDS, MAX_WAITING, Outbox

log = logging.getLogger(__name__)


class Unsent:
    """Each waiting message has a locked file, so that even a kill of its sender loses none."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, int], tuple[Message, BinaryIO]] = {}

    def keep(self, outboxes: Sequence[Outbox]) -> None:
        waiting = {(outbox.key, id(each)): each for outbox in outboxes for each in outbox.waiting}
        try:
            for key in self._files.keys() - waiting.keys():
                with self._files.pop(key)[1] as file:
                    Path(file.name).unlink(missing_ok=True)
            for key in [key for key in waiting if key not in self._files]:
                make_private(folder := state_directory() / "unsent")
                file = (folder / f"{key[0]}-{time.time_ns()}.json").open("wb", buffering=0)
                self._files[key] = waiting[key], file
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(msgspec.json.encode(waiting[key]))
        except (OSError, RuntimeError) as error:
            log.warning("cannot keep a waiting message on disk: %s", error)

    def release(self) -> None:
        while self._files:
            self._files.popitem()[1][1].close()


def _is_free(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def files_of(chat: Chat) -> list[Path]:
    """Return those that their sender has left, the oldest first."""
    with contextlib.suppress(OSError, RuntimeError):
        # Most of the time there is none, and the key is slow to make.
        if found := sorted((state_directory() / "unsent").glob("*.json")):
            return [path for path in found if path.name.startswith(chat_key(chat.url)) and _is_free(path)]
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
