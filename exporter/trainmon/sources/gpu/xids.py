"""The XIDs that the driver queues. They have their own thread, since they matter most when a GPU hangs."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from trainmon.model.errors import SourceError
from trainmon.model.gpu import Gpu, XidEvent, XidUpdate
from trainmon.sources.gpu.answers import describe
from trainmon.sources.gpu.source import Session

MAX_EVENTS_PER_POLL = 10_000


class XidSource:
    """The XID poller. It holds NVML open only while the GPU source does, so that reopening resets it."""

    def __init__(self, session: Callable[[], Session | None]) -> None:
        self._current_session = session
        self._began: float | None = None  # This is set while NVML is open.
        self._event_set: Any = None
        # The key is the handle's address, since a lost GPU gives no UUID.
        self._watched: dict[int | None, Gpu] = {}

    def poll(self) -> Iterator[XidUpdate]:
        events: list[XidEvent] = []
        session, fault = self._current_session(), None
        try:
            self._drain(events)  # Drain first, since the last XID says why the session ended.
            if not session or session.began != self._began:
                self._close()
            if session and session.gpus:
                self._watch(session)
        except pynvml.NVMLError as error:
            self._close()
            fault = None if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED else describe(error)
        if events or not fault:
            yield XidUpdate(frozenset(self._watched.values()), tuple(events))
        if fault:
            raise SourceError(f"XIDs cannot be heard: {fault}")

    def _drain(self, events: list[XidEvent]) -> None:
        if not self._watched:
            return
        for _ in range(MAX_EVENTS_PER_POLL):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._event_set, 0)
            except pynvml.NVMLError_Timeout:
                return
            if gpu := self._watched.get(_address(event.device)):
                events.append(XidEvent(gpu, event.eventData, time.time()))

    def _watch(self, session: Session) -> None:
        if self._began is None:
            pynvml.nvmlInit()
            self._began = session.began
            self._event_set = pynvml.nvmlEventSetCreate()
        for gpu in set(session.gpus) - set(self._watched.values()):
            with contextlib.suppress(pynvml.NVMLError):  # The GPU supports no events, or is lost.
                handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._event_set)
                self._watched[_address(handle)] = gpu

    def _close(self) -> None:
        if self._event_set is not None:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._event_set)
        if self._began is not None:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
        self._began, self._event_set, self._watched = None, None, {}


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
