"""Text for a terminal. It does without rich, since Lightning changes its progress bar where that is installed."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click

from trainmon.model.finding import Localized


class Cell(NamedTuple):
    text: str
    colour: str | None = None


def plain(text: str, colour: str | None = None) -> str:
    """A tag or a file name must not be able to steer the terminal."""
    safe = "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
    return click.style(safe, fg=colour) if colour else safe


def table(titles: Sequence[Localized], rows: Sequence[Sequence[Cell]], language: str) -> Iterator[str]:
    """A column that is empty in every row is left out."""
    lines = [[Cell(title.in_language(language)) for title in titles], *rows]
    shown = [index for index in range(len(titles)) if any(row[index].text for row in rows)]
    widths = {index: max(_width(line[index].text) for line in lines) for index in shown}
    for line in lines:
        cells = ((line[index].text or "-", line[index].colour, widths[index]) for index in shown)
        yield "  ".join(padded(text, width, colour) for text, colour, width in cells).rstrip()


def padded(text: str, width: int, colour: str | None = None) -> str:
    return plain(text, colour) + " " * (width - _width(text))


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)
