"""The XIDs received since the exporter started."""

from typing import NamedTuple

from trainmon.model.gpu import Gpu
from trainmon.model.xids import XidEvent, XidUpdate


class XidCount(NamedTuple):
    count_so_far: int
    last: XidEvent


class XidLog:
    def __init__(self) -> None:
        self.counts: dict[tuple[str, int], XidCount] = {}  # Keyed by UUID and code.
        self._last_codes: dict[str, int] = {}
        self._watched: frozenset[Gpu] = frozenset()

    def take(self, update: XidUpdate) -> None:
        self._watched = update.watched
        for event in update.events:
            key = event.gpu.uuid, event.code
            earlier = self.counts[key].count_so_far if key in self.counts else 0
            self.counts[key] = XidCount(earlier + 1, event)
            self._last_codes[event.gpu.uuid] = event.code

    def last_code(self, gpu: Gpu) -> int | None:
        """Return the GPU's last XID. With none, return 0 if the GPU is watched and None if it is not."""
        return self._last_codes.get(gpu.uuid, 0 if gpu in self._watched else None)
