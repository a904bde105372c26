"""Where a run's histograms, text and images lie in its files."""

from array import array
from typing import NamedTuple

from trainmon.model.media import Media, MediaKind, Spread

KEPT_PER_TAG = 64


class Location(NamedTuple):
    step: int
    path: str
    tag: str  # It is spelt as in the file.
    offset: int


class TagIndex:
    """One tag's items, thinned evenly as they grow. The newest is always kept."""

    def __init__(self, tag: str) -> None:
        self.spread: Spread | None = None
        self._tag = tag
        self._steps, self._offsets = array("q"), array("q")
        self._paths: list[str] = []
        self._count = 0
        self._stride = 1

    def add(self, item: Media, path: str) -> None:
        columns = (self._steps, self._offsets, self._paths)
        if self._count and (self._count - 1) % self._stride:
            for column in columns:
                column.pop()
        elif len(self._steps) >= KEPT_PER_TAG:
            for column in columns:
                del column[1::2]
            self._stride *= 2
        self._steps.append(item.step)
        self._offsets.append(item.offset)
        self._paths.append(path)
        self._count += 1
        self.spread = item.spread

    @property
    def steps(self) -> list[int]:
        return self._steps.tolist()

    def locations(self) -> list[Location]:
        rows = zip(self._steps, self._paths, self._offsets, strict=True)
        return [Location(step, path, self._tag, offset) for step, path, offset in rows]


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

    def prepend(self, earlier: "MediaIndex") -> None:
        later, self.by_tag = self.by_tag, earlier.by_tag
        for (kind, name), index in later.items():
            for step, path, tag, offset in index.locations():
                self.add(name, Media(kind, tag, step, 0.0, offset, index.spread), path)
