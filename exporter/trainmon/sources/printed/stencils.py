"""Lines with many values seldom share a shape, since each value has a width of its own. One stencil fits them all."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from trainmon.model.line_layout import Layout, layout_of

NOWHERE = slice(0, 0)  # It stands for a total that a counter lacks.
_SPAN = attrgetter("start", "stop")
# Each has a number to try in place of the values, and a pattern for the numbers that it stands for.
_SPELLINGS = (("0", r"-?\d+(?:\.\d+)?(?:[eE][-+]\d+)?"), ("0.0", r"-?\d+\.\d+(?:[eE][-+]\d+)?"))


class Stencil(NamedTuple):
    places: list[slice]  # These are in the line that it was made from.
    cut: Callable[[str], tuple[str, ...] | None]  # It gives what another line has there, if that line fits.


def stencil_of(line: str, layout: Layout, columns: Sequence[str]) -> Stencil | None:
    """`epoch 0.5` is a value and `epoch 1` a counter, so the grammar is asked which spellings mean the same here."""
    if layout.has_stage_or_totals or layout.is_prose:
        return None  # Such a line is read by the layout's own places.
    values = sorted((*layout.training.places, *layout.evaluation.places), key=_SPAN)
    for probe, number in _SPELLINGS:
        # Beside other characters, a sign, a comma or a point could mean something else.
        alone = re.compile(rf"""(?<=[\s:='"(]){number}(?!,\d|\.)""")
        free = [
            each for each in values if (found := alone.match(line, each.start)) and found.end() == each.stop
        ]
        probed = line
        for place in reversed(free):
            probed = probed[: place.start] + probe + probed[place.stop :]
        other = layout_of(probed, columns)
        if not other or other.has_stage_or_totals:
            break
        if _meaning(other) == _meaning(layout):
            return _stencil(line, layout, values, free, number)
    return None


def _meaning(layout: Layout) -> tuple[object, ...]:
    return layout.kind, layout.training.tags, layout.evaluation.tags, layout.words, bool(layout.epoch)


def _stencil(
    line: str, layout: Layout, values: list[slice], free: list[slice], number: str
) -> Stencil | None:
    """The `free` values may be any `number`. The rest of a line must have the same shape, and the same names."""
    counters = (part for each in (layout.epoch, layout.step) if each for part in (each.number, each.total))
    places = sorted(filter(None, (*values, *counters, layout.rank, NOWHERE)), key=_SPAN)
    pattern, end = "", 0
    for place in sorted((*places, *layout.names), key=_SPAN):
        if place.start < end:
            return None  # A name's place may reach back over a counter.
        group = f"({number if place in free else _shape(line[place])})"
        pattern += _shape(line[end : place.start]) + (group if place in places else re.escape(line[place]))
        end = place.stop
    match = re.compile(pattern + _shape(line[end:]), re.ASCII).fullmatch
    # Each line is asked for several times in a row.
    return Stencil(places, lru_cache(maxsize=1)(lambda line: (found := match(line)) and found.groups()))


def _shape(text: str) -> str:
    return re.sub("[0-9]", r"\\d", re.escape(text))
