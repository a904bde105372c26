"""A job's printed metrics as points.

A missing curve is better than a wrong one. So nothing counts until one kind of line with a training loss has
recurred with a counter that moves. That kind alone gives the loss and the step from then on. Evaluations are
placed at that step, and any other line's loss is only a summary.
"""

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from trainmon.model.logs import ParsedBatch
from trainmon.model.point import Series
from trainmon.model.run import Plan, StepUnit
from trainmon.model.tags import MEAN, SUMMARY, candidate, is_reward, words_of
from trainmon.sources.printed.layout import Values
from trainmon.sources.printed.lines import Lines, Reader
from trainmon.sources.printed.steps import BarMarks, StepCounter
from trainmon.sources.printed.tokens import Counter

MAX_HELD = 32
MAX_WAITING = 4096
Position = tuple[int, int | None]  # This is a count and its total.
Rows = list[tuple[int, tuple[float, ...]]]


class Record(NamedTuple):
    line: str
    reader: Reader
    epoch: Position | None  # It may be that of a heading.
    bar: Position | None  # A bar on another line stood here.


class PrintedMetrics:
    def __init__(self, *, ordered: bool = True) -> None:
        """The output is not `ordered` if standard output and error may overtake each other."""
        self._ordered = ordered
        self._lines = Lines()
        self._main: Reader | None = None
        self._unit: StepUnit | None = None
        self._follows_bar = False
        self._rank: str | None = None
        self._held: deque[Record] = deque(maxlen=MAX_HELD)  # These came before the main kind was known.
        self._waiting: list[Record] = []  # These wait for the bar's mark.
        self._overdue: Record | None = None  # It was undecided at the last call of `take` already.
        self._epoch_end: Record | None = None  # A later line of the same epoch may replace it.
        self._counter, self._bar = StepCounter(), BarMarks()
        self._heading: Position | None = None
        self._epochs: int | None = None
        self._announced: int | None = None
        self._stopped_at: int | None = None
        # These other lines of training have come since the last.
        self._stage: deque[Record] = deque(maxlen=3)
        self._loss_tag = ""
        self._step: int | None = None
        self._last: dict[tuple[str, ...], tuple[float, ...]] = {}  # A bar repeats its values.
        self._rows: dict[tuple[str, ...], Rows] = {}
        self._batched: set[tuple[object, ...]] = set()
        self._finished = self._trained = False

    def feed(self, data: bytes, *, last: bool = False) -> None:
        for line, reader in self._lines.read(data, last=last):
            layout = reader.layout
            epoch = _position(line, layout.epoch) if layout.epoch else self._heading
            if layout.training.tags or layout.evaluation.tags or layout.finished:
                self._add(Record(line, reader, epoch, self._bar.position))
            elif layout.is_clear:
                self._bar.awaited = True
            elif layout.stops_early:
                self._stopped_at = self._step
            elif layout.total:
                self._announced = _whole(line[layout.total])
            else:
                self._heading = epoch
                if layout.step:
                    self._pair(force=self._ordered and not (self._bar.awaited or self._bar.is_wiped))
                    self._bar.draw(*_position(line, layout.step))
                    self._pair()

    def take(self, time: float, *, patient: bool = False) -> ParsedBatch:
        """Return what is new. With `patient`, a line waits for one more call, since its bar may be in another pipe."""
        # Nothing else says that a line is the last of its epoch, or that no mark will come.
        due = not patient or self._overdue is self._oldest_undecided()
        self._pair(force=due and not self._bar.awaited)
        if due:
            self._end_epoch()
        self._overdue = self._oldest_undecided()
        content = ParsedBatch(
            source="console", timed=False, dated=False, finished=self._finished, unit=self._unit
        )
        content.series = _series(self._rows, time)
        if self._step is not None:
            step = content.step = max(self._step, self._bar.step or 0)
            total = self._total()
            content.plan = Plan(total if total and step <= total else None)
        self._rows, self._finished = {}, False
        return content

    def _oldest_undecided(self) -> Record | None:
        return self._waiting[0] if self._waiting else self._epoch_end

    def _add(self, record: Record) -> None:
        reader, main = record.reader, self._main
        layout = reader.layout
        if layout.is_prose:
            if not (main and reader.kind == main.kind and layout.step):
                return None
            # Only its loss is certain.
            loss = Values(
                (layout.training.tags[layout.loss or 0],), (layout.training.places[layout.loss or 0],)
            )
            record = record._replace(
                reader=Reader(replace(layout, training=loss, evaluation=Values(), loss=0), record.line)
            )
            return self._add_main(record)
        if main is None:
            return self._hold(record)
        if layout.rank and record.line[layout.rank] != (self._rank or record.line[layout.rank]):
            return None
        if self._follows_bar and main.layout.of_trainer and layout.of_trainer:
            self._waiting.append(record)
            return self._pair(force=len(self._waiting) > MAX_WAITING)
        if layout.finished:
            self._finish(record)
        elif reader.kind != main.kind or 2 * len(layout.training.tags) < len(main.layout.training.tags):
            self._add_other(record)
            self._follow_stage(record, main)
        elif layout.per_epoch:
            self._add_running_mean(record)
        else:
            self._add_main(record)
        return None

    def _finish(self, record: Record) -> None:
        self._finished = self._trained = True
        self._rows.setdefault(record.reader.layout.training.tags, []).append(
            (self._step or 0, _values(record))
        )

    def _hold(self, record: Record) -> None:
        layout = record.reader.layout
        # A bar is drawn many times at one place, and would push out all else.
        if (
            self._held
            and layout.is_bar
            and _values(record) == _values(self._held[-1])
            and record.epoch == self._held[-1].epoch
        ):
            self._held.pop()
        self._held.append(record)
        if layout.loss is None:
            return
        signature = layout.training.tags, layout.words
        alike = [
            each
            for each in self._held
            if (each.reader.layout.training.tags, each.reader.layout.words) == signature
        ]
        if unit := _unit_of(alike):
            self._main, self._unit = record.reader, unit
            self._loss_tag = layout.training.tags[layout.loss]
            self._follows_bar = unit == "step" and not layout.step
            self._rank = next(
                (each.line[each.reader.layout.rank] for each in alike if each.reader.layout.rank), None
            )
            while self._held:
                self._add(self._held.popleft())

    def _add_main(self, record: Record) -> None:
        line, reader, epoch, bar = record
        layout, values = reader.layout, _numbers(reader.training(line))
        loss = values[layout.loss or 0]
        step: int | None
        if layout.is_bar and not self._has_changed(layout.training.tags, values):
            return self._add_evaluation(record, self._step)
        if self._unit == "step":
            count, length = _position(line, layout.step) if layout.step else bar or (0, None)
            counter = self._counter
            same_epoch = (epoch and epoch[0]) == counter.epoch
            # A log that keeps only the last drawing of each bar shows the same counter in every epoch.
            if layout.is_bar and not layout.is_redraw and same_epoch and count == length == counter.count:
                counter.next_round()
            step = counter.place(epoch and epoch[0], count, length, loss)
        elif self._unit == "epoch":
            step = epoch[0] if epoch and epoch[0] != self._step else None
        else:
            step = (self._step or 0) + 1
        if step is not None:
            self._emit(record, step, values)
        elif layout.evaluation.tags:
            self._add_evaluation(record, self._step)
        return None

    def _emit(self, record: Record, step: int, values: tuple[float, ...]) -> None:
        layout = record.reader.layout
        tags, self._step = layout.training.tags, step
        self._stage.clear()
        self._finished = self._trained = False
        if layout.is_bar:
            self._last[tags] = values
        if tags[layout.loss or 0] != self._loss_tag and self._loss_tag not in tags:
            tags = tuple(self._loss_tag if index == layout.loss else tag for index, tag in enumerate(tags))
        if layout.of_trainer:
            values = self._unhidden(tags, values)
        if layout.parts:
            tags, values = (*tags, "loss" + MEAN), (*values, sum(values[each] for each in layout.parts))
        if record.epoch:
            tags, values, self._epochs = (*tags, "epoch"), (*values, record.epoch[0]), record.epoch[1]
            if self._epochs and record.epoch[0] == 0 and layout.per_epoch:
                self._announced = self._epochs + 1  # YOLOv5 prints the last epoch's index.
        self._rows.setdefault(tags, []).append((step, values))
        if layout.evaluation.tags:
            self._add_evaluation(record, step)

    def _unhidden(self, tags: tuple[str, ...], values: tuple[float, ...]) -> tuple[float, ...]:
        """The Trainer leaves NaN out of its mean, so it prints 0 once every loss is NaN. In RL, 0 is a real loss."""
        named = dict(zip(tags, values, strict=True))
        if (
            named.get("train/loss") == 0
            and math.isnan(named.get("train/grad_norm", 0))
            and not any(map(is_reward, tags))
        ):
            named["train/loss"] = math.nan
        return tuple(named.values())

    def _has_changed(self, tags: tuple[str, ...], values: tuple[float, ...]) -> bool:
        return values != self._last.get(tags)  # NaN always has.

    def _add_running_mean(self, record: Record) -> None:
        """Only the end of an epoch makes a point, or a mean that has turned NaN."""
        layout = record.reader.layout
        count, length = _position(record.line, layout.step) if layout.step else (0, 0)
        if self._counter.length is None:
            self._counter.length = length
        if self._epoch_end and self._epoch_end.epoch != record.epoch:
            self._end_epoch()
        is_whole = count == length and (length == self._counter.length or record.epoch != self._last_epoch())
        if is_whole or not math.isfinite(_values(record)[layout.loss or 0]):
            self._epoch_end = record

    def _last_epoch(self) -> Position | None:
        record = self._epoch_end
        return record.epoch if record else None if self._step is None else (self._step, self._epochs)

    def _end_epoch(self) -> None:
        record, self._epoch_end = self._epoch_end, None
        if record and record.epoch and record.epoch[0] != self._step:
            self._emit(record, record.epoch[0], _values(record))
        elif record:
            self._add_evaluation(record, self._step)

    def _add_other(self, record: Record) -> None:
        line, reader, epoch, _ = record
        layout, counter = reader.layout, self._counter
        if layout.is_bar:
            return  # It is an evaluation's, and its values are those of single batches.
        self._end_epoch()
        step = epoch[0] if self._unit == "epoch" and epoch else self._step or 0
        if layout.step:
            count, length = _position(line, layout.step)
            in_step = (
                self._unit == "step" and count >= (counter.count or 0) and length in (None, counter.length)
            )
            if not in_step and (count != length or record.reader.kind in self._batched):
                self._batched.add(record.reader.kind)
                return  # It counts the batches of an evaluation.
            step = count if in_step and not counter.restarts else step
        self._add_evaluation(record, step)
        if layout.loss is not None and (layout.step or epoch):
            tags = tuple(
                tag + SUMMARY if candidate(tag) or is_reward(tag) else tag for tag in layout.training.tags
            )
            self._rows.setdefault(tags, []).append((step, _values(record)))

    def _follow_stage(self, record: Record, main: Reader) -> None:
        """A later stage of the job may print its loss in another way. It goes on with the same curve, as a new launch."""
        layout, stage = record.reader.layout, self._stage
        if layout.loss is None or layout.is_bar or main.layout.of_trainer:
            return
        # The batches of an evaluation that has no word for its side must not pass for one.
        roles = {each.role for tag in layout.training.tags if (each := candidate(tag))}
        if (
            "train" not in words_of(" ".join((*layout.words, *layout.training.tags)))
            and "learning_rate" not in roles
        ):
            return
        stage.append(record)
        alike = [each for each in stage if each.reader.kind == record.reader.kind]
        if len(alike) == stage.maxlen and (unit := _unit_of(alike)) and (layout.step or layout.epoch):
            self._main, self._unit, self._counter = record.reader, unit, StepCounter()
            self._follows_bar, self._announced = False, None
            for earlier in alike:
                self._add_main(earlier)

    def _add_evaluation(self, record: Record, step: int | None) -> None:
        layout = record.reader.layout
        tags, values = layout.evaluation.tags, _numbers(record.reader.evaluation(record.line))
        if self._trained and tags in self._last:  # It may be the test set, under the same names.
            tags = tuple(tag + SUMMARY for tag in tags)
        # A bar goes on showing the last evaluation, and each rank may print it.
        if (
            tags
            and step is not None
            and not (
                values == self._last.get(tags, ())[1:] and (layout.is_bar or self._last[tags][0] == step)
            )
        ):
            self._last[tags] = (step, *values)
            self._rows.setdefault(tags, []).append((step, values))

    def _pair(self, *, force: bool = False) -> None:
        """Give the waiting lines their steps. With `force`, those that have no mark get theirs from the bar's place."""
        if force and self._waiting and self._bar.position is None:  # The Trainer has no bar.
            self._unit, self._follows_bar, waiting, self._waiting = "line", False, self._waiting, []
            for record in waiting:
                self._add(record)
        while self._waiting:
            record = self._waiting[0]
            layout = record.reader.layout
            if layout.finished:
                self._step = max(self._step or 0, self._bar.step or 0)
                self._bar.restart()
                self._finish(record)
            elif self._trained and layout.loss is None:
                self._add_evaluation(record, self._step)
            elif (step := self._bar.take(_epoch_of(record), evaluates=layout.loss is None)) is not None:
                self._add_paired(record, step)
            elif force:
                unmarked = [each for each in self._waiting if not each.reader.layout.finished]
                steps = self._bar.spread(
                    [*map(_epoch_of, unmarked)], unmarked[-1].bar or self._bar.position or (0, None)
                )
                for each, step in zip(unmarked, steps, strict=True):
                    self._add_paired(each, step)
                self._waiting = [each for each in self._waiting if each.reader.layout.finished]
                continue
            else:
                return
            del self._waiting[0]

    def _add_paired(self, record: Record, step: int) -> None:
        self._counter.length = self._bar.total
        if record.reader.layout.loss is None:
            self._add_evaluation(record, step)
        else:
            self._emit(record._replace(epoch=None), step, _values(record))

    def _total(self) -> int | None:
        layout = self._main.layout if self._main else None
        if layout is None or self._unit == "line" or self._stopped_at == self._step:
            return None
        if self._unit == "epoch":
            return self._announced if layout.per_epoch and self._announced else self._epochs
        if layout.of_trainer:
            return self._counter.length
        in_line = layout.epoch and layout.step and layout.epoch.number.start > layout.step.number.start
        total = self._counter.total(self._epochs, epoch_first=self._counter.epoch is not None and not in_line)
        return total or (None if self._counter.restarts else self._announced)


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
    if layout.step:
        places = {
            (each.epoch, each.reader.layout.step and each.line[each.reader.layout.step.number])
            for each in alike
        }
        return (
            "step" if len(places) >= enough or (layout.is_bar and len({*map(_values, alike)}) > 2) else None
        )
    if layout.rank:
        alike = [
            each
            for each in alike
            if each.reader.layout.rank and each.line[each.reader.layout.rank] == last.line[layout.rank]
        ]
    distinct = {(each.epoch, _values(each)) for each in alike}
    if last.epoch and len({each.epoch for each in alike}) == len(distinct) > 1:
        return "epoch"
    if len(distinct) < 3:
        return None
    bars = {each.bar for each in alike if each.bar and each.bar[0] != each.bar[1]}
    return "step" if len(bars) > 1 else "line"


def _whole(text: str) -> int:
    return int(text.replace(",", ""))


def _position(line: str, counter: Counter) -> Position:
    return _whole(line[counter.number]), _whole(line[counter.total]) if counter.total else None


def _numbers(texts: tuple[str, ...]) -> tuple[float, ...]:
    try:
        return tuple(map(float, texts))
    except ValueError:
        return tuple(float(text.replace(",", "")) for text in texts)


def _values(record: Record) -> tuple[float, ...]:
    return _numbers(record.reader.training(record.line))


def _epoch_of(record: Record) -> float:
    epoch = dict(zip(record.reader.layout.training.tags, _values(record), strict=True)).get(
        "train/epoch", 0.0
    )
    return epoch if math.isfinite(epoch) else 0.0


def _series(rows: dict[tuple[str, ...], Rows], time: float) -> list[Series]:
    """Lines with different keys may share a tag, whose points are then put in order of their steps."""
    found: dict[str, Series] = {}
    for tags, each in rows.items():
        steps, values = zip(*each, strict=True)
        for tag, column in zip(tags, zip(*values, strict=True), strict=True):
            own_steps = steps
            if earlier := found.get(tag):
                points = [*zip(earlier.steps, earlier.values, strict=True), *zip(steps, column, strict=True)]
                own_steps, column = zip(*sorted(points, key=lambda point: point[0]), strict=True)
            found[tag] = Series(tag, own_steps, [time] * len(own_steps), column)
    return list(found.values())
