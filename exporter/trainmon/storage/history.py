"""The history's writing thread. A disk that fails or hangs costs history, and nothing else."""

import asyncio
import contextlib
import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trainmon.sources.poller import SourceHealth, in_thread
from trainmon.storage.database import (
    FILE_NAME,
    Refused,
    is_damage,
    is_readable,
    open_for_reading,
    open_for_writing,
    quarantine,
)
from trainmon.storage.writes import delete_run, rename_run, save_notes

log = logging.getLogger(__name__)
Result = TypeVar("Result")
Write = tuple[Any, ...]  # A write is a function of `writes`, followed by its arguments.

QUEUE_LENGTH = 2000
WRITE_TIMEOUT = 2.0
OPEN_TIMEOUT = 10.0
REOPEN_SECONDS = 30.0
FAULTS = (OSError, sqlite3.Error, msgspec.DecodeError)


class History:
    def __init__(self, directory: Path, health: SourceHealth) -> None:
        self.path = directory / FILE_NAME
        self.health = health
        self.lost = 0  # This counts the lost writes.
        self.notice = ""  # This describes a loss that the user should know of.
        self._queue: queue.Queue[tuple[Sequence[Write], Future[bool]] | None] = queue.Queue()
        self._owed: list[Write] = []  # These writes failed, and come before anything else is written.
        self._opened: Future[None] = Future()
        self._db: sqlite3.Connection | None = None
        self._held = contextlib.ExitStack()  # It holds the lock and the connection.
        self._readable = False
        self._tried_at = 0.0
        self._thread = threading.Thread(target=self._work, name="history", daemon=True)

    async def open(self) -> None:
        """Start the writing thread. Raise `Refused` if the file is locked or too new."""
        self._thread.start()
        done, _ = await asyncio.wait([asyncio.wrap_future(self._opened)], timeout=OPEN_TIMEOUT)
        for opened in done:
            opened.result()

    async def close(self) -> None:
        self._queue.put(None)
        await in_thread(self._thread.join, WRITE_TIMEOUT)

    def write(self, writes: Sequence[Write]) -> Future[bool]:
        """Queue the writes as one atomic batch. The future says whether they were saved."""
        done: Future[bool] = Future()
        if self._queue.qsize() < QUEUE_LENGTH:
            self._queue.put((writes, done))
            return done
        if lasting := _lasting(writes):
            self._queue.put((lasting, Future()))
        self.lost += 1
        done.set_result(False)
        return done

    async def commit(self, writes: Sequence[Write]) -> bool:
        """Queue the writes and wait for them, unless the disk has stopped answering."""
        done = asyncio.wrap_future(self.write(writes))
        if self.health.fresh(time.monotonic()):
            await asyncio.wait([done], timeout=WRITE_TIMEOUT)
        return done.done() and done.result()

    async def read(self, query: Callable[..., Result], *arguments: object) -> Result | None:
        """Run a query on a thread. Return None if the history is unavailable."""

        def run() -> Result | None:
            try:
                with open_for_reading(self.path) as db:
                    return query(db, *arguments)
            except FAULTS as error:
                if (notice := f"cannot read {self.path}: {error}") != self.notice:
                    log.warning("history: %s", notice)
                self.notice = notice
                return None

        return await in_thread(run) if self._readable and self.health.fresh(time.monotonic()) else None

    def _work(self) -> None:
        with self._held:
            try:
                self._open()
            except Refused as refusal:
                self._opened.set_exception(refusal)
                return
            self._opened.set_result(None)
            while True:
                # All jobs that are queued by now share one transaction.
                jobs = [self._queue.get()]
                jobs += [self._queue.get() for _ in range(self._queue.qsize())]
                batch = [*self._owed, *(write for job in jobs if job for write in job[0])]
                saved = self._save(batch)
                self._owed = [] if saved else _lasting(batch)
                for writes, done in filter(None, jobs):
                    if writes and not saved:
                        self.lost += 1
                    done.set_result(saved)
                if None in jobs:
                    return

    def _open(self) -> None:
        self._tried_at = time.monotonic()
        try:
            self._db = open_for_writing(self.path, self._held)
        except Refused:
            self._held.close()
            raise
        except FAULTS as error:
            if is_damage(error):
                self._recreate(error)
            else:
                self._held.close()
                self._update_health(error)
        else:
            self._update_health(None)
        self._readable = is_readable(self.path)

    def _recreate(self, damage: Exception) -> None:
        self._db = None
        try:
            with self._held:
                kept = quarantine(self.path)
            self.notice = f"{damage}: it is kept as {kept}, and a new history has begun"
            log.warning("history: %s", self.notice)
            self._db = open_for_writing(self.path, self._held)
        except (*FAULTS, Refused) as error:
            self._held.close()
            self._update_health(error)
        else:
            self._update_health(None)

    def _save(self, writes: Sequence[Write]) -> bool:
        start = time.monotonic()
        try:
            if self._db is None and start - self._tried_at > REOPEN_SECONDS:
                self._open()
            if self._db and writes:
                with self._db:
                    for function, *arguments in writes:
                        function(self._db, *arguments)
                self.health.duration = time.monotonic() - start
                self._update_health(None)
        except Exception as error:
            if is_damage(error):
                self._recreate(error)
                self.lost += 1  # A new loss makes the recorder save every run again.
            else:
                self._update_health(error)
            return False
        self.health.last_read = time.monotonic()
        return self.health.error is None

    def _update_health(self, error: Exception | None) -> None:
        reason = error and f"cannot write {self.path}: {getattr(error, 'strerror', None) or error}"
        if reason and reason != self.health.error:
            log.warning("history: %s. Runs are still watched, but their points are not kept.", reason)
        elif self.health.error and not reason:
            log.info("history: working again")
        self.health.error, self.health.last_read = reason or None, time.monotonic()


def _lasting(batch: Sequence[Write]) -> list[Write]:
    """Return the writes that must be retried, since no later save repeats them.

    They are changes of name, deletions, and the notes that a deleted run has passed to another.
    """
    heirs = {write[2] for write in batch if write[0] is delete_run and write[2:]}
    return [
        each
        for each in batch
        if each[0] in (rename_run, delete_run) or (each[0] is save_notes and each[1] in heirs)
    ]
