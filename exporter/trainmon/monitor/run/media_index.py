"""Where a run's histograms, text and images lie in its files."""

from array import array
from typing import NamedTuple

from trainmon.model.point import Media, MediaKind, Spread

KEPT_PER_TAG = 64
MAX_GROUP = 16


class Location(NamedTuple):
    step: int
    path: str
    tag: str  # It is spelt as in the file.
    offset: int
    part: int


class TagIndex:
    """One tag's items, thinned evenly as they grow. Those of one step go or stay together, and the newest stay."""

    def __init__(self, tag: str) -> None:
        self.spread: Spread | None = None
        self._tag = tag
        self._groups, self._steps, self._offsets, self._parts = (array("q") for _ in range(4))
        self._paths: list[str] = []
        self._group, self._group_size = -1, 0
        self._stride = 1

    def add(self, item: Media, path: str) -> None:
        if not self._steps or self._steps[-1] != item.step or self._group_size == MAX_GROUP:
            self._group, self._group_size = self._group + 1, 0
            self._make_room()
        self._groups.append(self._group)
        self._steps.append(item.step)
        self._offsets.append(item.offset)
        self._parts.append(item.part)
        self._paths.append(path)
        self._group_size += 1
        self.spread = item.spread

    def _make_room(self) -> None:
        while self._groups and self._groups[-1] % self._stride:
            self._drop(-1)
        if len(self._groups) >= KEPT_PER_TAG:
            self._stride *= 2
            for index in reversed(range(len(self._groups))):
                if self._groups[index] % self._stride:
                    self._drop(index)

    def _drop(self, index: int) -> None:
        for column in (self._groups, self._steps, self._offsets, self._parts, self._paths):
            del column[index]

    @property
    def is_thinned(self) -> bool:
        return self._stride > 1

    @property
    def steps(self) -> list[int]:
        return self._steps.tolist()

    def locations(self) -> list[Location]:
        rows = zip(self._steps, self._paths, self._offsets, self._parts, strict=True)
        return [Location(step, path, self._tag, offset, part) for step, path, offset, part in rows]


class MediaIndex:
    def __init__(self, max_tags: int) -> None:
        self.by_tag: dict[tuple[MediaKind, str], TagIndex] = {}
        self._max_tags = max_tags

    def add(self, name: str, item: Media, path: str) -> bool:
        """Return False if the tag is over the cap."""
        if (item.kind, name) not in self.by_tag:
            if len(self.by_tag) >= self._max_tags:
                return False
            self.by_tag[item.kind, name] = TagIndex(item.tag)
        self.by_tag[item.kind, name].add(item, path)
        return True
