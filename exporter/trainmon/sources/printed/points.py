"""The points that have been read and not yet taken."""

from collections import defaultdict
from collections.abc import Iterable

from trainmon.model.point import Series
from trainmon.model.tags import SUMMARY
from trainmon.sources.printed.records import Record, numbers

Tags = tuple[str, ...]


class Points:
    def __init__(self) -> None:
        self.rows: defaultdict[Tags, list[tuple[int, tuple[float, ...]]]] = defaultdict(list)
        self._evaluations: dict[Tags, tuple[int, tuple[str, ...]]] = {}  # These came last.

    def add_evaluation(self, record: Record, step: int | None, *, trained: bool) -> None:
        layout = record.reader.layout
        tags = layout.evaluation.tags
        if not tags or step is None:
            return
        if trained and tags in self._evaluations:  # It may be the test set, under the same names.
            tags = tuple(tag + SUMMARY for tag in tags)
        texts, last = record.reader.evaluation(record.line), self._evaluations.get(tags)
        # A bar goes on showing the last evaluation, and each rank may print it.
        if not (last and texts == last[1] and (layout.is_bar or step == last[0])):
            self._evaluations[tags] = step, texts
            self.rows[tags].append((step, numbers(texts)))

    def take(self, time: float) -> list[Series]:
        """Lines with different keys may share a tag, whose points are then put in order of their steps."""
        found: dict[str, Series] = {}
        for tags, each in self.rows.items():
            steps, values = zip(*each, strict=True)
            for tag, column in zip(tags, zip(*values, strict=True), strict=True):
                own_steps = steps
                if earlier := found.get(tag):
                    points = [
                        *zip(earlier.steps, earlier.values, strict=True),
                        *zip(steps, column, strict=True),
                    ]
                    own_steps, column = zip(*sorted(points, key=lambda point: point[0]), strict=True)
                found[tag] = Series(tag, own_steps, [time] * len(own_steps), column)
        self.rows.clear()
        return list(found.values())


def in_a_row(parts: Iterable[Series], time: float) -> list[Series]:
    """Return one series for each tag, with the points of its parts one after the other."""
    found: dict[str, tuple[list[int], list[float]]] = {}
    for part in parts:
        steps, values = found.setdefault(part.tag, ([], []))
        steps += part.steps
        values += part.values
    return [Series(tag, steps, [time] * len(steps), values) for tag, (steps, values) in found.items()]
