"""A memory of the lines that differ only in their digits, which make up most of a training log."""

from typing import Literal

from trainmon.detect.console.lines import parse_raw
from trainmon.detect.console.patterns import ZEROS, has_keyword, may_match, squeeze
from trainmon.detect.console.triggers import PROGRESS, TRIGGERS

MAX_CACHE_BYTES = 2**19
SIGHTINGS = 5  # To classify a shape costs about as much as to search this many lines in a batch.

# Only an "unsure" line has to be searched. After one that "raises", the analyzer reads the whole message anyway.
Kind = Literal["quiet", "progress", "raises", "unsure"]


def split_shapes(block: bytes) -> list[bytes]:
    return block.translate(ZEROS).split(b"\n")


class Shapes:
    def __init__(self) -> None:
        self._kinds: dict[bytes, Kind] = {}
        self._sightings: dict[bytes, int] = {}
        self._bytes = 0

    def known_kinds(self, shapes: list[bytes]) -> set[Kind | None]:
        return set(map(self._kinds.get, shapes))

    def kinds(self, shapes: list[bytes]) -> list[Kind]:
        known = self._kinds.get
        return [known(shape) or self._learn(shape) for shape in shapes]

    def _learn(self, shape: bytes) -> Kind:
        if shape not in self._sightings:
            if self._bytes > MAX_CACHE_BYTES:
                self._kinds.clear()
                self._sightings.clear()
                self._bytes = 0
            self._bytes += len(shape) + 64
        sightings = self._sightings[shape] = self._sightings.get(shape, 0) + 1
        if sightings < SIGHTINGS:
            return "unsure"
        kind = self._kinds[shape] = _classify(shape)
        return kind


def _classify(shape: bytes) -> Kind:
    line = parse_raw(shape)
    if line.raises(False):
        return "raises"
    body = squeeze(line.body)
    keyword = has_keyword(body)
    if PROGRESS.passes(line):
        kind: Kind = "progress"
    elif keyword and (line.looks_wrapped or line.warns(False)):
        return "unsure"
    else:
        kind = "quiet"
    return "unsure" if (keyword and may_match(body)) or any(each.passes(line) for each in TRIGGERS) else kind
