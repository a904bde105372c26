"""A job's printed metrics as points.

A missing curve is better than a wrong one. So nothing counts until one kind of line with a training loss has
recurred with a counter that moves. That kind alone gives the loss and the step from then on. Evaluations are
placed at that step, and any other line's loss is only a summary.
"""

from array import array
from collections.abc import Iterable
from dataclasses import replace

from trainmon.model.line_layout import Layout, Values
from trainmon.model.logs import Ended, LogEvent, NextTrial, ParsedBatch, Points, Restarted
from trainmon.model.point import Series
from trainmon.model.run import Plan, Setting
from trainmon.sources.printed.curve import Curve, PointBuffer, RunningMeans
from trainmon.sources.printed.hf_bar import BarMarks, paired
from trainmon.sources.printed.lines import Lines, Position, Reader, Record, position, whole
from trainmon.sources.printed.loss_line import Choice, LossLineChooser
from trainmon.sources.printed.trials import Report, heading_in, report_in

MAX_WAITING = 4096


class PrintedMetrics:
    def __init__(self, *, ordered: bool = True) -> None:
        """The output is not `ordered` if standard output and error may overtake each other."""
        self._ordered = ordered
        self._lines, self._chooser, self._points = Lines(), LossLineChooser(), PointBuffer()
        self._bar, self._means = BarMarks(), RunningMeans()
        self._curve: Curve | None = None
        self._follows_bar = False  # The loss lines are a Trainer's, whose steps come from its bar.
        self._rank: str | None = None
        self._waiting: list[Record] = []  # These wait for the bar's mark.
        self._overdue: Record | None = None  # This line was already waiting at the last call of `take`.
        self._heading: Position | None = None
        self._stage = ""
        self._heading_of_trial: dict[str, Setting] = {}  # The next training has these settings.
        self._trial: dict[str, Setting] = {}
        self._last_report = ""
        self._reported_at: int | None = None  # Optuna has reported the present training at this step.
        # Optuna reports on standard error, so the next trial's lines may come first. These trainings await their
        # reports.
        self._overtaken: list[Points] = []
        # This many such trainings were passed on without their reports, which must be dropped when they come.
        self._unreported = 0
        self._silent: list[LogEvent] = []  # The events of the present trial, if it has printed no curve.
        self._other_records = 0
        self._announced: int | None = None
        # The totals that the job printed as settings, and the step of its curve at that time.
        self._max_steps: set[int] = set()
        self._epochs: set[int] = set()
        self._set_at: int | None = None
        self._stopped_at: int | None = None
        self._tested_at: list[int | None] = []  # A Keras bar evaluated the model after these epochs.
        self._events: list[LogEvent] = []  # These are of the trainings that have ended since the last `take`.
        self._ended = False

    def feed(self, data: bytes, *, last: bool = False, stream: int = 0) -> None:
        """With `last`, no more is expected. A line that one `stream` has begun is not continued by another."""
        lines, bar, other_lines, self._ended = self._lines, self._bar, self._chooser.other_lines, last
        for line, reader in lines.read(data, last=last, stream=stream):
            layout = reader.layout
            epoch = position(reader.epoch(line)) if reader.epoch else self._heading
            if layout.has_stage_or_totals:
                self._note_stage_or_totals(layout, line)
            if reader.has_values:
                record = Record(line, reader, epoch, bar.position, self._stage, lines.skipped)
                curve = self._curve
                if curve and reader.curve is curve and not (curve.copies.is_open or other_lines):
                    curve.add(record)
                else:
                    self._add(record)
            elif layout.is_wipe:
                bar.wipe(self._others)
            elif reader.step:
                self._heading = epoch
                self._draw(layout, position(reader.step(line)))
            elif layout.stops_early:
                self._stopped_at = self._curve.step if self._curve else None
            elif layout.is_epoch_bar and epoch:
                self._heading = epoch[0] + 1, epoch[1]
            else:
                self._heading = epoch

    def _note_stage_or_totals(self, layout: Layout, line: str) -> None:
        if layout.stage and not layout.training.tags and (report := report_in(line)):
            if (number := line[layout.stage]) != self._last_report:  # A failure is reported twice.
                self._stage = self._stage if self._overtaken else f"after {number}"
                self._last_report = number
                self._end_trial(report)
        elif layout.stage and line[layout.stage] != self._stage:
            self._stage, self._heading_of_trial = line[layout.stage], heading_in(line)
        if not (totals := layout.totals):
            return
        steps, max_steps, epochs, at = (whole(line[each]) if each else None for each in totals)
        if at is None or (self._curve and self._curve.step == at):
            self._announced = steps or self._announced
        if max_steps or epochs:
            if (step := self._curve.step if self._curve else None) != self._set_at:
                self._max_steps, self._epochs, self._set_at = set(), set(), step
            self._max_steps.update(filter(None, [max_steps]))
            self._epochs.update(filter(None, [epochs]))

    def _end_trial(self, report: Report) -> None:
        """Give Optuna's report to the trial that it is about, which may be an earlier one or have no curve."""
        self._heading_of_trial = {}
        if self._unreported:
            self._unreported -= 1
        elif self._overtaken:
            points = self._overtaken.pop(0)
            index = next(index for index, each in enumerate(self._events) if each is points)
            values = (Series(tag, [points.step or 0], (), [value]) for tag, value in report.values.items())
            self._events[index] = points._replace(series=[*points.series, *values], trial=report.settings)
            if report.outcome != "failed" and not isinstance(self._events[index + 1], Ended):
                self._events.insert(index + 1, Ended("said"))
        elif (curve := self._curve) and curve.step not in (None, self._reported_at):
            self._end_epoch()
            self._trial, self._reported_at = self._trial | report.settings, curve.step
            curve.finished, curve.is_reported = curve.finished or report.outcome != "failed", True
            if report.values:
                self._points.add((*report.values,), curve.step or 0, (*report.values.values(),))
        # Only `trainmon run` reads unordered output. From a log file, these would be empty runs.
        elif not self._ordered:
            self._add_silent_trial(report)

    def _add_silent_trial(self, report: Report) -> None:
        """Record a trial with no curve, and drop its few lines so that they do not begin the next trial's curve."""
        if self._curve:
            self._add_events(self._curve, self._curve.step or 0, self._curve.total)
        if self._curve or self._silent:
            self._events += [*self._silent, NextTrial()]
        self._chooser.held.clear()
        self._curve, self._trial, self._reported_at = None, report.settings, None
        values = [Series(tag, [0], (), [value]) for tag, value in report.values.items()]
        self._events.append(Points(values, 0, None, self._trial))
        self._silent = [Points([], 0, None, self._trial), *[Ended("said")] * (report.outcome != "failed")]

    @property
    def awaits_report(self) -> bool:
        return bool(self._overtaken)

    def take(self, time: float, *, patient: bool = False) -> ParsedBatch:
        """Return what is new. With `patient`, a line waits for one more call, since its bar may be in another pipe."""
        if self._curve and not patient:
            self._add_all(self._curve.copies.settle(last=self._ended))
        # Nothing else says that a line is the last of its epoch, or that no mark will come.
        due = not patient or self._overdue is self._oldest_undecided()
        self._pair(force=due and not (self._bar.awaited or (patient and self._is_bar_behind())))
        if due:
            self._end_epoch()
        self._overdue = self._oldest_undecided()
        content = ParsedBatch(source="console", clock="file")
        if (curve := self._curve) and curve.step is not None:
            step = max(curve.step, (self._follows_bar and self._bar.step) or 0)
            if self._announced and not curve.layout.per_epoch:
                curve.announced, self._announced = self._announced, None
            total = self._add_events(curve, step, curve.total, self._planned(curve))
            content.plan, content.unit, content.stride = (
                Plan(total, saved=self._trial),
                curve.unit,
                curve.stride,
            )
        elif self._silent:
            self._events += self._silent
            content.plan, content.unit = Plan(saved=self._trial), "step"
        content.events, self._events = [_at(time, each) for each in self._events], []
        self._unreported, self._overtaken = self._unreported + len(self._overtaken), []
        return content

    def _planned(self, curve: Curve) -> int | None:
        """Return the total that a printed setting gives. If there are several, which of them ends the job is unknown."""
        if len(self._max_steps) + len(self._epochs) != 1:
            return None
        epochs, steps = next(iter(self._epochs), None), next(iter(self._max_steps), None)
        if curve.unit != "step":
            return epochs if curve.unit == "epoch" else None
        return curve.counter.total(epochs, epoch_first=True) if curve.counter.restarts else steps

    def _add_events(
        self, curve: Curve, step: int, total: int | None, planned: int | None = None
    ) -> int | None:
        """Add the training's new points, and its end if it has come. Return its total, if that still holds.

        A total that is only `planned` by a setting may be that of a first stage, so only silence makes it the end.
        """
        is_reached = total in (step, step + curve.counts_from_zero) and self._stopped_at != curve.step
        total = total or planned
        stopped_early = self._stopped_at == curve.step
        total = total if total and step <= total and not stopped_early else None
        self._events.append(Points(self._points.take(), step, total, self._trial))
        # Keras's early stopping prints nothing. But `fit` has returned if a test follows an epoch for the first time.
        is_tested = self._tested_at == [curve.step] and self._heading and self._heading[0] == curve.step
        if curve.finished:
            self._events.append(Ended("said"))
        elif is_tested or is_reached:
            self._events.append(Ended("reached"))
        elif total in (step, step + curve.counts_from_zero):
            self._events.append(Ended("planned"))
        return total

    @property
    def _others(self) -> int:
        return self._lines.skipped + self._other_records

    def _is_bar_behind(self) -> bool:
        """A bar that leaves marks is drawn after each line, so its stream has yet to be read."""
        bar = self._bar
        return (
            bar.is_wiped and not bar.is_over and bool(self._waiting) and self._waiting[0].bar == bar.position
        )

    def _oldest_undecided(self) -> Record | None:
        return self._waiting[0] if self._waiting else self._means.end

    def _draw(self, layout: Layout, place: Position) -> None:
        bar = self._bar
        if self._waiting and self._ordered and not (bar.awaited or bar.is_wiped):
            if not any(each.reader.layout.finished for each in self._waiting):
                bar.pass_over_evaluation(self._waiting, place)
            self._pair(force=True)
        if self._waiting:
            bar.claim()
        bar.draw(*place, self._others)
        if layout.is_pass and place[0] == place[1]:
            self._chooser.training_length = place[0]
        if self._waiting:
            self._pair()

    def _add_all(self, records: Iterable[Record]) -> None:
        for record in records:
            self._add(record)

    def _add(self, record: Record) -> None:
        curve, reader = self._curve, record.reader
        layout = reader.layout
        if layout.of_trainer:
            self._bar.claim()
        else:
            self._other_records += 1
        if curve is None:
            if not layout.is_prose and (choice := self._chooser.first(record)):
                self._choose(choice)
                self._add_all(self._chooser.held)
            return
        if layout.rank and record.rank != (self._rank or record.rank):
            return
        is_main = reader.kind == curve.reader.kind and (
            2 * len(layout.training.tags) >= len(curve.layout.training.tags)
        )
        if layout.is_prose:
            if not (reader.kind == curve.reader.kind and layout.step):
                return
            if not curve.copies.is_open:
                curve.add(_only_loss(record))
        elif curve.copies.is_open:
            place = (record.epoch[0] if record.epoch else 0, record.position[0]) if is_main else None
            self._add_all(curve.copies.sift(record, place))
        elif self._follows_bar and layout.of_trainer:
            self._waiting.append(record)
            if self._bar.has_marks or len(self._waiting) > MAX_WAITING:
                self._pair(force=len(self._waiting) > MAX_WAITING)
        elif layout.finished:
            self._finish(curve, record)
        elif not is_main:
            self._add_other(curve, record)
        elif layout.per_epoch:
            if self._means.end and self._means.end.epoch != record.epoch:
                self._end_epoch()
            if self._means.add(record) and record.epoch:
                self._tested_at = [*dict.fromkeys([*self._tested_at, record.epoch[0]])][-2:]
        else:
            curve.add(record)
            self._chooser.other_lines.clear()
            reader.curve = None if layout.rank else curve

    def _choose(self, choice: Choice) -> None:
        """A later stage goes on with the same tag, as a new launch."""
        earlier, record = self._curve, choice.alike[-1]
        curve = self._curve = Curve(record, choice.unit, self._points, self._cut, buffered=self._ordered)
        self._follows_bar = curve.layout.of_trainer and not curve.layout.step
        self._chooser.other_lines.clear()
        if self._silent:
            self._events, self._silent = [*self._events, *self._silent, NextTrial()], []
        if earlier is None:
            self._trial = self._heading_of_trial
            self._rank = next(filter(None, (each.rank for each in choice.alike)), None)
        else:
            curve.loss_tag, curve.step, self._announced = earlier.loss_tag, earlier.step, None
            curve.earlier_total = earlier.total

    def _cut(self, restart: Restarted) -> None:
        if curve := self._curve:
            self._add_events(curve, curve.step or 0, curve.earlier_total or curve.total)
            is_reported = self._reported_at == curve.step
            if not (self._ordered or is_reported or self._trial):
                self._overtaken.append(
                    next(each for each in reversed(self._events) if isinstance(each, Points))
                )
            is_trial = is_reported or self._heading_of_trial != self._trial
            self._events.append(NextTrial(restart.line) if is_trial else restart)
            self._trial, self._reported_at = self._heading_of_trial, None
            self._tested_at, curve.is_reported = [], False

    def _add_other(self, curve: Curve, record: Record) -> None:
        if record.reader.layout.is_bar:
            return  # It is an evaluation's, and its values are those of single batches.
        self._end_epoch()
        curve.add_other(record)
        if not curve.layout.of_trainer and (choice := self._chooser.next(record)):
            self._choose(choice)
            self._add_all(choice.alike)

    def _end_epoch(self) -> None:
        if self._curve and (record := self._means.take()):
            self._curve.add(record)

    def _finish(self, curve: Curve, record: Record) -> None:
        curve.finished = True
        self._points.add(record.reader.tags, curve.step or 0, record.values)

    def _pair(self, *, force: bool = False) -> None:
        curve, bar = self._curve, self._bar
        if not (curve and self._waiting):
            return
        if force and bar.position is None:  # The Trainer has no bar.
            curve.unit, self._follows_bar, waiting, self._waiting = "line", False, self._waiting, []
            self._add_all(waiting)
        for record, step in paired(self._waiting, bar, force=force):
            layout = record.reader.layout
            if layout.finished:
                curve.step = max(curve.step or 0, bar.step or 0)
                bar.restart()
                self._finish(curve, record)
            elif step is None:
                curve.add_evaluation(record, max(curve.step or 0, bar.step or 0))
            else:
                curve.counter.length = bar.total
                (curve.add_evaluation if layout.loss is None else curve.add_point)(record, step)


def _at(time: float, event: LogEvent) -> LogEvent:
    """Printed times are not read, so each point gets that of its batch."""
    if not isinstance(event, Points):
        return event
    return event._replace(
        series=[replace(each, times=array("d", [time]) * len(each)) for each in event.series]
    )


def _only_loss(record: Record) -> Record:
    """Other output has run into the line, so only its loss is certain."""
    layout = record.reader.layout
    index = layout.loss or 0
    loss = Values((layout.training.tags[index],), (layout.training.places[index],))
    return replace(record, reader=Reader(replace(layout, training=loss, evaluation=Values(), loss=0)))
