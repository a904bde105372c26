"""Choosing the kind of line that gives the loss: one that has recurred with a counter that moves."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from trainmon.model.line_tokens import BARE
from trainmon.model.run import StepUnit
from trainmon.model.tags import candidate, words_of
from trainmon.sources.printed.lines import Record

MAX_HELD = 32
STAGE_LINES = 3
NODE_RANKS = 8


class Choice(NamedTuple):
    unit: StepUnit
    alike: list[Record]  # The choice rests on these lines.


class LossLineChooser:
    def __init__(self) -> None:
        self.held: deque[Record] = deque(maxlen=MAX_HELD)  # These came before the first choice.
        # These other lines of training have come since the chosen kind's last.
        self.other_lines: deque[Record] = deque(maxlen=STAGE_LINES)
        self.training_length = 0  # This is the length of a bar titled as training that showed no loss.

    def first(self, record: Record) -> Choice | None:
        layout, held = record.reader.layout, self.held
        if layout.is_bar and (record.position[1] or 0) < self.training_length and not _says_training(record):
            return None  # The shorter bar after the training's is an evaluation's.
        # A bar is drawn many times with the same values, and would push out all else.
        if layout.is_bar and len(held) > 1 and _is_repeat(record, held[-1]) and _is_repeat(record, held[-2]):
            held.pop()
        held.append(record)
        if layout.loss is None:
            return None
        signature = layout.training.tags, layout.words
        return _judge(
            [
                each
                for each in held
                if (each.reader.layout.training.tags, each.reader.layout.words) == signature
            ]
        )

    def next(self, record: Record) -> Choice | None:
        """A later stage of the job may print its loss in another way."""
        layout = record.reader.layout
        # It must say that it trains, or an evaluation's unlabelled batches would be taken for a new stage.
        if layout.loss is None or layout.is_bar or not _says_training(record):
            return None
        self.other_lines.append(record)
        alike = [each for each in self.other_lines if each.reader.kind == record.reader.kind]
        return _judge(alike) if len(alike) == STAGE_LINES and (layout.step or layout.epoch) else None


def _is_repeat(record: Record, earlier: Record) -> bool:
    texts = record.reader.training(record.line)
    return record.epoch == earlier.epoch and texts == earlier.reader.training(earlier.line)


def _says_training(record: Record) -> bool:
    layout = record.reader.layout
    roles = {each.role for tag in layout.training.tags if (each := candidate(tag))}
    return "learning_rate" in roles or "train" in words_of(" ".join((*layout.words, *layout.training.tags)))


def _judge(alike: list[Record]) -> Choice | None:
    return Choice(unit, alike) if (unit := _unit_of(alike)) else None


def _unit_of(alike: list[Record]) -> StepUnit | None:
    """Return what these lines of one shape count, once they have shown that they are the job's log."""
    last = alike[-1]
    layout = last.reader.layout
    if layout.of_trainer:
        return "step"
    if layout.per_epoch:
        return "epoch" if last.epoch else None
    # Two lines are enough where they could hardly be prose.
    enough = 2 if last.epoch or len(layout.training.tags) > 1 or (layout.step and layout.step.total) else 3
    if layout.step and layout.step.word.startswith(BARE):
        counts = [each.position[0] for each in alike]
        if all(before < after for before, after in pairwise(counts)):
            # `[3]` may be a rank's prefix, and a node has eight.
            return (
                "step" if len(counts) > 2 and (layout.step.word == BARE or counts[-1] >= NODE_RANKS) else None
            )
    elif layout.step:
        places = {(each.epoch, each.position[0]) for each in alike}
        moves = len(places) >= enough or (layout.is_bar and len({each.values for each in alike}) > 2)
        return "step" if moves else None
    if layout.rank:
        alike = [each for each in alike if each.rank == last.rank]
    distinct = {(each.epoch, each.values) for each in alike}
    if last.epoch and len({each.epoch for each in alike}) == len(distinct) > 1:
        return "epoch"
    if len(distinct) < 3:
        return None
    if layout.step:
        return "line"
    bars = {each.bar for each in alike if each.bar and each.bar[0] != each.bar[1]}
    return "step" if len(bars) > 1 else "line"
