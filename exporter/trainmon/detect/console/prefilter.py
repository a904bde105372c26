"""The choice of the lines in a block that the analyzer needs."""

from collections.abc import Iterator
from typing import Literal

from trainmon.detect.console.analyzer import MESSAGE_LINES
from trainmon.detect.console.shapes import Kind, Shapes, split_shapes
from trainmon.detect.console.triggers import PROGRESS, Batch

Role = Literal["trigger", "progress", "context"]
_ROLES: dict[Kind, Role] = {
    "quiet": "context",
    "progress": "progress",
    "raises": "trigger",
    "unsure": "context",
}


class Prefilter:
    """Lines of a familiar shape are looked up, and the others are searched in one batch."""

    def __init__(self) -> None:
        self._shapes = Shapes()
        self._tail = ""  # A wrapped phrase may begin in this text of the previous blocks.
        self._lines_left = 0  # It may end within this many lines.

    def roles(self, block: bytes, every_line: bool, progress: bool) -> list[Role] | None:
        """Return each line's role, or None if none is needed. The flags say what the analyzer needs now."""
        shapes = split_shapes(block)
        needless = {"quiet"} if progress else {"quiet", "progress"}
        if not (every_line or self._lines_left) and self._shapes.known_kinds(shapes) <= needless:
            return None
        kinds = self._shapes.kinds(shapes)
        roles = [_ROLES[kind] for kind in kinds]
        raws = block.split(b"\n")
        if searched := list(self._to_search(raws, kinds)):
            batch = Batch([raws[index] for index in searched], self._tail)
            self._tail = batch.tail
            for index in batch.passing(PROGRESS):
                roles[searched[index]] = "progress"
            for index in batch.triggers():
                roles[searched[index]] = "trigger"
        return roles

    def _to_search(self, raws: list[bytes], kinds: list[Kind]) -> Iterator[int]:
        """Yield the unsure lines, and those that could continue a message that one of them began."""
        for index, kind in enumerate(kinds):
            if kind == "unsure":
                self._lines_left = MESSAGE_LINES
                yield index
            elif self._lines_left and raws[index]:
                self._lines_left = 0 if kind == "progress" else self._lines_left - 1
                yield index
