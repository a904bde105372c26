"""Text for a terminal: columns, colours and a failure's diagnosis.

It does without rich, since Lightning changes its progress bar where that is installed.
"""

import shutil
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import click

from trainmon.detect.console.advice import failure_finding
from trainmon.model.diagnosis import Diagnosis
from trainmon.model.finding import Localized
from trainmon.model.run import Setting

PIPE_WIDTH = 120


class Cell(NamedTuple):
    text: str
    colour: str | None = None


def plain(text: str, colour: str | None = None) -> str:
    """A tag or a file name must not be able to steer the terminal."""
    safe = "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
    return click.style(safe, fg=colour) if colour else safe


def table(
    titles: Sequence[Localized], rows: Sequence[Sequence[Cell]], language: str, spare: Sequence[int] = ()
) -> Iterator[str]:
    """A column that is empty in every row is left out, and so is each `spare` one in turn while the lines are too long."""
    lines = [[Cell(title.in_language(language)) for title in titles], *rows]
    shown = [index for index in range(len(titles)) if any(row[index].text for row in rows)]
    widths = {index: max(_width(line[index].text) for line in lines) for index in shown}
    room = shutil.get_terminal_size((PIPE_WIDTH, 0)).columns
    for index in spare:
        if sum(widths.values()) + 2 * (len(widths) - 1) > room:
            widths.pop(index, None)
    for line in lines:
        cells = ((line[index].text or "-", line[index].colour, width) for index, width in widths.items())
        yield "  ".join(padded(text, width, colour) for text, colour, width in cells).rstrip()


def padded(text: str, width: int, colour: str | None = None) -> str:
    return plain(text, colour) + " " * (width - _width(text))


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


EVIDENCE = Localized("Evidence:", "依据：")
ADVICE = Localized("What to try:", "建议：")


def print_failure(
    diagnosis: Diagnosis, settings: Mapping[str, Setting], language: str, *, err: bool = False
) -> None:
    def say(text: Localized) -> str:
        return text.in_language(language)

    finding = failure_finding(diagnosis, None, settings, 0)
    prefix = "\ntrainmon: " if err else ""  # It follows the job's own output.
    lines = [
        f"{prefix}{click.style(diagnosis.cause, fg='red', bold=True)}: {say(finding.message)}",
        f"\n{say(EVIDENCE)}\n{textwrap.indent(finding.evidence, '  ')}\n\n{say(ADVICE)}",
        *(f"  {number}. {say(each)}" for number, each in enumerate(finding.advice, 1)),
    ]
    click.echo("\n".join(lines), err=err)
