"""A line that holds metrics, with what the lines before it have said."""

from dataclasses import dataclass

from trainmon.sources.printed.lines import Reader
from trainmon.sources.printed.tokens import Counter

Position = tuple[int, int | None]  # This is a count and its total.


@dataclass(slots=True)
class Record:
    line: str
    reader: Reader
    epoch: Position | None  # It may be that of a heading.
    bar: Position | None  # A bar on another line stood here.
    stage: str  # This fold or the like was named last.
    skipped: int  # So many lines of other output came before it.

    @property
    def values(self) -> tuple[float, ...]:
        return numbers(self.reader.training(self.line))

    @property
    def position(self) -> Position:
        """Its own counter, or else the bar's."""
        step = self.reader.layout.step
        return position(self.line, step) if step else self.bar or (0, None)

    @property
    def rank(self) -> str | None:
        rank = self.reader.layout.rank
        return self.line[rank] if rank else None


def whole(text: str) -> int:
    return int(text.replace(",", ""))


def position(line: str, counter: Counter) -> Position:
    number, total = counter.number, counter.total
    try:
        return int(line[number]), int(line[total]) if total else None
    except ValueError:
        return whole(line[number]), whole(line[total]) if total else None


def numbers(texts: tuple[str, ...]) -> tuple[float, ...]:
    try:
        return tuple(map(float, texts))
    except ValueError:
        return tuple(float(text.replace(",", "")) for text in texts)
