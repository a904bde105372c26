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
from trainmon.storage.history import History

LOOK_SECONDS = 0.05


class Shelving:
    def __init__(self, settings: Settings, monitor: Monitor, history: History) -> None:
        self._monitor, self._shelf, self._history = monitor, monitor.shelf, history
        self._loop = asyncio.get_running_loop()
        self._directories: dict[str, LogDirectory] = {}
        self.poll_now: list[Callable[[], None]] = []
        roots = [str(each.absolute()) for each in settings.logdir]
        reading = (settings.tags, settings.max_tags, settings.stall_after, settings.host_logdir)
        self._settings = hashlib.sha256(ascii((version("trainmon"), roots, reading)).encode()).hexdigest()[
            :16
        ]

    async def restore(self) -> None:
        valid, outdated = await self._history.read(shelf.entries, self._settings) or ([], [])
        for entry in valid:
            self._shelf.add(entry.run, entry.row)
        self.discard(outdated)

    def attach(self, logs: LogDirectory) -> None:
        self._directories[logs.name] = logs
        logs.shelf.add(run for run in self._shelf.runs.values() if run.source == logs.name)
        logs.shelf.ask = partial(self._ask, logs)

    def discard(self, names: list[str]) -> None:
        if names:
            self._history.write([(shelf.discard, names)])

    def wake_soon(self, names: Iterable[str]) -> None:
        for run in filter(None, map(self._shelf.runs.get, names)):
            if logs := self._directories.get(run.source):
                logs.shelf.wanted.append(run.name)
            for poll_now in self.poll_now:
                poll_now()

    async def wake(self, names: Iterable[str], timeout: float) -> None:
        """Return once those of the runs that are shelved are back in memory."""
        self.wake_soon(shelved := self._shelf.runs.keys() & names)
        deadline = time.monotonic() + timeout
        while shelved & self._shelf.runs.keys() and time.monotonic() < deadline:
            await asyncio.sleep(LOOK_SECONDS)

    def _ask(self, logs: LogDirectory) -> list[ShelvedRun]:
        """The directory's thread calls this. The loop takes it after the updates that the thread has handed over."""
        if not (self._shelf.runs or self._shelf.has_surplus):
            return []
        return asyncio.run_coroutine_threadsafe(self._shelve(logs), self._loop).result()

    async def _shelve(self, logs: LogDirectory) -> list[ShelvedRun]:
        # A run of the same name has appeared, and only with both in memory can they be told apart.
        logs.shelf.wanted.extend(self._monitor.runs.keys() & self._shelf.runs.keys())
        if not self._shelf.has_surplus:
            return []
        if shelved := self._shelf.shelve(logs.name, logs.shelf.prefix, time.time()):
            self._history.write([(shelf.save, self._settings, shelved)])
        return [run for run, _ in shelved]
