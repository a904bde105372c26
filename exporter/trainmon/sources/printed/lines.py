"""Cutting a console's bytes into the lines that may hold metrics, each with its layout and what came before it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from trainmon.model.line_layout import Getter, Layout, layout_of
from trainmon.model.line_tokens import Counter
from trainmon.sources.printed.boxes import boxes_as_lines, start_of_open_box

MAX_LINE_BYTES = 2**14  # verl prints a hundred values on one line.
MAX_CACHE_BYTES = 2**19

_NO_BREAK_SPACE = "\xa0".encode()  # A log that was copied from a web page has these.
# A nested bar, such as an evaluation's, closes with spaces and a move up. That is not the wipe before a line.
_ESCAPE = re.compile(rb"\r +\x1b\[A|\x1b\[[0-9;?]{0,30}[A-Za-z]|\x00")
_BAR_END = re.compile(rb"(?:it/s|s/it)[^\[\]\r\n]*\](?=[^\r\n ])")
_AFTER_BRACKET = re.compile(rb"\][^\r\n ]")
_EVALUATION_HEADING = re.compile(
    rb"(?im)^(test|val\w*|eval\w*)[ a-z]{0,12}: ?\n(?= )"
)  # Its values are below it.
_SHAPE = bytes.maketrans(b"123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", b"000000000abcdefghijklmnopqrstuvwxyz")
# Every line with a layout holds one of these, but for a row under a header.
_KEYWORD = re.compile(
    r"loss| l_|acc|rew|epo|%\||% 0+/|it \[|━|total.{1,14}steps|val|test|gpu_mem|early|早停|提前|损失|轮|准确|验证|测试|^\r  "
    r"|hydra|fold|stage|phase|trial|seed|折|阶段|^0+ train "
    r"|(?:max|total|train)[_-](?:step|iter|update)|(?:step|iter)\W+0+/0".encode()
)
_WITHOUT_DIGITS = re.compile("nan|inf|loss|gpu_mem|early|早停|提前".encode()).search
# An end counts as many lines, so that the steps after `Killed` are never taken for another rank's copies.
_ENDS, END_LINES = ("Killed", "Traceback (", "Trainer.fit` stopped"), 100
_ROW = re.compile(rb"[\s|]*0").match


def start_of(line: str, block: bytes) -> int:
    """Return where a line that `Lines` has given begins last in the block, or 0 if it lay before the block."""
    wanted, offset = line.strip().encode(), len(block)
    for raw in reversed(block.splitlines(keepends=True)):
        offset -= len(raw)
        if wanted in _ESCAPE.sub(b"", raw):
            break
    return offset


class Reader:
    """A layout, ready to be applied to its lines."""

    def __init__(self, layout: Layout, line: str) -> None:
        self.layout, self.kind = layout, layout.kind
        self.has_values = bool(layout.training.tags or layout.evaluation.tags or layout.finished)
        self.tags, self.loss, self.evaluates = (
            layout.training.tags,
            layout.loss or 0,
            bool(layout.evaluation.tags),
        )
        self.curve: object = None  # Its lines have been found to go straight to this curve.
        self.training: Getter = layout.training.getter()
        self.evaluation: Getter = layout.evaluation.getter()
        self.spelling = [line[each] for each in layout.names]
        self.others: dict[tuple[str, ...], Reader | None] = {}  # These have other digits in their keys.


class Lines:
    def __init__(self) -> None:
        self.skipped = 0  # So many lines have held nothing.
        self._unfinished: dict[int, bytes] = {}  # Keyed by stream.
        self._columns: tuple[str, ...] = ()
        self._readers: dict[bytes, Reader | None] = {}
        self._cache_bytes = 0

    def read(self, data: bytes, *, last: bool = False, stream: int = 0) -> Iterator[tuple[str, Reader]]:
        """A line that a carriage return began keeps it. With `last`, no more of the last line will come."""
        block = (self._unfinished.pop(stream, b"") + data).replace(_NO_BREAK_SPACE, b" ")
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
        block = block.replace(b"\b", b"\r").replace(b"\r\n", b"\n").replace(b"\r", b"\n\r")
        readers, ends = self._readers, [end for end in _ENDS if end.encode() in block]
        for line, shape in zip(
            block.decode(errors="replace").split("\n"), block.translate(_SHAPE).split(b"\n"), strict=True
        ):
            reader = readers[shape] if shape in readers else self._learn(line, shape)
            if reader and reader.spelling:
                reader = self._respelt(reader, line)
            if reader is None:
                self.skipped += END_LINES if ends and any(end in line for end in ends) else len(line) > 1
            elif not reader.layout.columns:
                yield line, reader
            elif reader.layout.columns != self._columns:
                self._columns = reader.layout.columns
                readers.clear()

    def _learn(self, line: str, shape: bytes) -> Reader | None:
        if not (b"0" in shape or _WITHOUT_DIGITS(shape) or shape.startswith(b"\r ")):
            return None
        is_row = self._columns and _ROW(shape)
        if not (is_row or _KEYWORD.search(shape)) or len(shape) > MAX_LINE_BYTES:
            return None
        self._cache_bytes += len(shape) + 256
        if self._cache_bytes > MAX_CACHE_BYTES:
            self._readers.clear()
            self._cache_bytes = 0
        reader = self._readers[shape] = self._reader_of(line)
        return reader

    def _respelt(self, reader: Reader, line: str) -> Reader | None:
        spelling = [line[each] for each in reader.layout.names]
        if spelling == reader.spelling:
            return reader
        if (key := tuple(spelling)) not in reader.others:
            if len(reader.others) > 16:
                reader.others.clear()
            reader.others[key] = self._reader_of(line)
        return reader.others[key]

    def _reader_of(self, line: str) -> Reader | None:
        layout = layout_of(line, self._columns)
        return Reader(layout, line) if layout else None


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
