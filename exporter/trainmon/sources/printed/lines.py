"""Cutting a console's bytes into the lines that may hold metrics, each with its layout and what came before it."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from trainmon.model.line_layout import Layout, layout_of
from trainmon.sources.printed.boxes import boxes_as_lines, start_of_open_box
from trainmon.sources.printed.stencils import NOWHERE, Stencil, stencil_of

MAX_LINE_BYTES = 2**14  # verl prints a hundred values on one line.
MAX_CACHE_BYTES = 2**19
MANY_VALUES, MAX_STENCILS = 8, 8
# A stencil costs as much as a few layouts, so only one in so many such lines is given one.
STENCIL_EVERY = 16

_NO_BREAK_SPACE = "\xa0".encode()  # A log that was copied from a web page has these.
# A nested bar, such as an evaluation's, closes with spaces and a move up. That is not the wipe before a line.
_ESCAPE = re.compile(rb"\r +\x1b\[A|\x1b\[[0-9;?]{0,30}[A-Za-z]|\x00")
_BAR_END = re.compile(rb"(?:it/s|s/it)[^\[\]\r\n]*\](?=[^\r\n ])")
_AFTER_BRACKET = re.compile(rb"\][^\r\n ]")
# A heading such as `Test Error:` has its values on the next line.
_EVALUATION_HEADING = re.compile(rb"(?im)^(test|val\w*|eval\w*)[ a-z]{0,12}: ?\n(?= )")
_SHAPE = bytes.maketrans(b"123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", b"000000000abcdefghijklmnopqrstuvwxyz")
# Every line with a layout holds one of these, except a table's row.
_KEYWORD = re.compile(
    r"loss| l_|acc|rew|epo|%\||% 0+/|it \[|━|total.{1,14}steps|val|test|gpu_mem|early|早停|提前|损失|轮|准确|验证|测试|^\r  "
    r"|hydra|fold|stage|phase|trial|seed|折|阶段|^0+ train "
    r"|(?:max|total|train)[_-](?:step|iter|update)|(?:step|iter)\W+0+/0".encode()
)
_WITHOUT_DIGITS = re.compile("nan|inf|loss|gpu_mem|early|早停|提前".encode()).search
# An end counts as many lines, so that the steps after `Killed` are never taken for another rank's copies.
_IS_END, END_LINES = re.compile(r"Killed|Traceback \(|Trainer\.fit` stopped").search, 100
_ROW = re.compile(rb"[\s|]*0").match


def start_of(line: str, block: bytes) -> int:
    """Return where a line that `Lines` has given begins last in the block, or 0 if it lay before the block."""
    wanted, offset = line.strip().encode(), len(block)
    for raw in reversed(block.splitlines(keepends=True)):
        offset -= len(raw)
        if wanted in _ESCAPE.sub(b"", raw):
            break
    return offset


Getter = Callable[[Any], tuple[str, ...]]


def _getter(keys: Sequence[Any], stencil: Stencil | None = None) -> Getter:
    if stencil:
        cut, pick = stencil.cut, _getter([*map(stencil.places.index, keys)])
        return lambda line: pick(cut(line))
    if len(keys) > 1:
        return itemgetter(*keys)
    return lambda line: (line[keys[0]],) if keys else ()  # With one key, `itemgetter` would give no tuple.


class Reader:
    """A layout, ready to be applied to the lines of one shape or stencil."""

    def __init__(self, layout: Layout, stencil: Stencil | None = None) -> None:
        self.layout, self.kind = layout, layout.kind
        self.has_values = bool(layout.training.tags or layout.evaluation.tags or layout.finished)
        self.tags, self.loss = layout.training.tags, layout.loss or 0
        self.evaluates = bool(layout.evaluation.tags)
        self.curve: object = None  # Once this is the loss line's reader, its lines go straight to this curve.
        self.training = _getter(layout.training.places, stencil)
        self.evaluation = _getter(layout.evaluation.places, stencil)
        self.rank = layout.rank and _getter([layout.rank], stencil)
        self.epoch, self.step = (
            _getter([each.number, each.total or NOWHERE], stencil) if each else None
            for each in (layout.epoch, layout.step)
        )
        self.names = _getter(layout.names) if layout.names and not stencil else None


class Lines:
    def __init__(self) -> None:
        self.skipped = 0  # This many lines have held no metrics.
        self._unfinished: dict[int, bytes] = {}  # Keyed by stream.
        self._columns: tuple[str, ...] = ()
        # A shape is a line in lower case with every digit read as 0. The key is the shape, with the line's names if
        # they hold digits.
        self._readers: dict[object, Reader | None] = {}
        self._cache_bytes = self._long_lines = 0
        self._stencils: deque[tuple[Stencil, Reader]] = deque(maxlen=MAX_STENCILS)

    def read(self, data: bytes, *, last: bool = False, stream: int = 0) -> Iterator[tuple[str, Reader]]:
        """A line that a carriage return began keeps it. With `last`, no more of the last line will come."""
        block = self._unfinished.pop(stream, b"") + data
        if b"\xa0" in block:  # One byte is found many times faster than two.
            block = block.replace(_NO_BREAK_SPACE, b" ")
        if last:
            block, self._unfinished = b"\n".join([block, *self._unfinished.values()]), {}
        # A bar has no line break, and must not wait for the next.
        is_whole = last or block.endswith((b"it/s]", b"s/it]"))
        end = len(block) if is_whole else max(block.rfind(b"\n") + 1, block.rfind(b"\r"))
        if not last and block.endswith((b"-\n", b"|\n", b"\r\n"), 0, end):
            end = start_of_open_box(block[:end])
        block, self._unfinished[stream] = block[:end], block[end:][:MAX_LINE_BYTES]
        if b"total_timesteps" in block:
            block = boxes_as_lines(block)
        if b"\x1b" in block or b"\0" in block:
            block = _ESCAPE.sub(b"", block)
        if b":\n " in block or b": \n " in block:
            block = _EVALUATION_HEADING.sub(rb"\1:", block)
        if _AFTER_BRACKET.search(block) and (b"it/s" in block or b"s/it" in block):
            block = _BAR_END.sub(rb"\g<0>\n", block)
        if b"\r" in block or b"\b" in block:
            block = block.replace(b"\b", b"\r").replace(b"\r\n", b"\n").replace(b"\r", b"\n\r")
        readers = self._readers
        for line, shape in zip(
            block.decode(errors="replace").split("\n"), block.translate(_SHAPE).split(b"\n"), strict=True
        ):
            reader = readers[shape] if shape in readers else self._learn(line, shape, shape)
            if reader and reader.names:
                key = shape, reader.names(line)
                reader = readers[key] if key in readers else self._learn(line, shape, key)
            if reader is None:
                self.skipped += END_LINES if _IS_END(line) else len(line) > 1
            elif not reader.layout.columns:
                yield line, reader
            elif reader.layout.columns != self._columns:
                self._columns = reader.layout.columns
                readers.clear()
                self._stencils.clear()

    def _learn(self, line: str, shape: bytes, key: object) -> Reader | None:
        if not (b"0" in shape or _WITHOUT_DIGITS(shape) or shape.startswith(b"\r ")):
            return None
        if len(shape) > MAX_LINE_BYTES:
            return None
        for stencil, known in self._stencils:
            if stencil.cut(line):
                return known
        if not ((self._columns and _ROW(shape)) or _KEYWORD.search(shape)):
            return None
        self._cache_bytes += len(shape) + 256
        if self._cache_bytes > MAX_CACHE_BYTES:
            self._readers.clear()
            self._cache_bytes = 0
        layout = layout_of(line, self._columns)
        if layout and len(layout.training.tags) >= MANY_VALUES:
            self._long_lines += 1
            if self._long_lines % STENCIL_EVERY == 0 and (made := stencil_of(line, layout, self._columns)):
                self._stencils.appendleft((made, Reader(layout, made)))
        reader = Reader(layout) if layout else None
        # An end may name settings, as `Killed python train.py --epochs 3` does. It is counted here each time.
        if reader and not reader.has_values and _IS_END(line):
            self.skipped += END_LINES
        else:
            self._readers[key] = reader
        return reader


Position = tuple[int, int | None]  # This is a count and its total.


@dataclass(slots=True)
class Record:
    line: str
    reader: Reader
    epoch: Position | None  # It may be that of a heading.
    bar: Position | None  # The progress bar on another line was at this position.
    stage: str  # This is the fold, stage or trial that was named last.
    skipped: int  # This many lines of other output came before it.

    @property
    def values(self) -> tuple[float, ...]:
        return numbers(self.reader.training(self.line))

    @property
    def position(self) -> Position:
        """Its own counter, or else the bar's."""
        step = self.reader.step
        return position(step(self.line)) if step else self.bar or (0, None)

    @property
    def rank(self) -> str | None:
        rank = self.reader.rank
        return rank(self.line)[0] if rank else None


def whole(text: str) -> int:
    return int(text.replace(",", ""))


def position(texts: tuple[str, ...]) -> Position:
    number, total = texts
    try:
        return int(number), int(total) if total else None
    except ValueError:
        return whole(number), whole(total) if total else None


def numbers(texts: tuple[str, ...]) -> tuple[float, ...]:
    try:
        return tuple(map(float, texts))
    except ValueError:
        return tuple(float(text.replace(",", "")) for text in texts)
