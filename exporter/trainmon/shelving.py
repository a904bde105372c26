"""Joins the shelf's three parts: the monitor's list, each watched directory's files, and the history's copy."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version

from trainmon.model.shelf import ShelvedRun
from trainmon.monitor.monitor import Monitor
from trainmon.settings.options import Settings
from trainmon.sources.logs.directory import LogDirectory
from trainmon.storage import shelf
from trainmon.storage.recorder import Recorder

LOOK_SECONDS = 0.05
WAKE_TIMEOUT = 50.0  # Someone has opened a shelved run, and the page waits a minute.


class Shelving:
    def __init__(self, settings: Settings, monitor: Monitor, recorder: Recorder) -> None:
        self._monitor, self._shelf = monitor, monitor.shelf
        self._recorder, self._history = recorder, recorder.history
        self._loop = asyncio.get_running_loop()
        self._directories: dict[str, tuple[LogDirectory, Callable[[], None]]] = {}
        roots = [str(each.absolute()) for each in settings.logdir]
        reading = (roots, settings.tags, settings.max_tags, settings.stall_after, settings.host_logdir)
        self._settings = hashlib.sha256(ascii((version("trainmon"), reading)).encode()).hexdigest()[:16]
        recorder.wake = self.wake

    async def restore(self) -> None:
        valid, outdated = await self._history.read(shelf.entries, self._settings) or ([], [])
        for entry in valid:
            self._shelf.add(entry.run, entry.row)
        self.discard(outdated)
        # Their files are about to be read again.
        await self._recorder.load(self._monitor.registry.archived.intersection(outdated))

    def attach(self, logs: LogDirectory, poll_now: Callable[[], None]) -> None:
        """It must come before the directory's first poll."""
        self._directories[logs.name] = logs, poll_now
        logs.shelf.add(run for run in self._shelf.runs.values() if run.source == logs.name)
        logs.shelf.ask = partial(self._ask, logs)

    def discard(self, names: list[str]) -> None:
        if names:
            self._history.write([(shelf.discard, names)])

    async def wake(self, names: Iterable[str], timeout: float = WAKE_TIMEOUT) -> None:
        """Return once those of the runs that are shelved are back in memory."""
        waking, deadline = self._wake_soon(names), time.monotonic() + timeout
        while waking & self._shelf.runs.keys() and time.monotonic() < deadline:
            await asyncio.sleep(LOOK_SECONDS)

    def _wake_soon(self, names: Iterable[str]) -> set[str]:
        """Return those that are shelved, and whose directory is being read."""
        runs = [
            run for run in filter(None, map(self._shelf.runs.get, names)) if run.source in self._directories
        ]
        for run in runs:
            logs, poll_now = self._directories[run.source]
            logs.shelf.wanted.append(run.name)
            poll_now()
        return {run.name for run in runs}

    def _ask(self, logs: LogDirectory, all_read: bool) -> list[ShelvedRun]:
        """The directory's thread calls this. The loop takes it after the updates that the thread has handed over."""
        if not (self._shelf.runs or self._shelf.has_surplus):
            return []
        return asyncio.run_coroutine_threadsafe(self._shelve(logs, all_read), self._loop).result()

    async def _shelve(self, logs: LogDirectory, all_read: bool) -> list[ShelvedRun]:
        # A run of the same name has appeared, and only with both in memory can they be told apart.
        self._wake_soon(self._monitor.runs.keys() & self._shelf.runs.keys())
        if not self._shelf.has_surplus:
            return []
        if shelved := self._shelf.shelve(logs.name, logs.shelf.prefix, time.time(), all_read=all_read):
            self._history.write([(shelf.save, self._settings, shelved)])
        return [run for run, _ in shelved]
