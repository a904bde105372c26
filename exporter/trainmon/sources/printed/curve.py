"""The curve that the loss line gives: its steps, its total, and the steps of the other lines."""

import math
from collections import defaultdict
from collections.abc import Callable

from trainmon.model.logs import NextTraining, Restarted
from trainmon.model.point import Series
from trainmon.model.run import StepUnit
from trainmon.model.tags import MEAN, SUMMARY, candidate, is_reward
from trainmon.sources.printed.hf_bar import with_hidden_nan
from trainmon.sources.printed.lines import Position, Record, numbers, position
from trainmon.sources.printed.rank_duplicates import RankCopies
from trainmon.sources.printed.steps import StepCounter

Tags = tuple[str, ...]


class PointBuffer:
    def __init__(self) -> None:
        # The values of all rows lie end to end, which gives the garbage collector nothing to visit.
        self._rows: defaultdict[Tags, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        # The last step and texts of each set of tags.
        self._evaluations: dict[Tags, tuple[int, tuple[str, ...]]] = {}

    def add(self, tags: Tags, step: int, values: tuple[float, ...]) -> None:
        steps, all_values = self._rows[tags]
        steps.append(step)
        all_values += values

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
            self.add(tags, step, numbers(texts))

    def take(self) -> list[Series]:
        """Lines with different keys may share a tag, whose points are then put in order of their steps. They have no times."""
        found: dict[str, Series] = {}
        for tags, (steps, values) in self._rows.items():
            for index, tag in enumerate(tags):
                series = Series(tag, steps, (), values[index :: len(tags)])
                if earlier := found.get(tag):
                    points = zip([*earlier.steps, *steps], [*earlier.values, *series.values], strict=True)
                    all_steps, column = zip(*sorted(points, key=lambda point: point[0]), strict=True)
                    series = Series(tag, all_steps, (), column)
                found[tag] = series
        self._rows.clear()
        return list(found.values())


class RunningMeans:
    def __init__(self) -> None:
        self.end: Record | None = None  # A later line of the same epoch may replace it.
        self._epoch: Position | None = None  # This is the last epoch that has had an `end`.
        self._length: int | None = None

    def add(self, record: Record) -> bool:
        """Keep the line if it ends its epoch, or if its mean has turned NaN. Return whether it ends an evaluation."""
        layout = record.reader.layout
        count, length = record.position if layout.step else (0, 0)
        if self._length is None:
            self._length = length
        # A bar of another length in the same epoch is an evaluation's.
        is_whole = count == length and (length == self._length or record.epoch != self._epoch)
        if is_whole or not math.isfinite(record.values[layout.loss or 0]):
            self.end, self._epoch = record, record.epoch
        return count == length and not is_whole

    def take(self) -> Record | None:
        record, self.end = self.end, None
        return record


class Curve:
    def __init__(
        self,
        first: Record,
        unit: StepUnit,
        points: PointBuffer,
        on_restart: Callable[[Restarted], None],
        *,
        buffered: bool,
    ) -> None:
        """`on_restart` is called before the steps go back. Output that is `buffered` may hold late copies."""
        self.reader, self.layout, self.unit = first.reader, first.reader.layout, unit
        self.loss_tag = self.layout.training.tags[self.layout.loss or 0]
        self.step: int | None = None  # A bar moves it on between two points.
        self.announced: int | None = None  # A line such as `Total steps = 500` has given this total.
        self.finished = False  # The Trainer has said so since the last point.
        self.is_reported = False  # Optuna has ended the trial, so the next line is another's.
        self.earlier_total: int | None = None  # This was the total before the counter began again.
        self._points, self._on_restart, self._buffered = points, on_restart, buffered
        self._last = first
        self._logged: int | None = None  # This is the last point's step.
        self._gap = self._last_gap = 1  # These are the last two gaps between steps.
        self._first_step = 0
        self._epochs: int | None = None
        self._shown: tuple[str, ...] = ()  # A bar repeats these values.
        self._shown_loss, self._loss = "", 0.0
        self._batched: set[tuple[object, ...]] = set()
        self._begin()

    def _begin(self) -> None:
        self.counter = StepCounter(sparse=self.layout.is_bar and not self.layout.is_redraw)
        self.copies = RankCopies(self.counter)

    def add(self, record: Record) -> None:
        """Add a line of the curve's own kind."""
        if self.is_reported and record.stage != self._last.stage and not self.layout.is_bar:
            self._on_restart(NextTraining(record.line))
            self._begin()
            self.step = self._logged = self.earlier_total = None
        if self.unit != "step":
            return self._add_uncounted(record)
        line, reader, counter = record.line, record.reader, self.counter
        layout, texts = reader.layout, reader.training(line)
        epoch = record.epoch and record.epoch[0]
        count, length = position(reader.step(line)) if reader.step else record.position
        if count == 0 and layout.is_bar and self._is_placeholder(texts[reader.loss]):
            return None
        if (
            epoch != counter.epoch
            or length != counter.length
            or count <= (counter.count or 0)
            or counter.evaluation
        ):
            if not self._is_training(record, epoch, count, length):
                return None
            counter = self.counter
        # A bar's counter and its values are updated in separate redraws.
        values = () if texts == self._shown and math.isfinite(self._loss) else numbers(texts)
        if values:
            self._loss = values[reader.loss]
        step = counter.place(epoch, count, length, self._loss)
        if layout.is_bar:
            step = counter.step if values and counter.step != self._logged else None
            if step is not None or texts[reader.loss] == self._shown_loss:
                self._shown, self._shown_loss = texts, texts[reader.loss]
        if step is not None:
            return self.add_point(record, step, values)
        self._move_to(counter.step, record)
        self._last = record
        return self.add_evaluation(record, self.step) if reader.evaluates else None

    def _is_placeholder(self, loss: str) -> bool:
        """A bar at 0 may show the last epoch's loss, under that epoch's title, or the mean of no batches."""
        return loss == self._shown_loss or not math.isfinite(numbers((loss,))[0])

    def _add_uncounted(self, record: Record) -> None:
        if self.unit == "line":
            self.add_point(record, (self.step or 0) + 1)
        elif record.epoch and record.epoch[0] != self.step:
            self.add_point(record, record.epoch[0])
        else:
            self.add_evaluation(record, self.step)

    def _is_training(self, record: Record, epoch: int | None, count: int, length: int | None) -> bool:
        """Whether a line whose counter does not simply advance is training, and not an evaluation or a rank's copy."""
        counter, layout, place = self.counter, record.reader.layout, (epoch or 0, count)
        goes_back = place < counter.front and (epoch is None) == (counter.epoch is None)
        if goes_back:
            self.earlier_total = self.total
        if goes_back and record.stage != self._last.stage:
            self._begin()
        elif counter.is_evaluation(epoch, count, length, is_bar=layout.is_bar, labelled=bool(layout.epoch)):
            return False
        elif goes_back and (
            counter.is_new_training(epoch, length) or (length != counter.length and not layout.is_bar)
        ):
            self._begin()
        elif layout.is_bar and layout.is_redraw:
            # Each rank may draw a bar of its own, a few steps behind.
            return not goes_back or counter.is_early(count)
        elif layout.is_bar:
            # A log that keeps only the last drawing of each bar shows the same counter in every epoch.
            is_next = epoch == counter.epoch and count == length == counter.count
            if is_next and record.reader.training(record.line) != self._shown:
                counter.next_round()
        elif goes_back and self._buffered and layout.step and not counter.is_repeat(epoch, count):
            return not self.copies.suspects(record, place, self._last.skipped)
        return True

    def add_point(self, record: Record, step: int, values: tuple[float, ...] = ()) -> None:
        reader, last = record.reader, self.step
        layout, tags, values = reader.layout, reader.tags, values or record.values
        if last is not None and step > last:  # This is `_move_to`'s usual case, inlined for speed.
            self._gap, self._last_gap, self.step = self._last_gap, step - last, step
        else:
            self._move_to(step, record)
        self._last, self._logged, self.finished = record, step, False
        if self.loss_tag not in tags:
            tags = tuple(self.loss_tag if index == layout.loss else tag for index, tag in enumerate(tags))
        if layout.of_trainer:
            values = with_hidden_nan(tags, values)
        elif layout.parts:
            tags, values = (*tags, "loss" + MEAN), (*values, sum(values[each] for each in layout.parts))
        if (epoch := record.epoch) and not layout.of_trainer:
            tags += ("epoch",)
            values += (epoch[0],)
            self._epochs = epoch[1]
            if layout.per_epoch and self._epochs and epoch[0] == 0:
                self.announced = self._epochs + 1  # YOLOv5 prints the last epoch's index.
        self._points.add(tags, step, values)
        if reader.evaluates:
            self.add_evaluation(record, step)

    def _move_to(self, step: int, record: Record) -> None:
        last = self.step
        if last is not None and step > last:
            self._gap, self._last_gap = self._last_gap, step - last
        elif last is None or step < last:
            if last is not None:
                is_named = record.stage != self._last.stage  # A line such as `Fold 2` has come between.
                self._on_restart((NextTraining if is_named else Restarted)(record.line))
                self.earlier_total = None
            self._first_step, self._gap, self._last_gap = step, 1, 1
        self.step = step

    def add_evaluation(self, record: Record, step: int | None) -> None:
        self._points.add_evaluation(record, step, trained=self.finished)

    def add_other(self, record: Record) -> None:
        """An evaluation stands at the training's step, and any other training loss is only a summary."""
        layout, counter, epoch = record.reader.layout, self.counter, record.epoch
        step = epoch[0] if self.unit == "epoch" and epoch else self.step or 0
        if layout.step:
            count, length = record.position
            in_step = (
                self.unit == "step" and count >= (counter.count or 0) and length in (None, counter.length)
            )
            if not in_step and (count != length or record.reader.kind in self._batched):
                self._batched.add(record.reader.kind)
                return  # It counts the batches of an evaluation.
            step = count if in_step and not counter.restarts else step
        self.add_evaluation(record, step)
        if layout.loss is not None and (layout.step or epoch):
            tags = tuple(
                tag + SUMMARY if candidate(tag) or is_reward(tag) else tag for tag in layout.training.tags
            )
            self._points.add(tags, step, record.values)

    @property
    def total(self) -> int | None:
        layout, counter = self.layout, self.counter
        if self.unit == "line":
            return None
        if self.unit == "epoch":
            return self.announced if layout.per_epoch and self.announced else self._epochs
        if layout.of_trainer:
            return counter.length
        in_line = layout.epoch and layout.step and layout.epoch.number.start > layout.step.number.start
        total = counter.total(self._epochs, epoch_first=counter.epoch is not None and not in_line)
        return total or (None if counter.restarts else self.announced)

    @property
    def counts_from_zero(self) -> bool:
        """Whether its last step is one short of its total. A bar counts what is done, so it reaches its total."""
        is_counter = self.unit == "epoch" or bool(self.layout.step and not self.layout.is_bar)
        # A loop from 0 that prints after every 20th step gives 19, 39 and so on.
        return is_counter and self._first_step in (0, self._gap - 1)

    @property
    def stride(self) -> int:
        """Return how near its total the job may print its last line. One is added, as its loop may count from 0."""
        if self.layout.of_trainer and not self.layout.step:
            return 1  # Its bar has every step.
        return max(self._gap, self._last_gap) + 1
