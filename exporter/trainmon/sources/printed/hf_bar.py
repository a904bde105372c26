"""The dictionaries of Hugging Face's Trainer, whose steps only its progress bar has."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from trainmon.model.tags import is_reward
from trainmon.sources.printed.lines import Record

ROUNDING = 0.006  # Older Trainers print the epoch to two places.
MAX_MARKS = 4096
MAX_MESSAGE_LINES = 8  # A `tqdm.write` has no more lines. More are taken for a buffer that was flushed.


class BarMarks:
    """Where the bar stood when each line was written.

    tqdm wipes the bar before it writes a line, and then draws it at the exact step. That is a mark. Marks and
    lines come in the same order, even where buffering holds the lines back.
    """

    def __init__(self) -> None:
        self.position: tuple[int, int | None] | None = None  # The count and total of the last bar drawn.
        # The total of the training's bar, known once a line has been paired with it.
        self.total: int | None = None
        self.step: int | None = None  # The training's bar stands at this step.
        # A bar of this total is drawn once more after the Trainer's last line.
        self._closing: int | None = None
        self.is_over = False  # The Trainer has printed its last line.
        self.awaited = 0  # This many bars are wiped and not yet redrawn. tqdm redraws them in any order.
        # Several bars were wiped together, and until one advances it is unknown which is the training's.
        self._several = False
        self.is_wiped = False  # This log keeps the wipes, which a copy from a terminal does not.
        self._wiped_after = 0  # This many lines that are not the Trainer's came before the last wipe.
        self._claimed = False  # A line of the Trainer's has come since the last wipe.
        self._marks: deque[tuple[int, int | None]] = deque(maxlen=MAX_MARKS)
        self._last: tuple[int, float] | None = None  # This is the last line's step and epoch.
        self._stale = False  # The next marks are the last training's, until a bar begins at 0.
        self._logged = self._interval = 0  # The step of the last loss, and the gap from the one before.
        self._streams = False  # Its dataset has no length, so its epoch leaps at the end of each pass.

    @property
    def has_marks(self) -> bool:
        return bool(self._marks)

    def wipe(self, others: int) -> None:
        """`others` counts the lines so far that are not the Trainer's. One write wipes all bars in a row."""
        self.awaited = self.awaited + 1 if others == self._wiped_after else 1
        self._wiped_after, self._several, self._claimed = others, self.awaited > 1, False

    def claim(self) -> None:
        """Note that the last wipe was for a line of the Trainer's."""
        self._claimed = True

    def draw(self, count: int, total: int | None, others: int) -> None:
        self.position = count, total
        # A callback's `tqdm.write` wipes the bar too.
        is_message = not self._claimed and 0 < others - self._wiped_after <= MAX_MESSAGE_LINES
        is_mark = count == 0 or (self.awaited and not is_message)
        if is_mark and self.position != (self._marks[-1] if self._marks else None):
            self._marks.append(self.position)
        if self.awaited:
            self.is_wiped, self.awaited = True, self.awaited - 1
        else:
            self._several = False
        if total == self.total:
            self.step = count
        elif self.is_over and total == self._closing and self.step is not None:
            self.step = max(count, self.step)

    def pass_over_evaluation(self, lines: list[Record], following: tuple[int, int | None]) -> None:
        """In a log that keeps few redraws, pair the lines with the `following` bar if the last was an evaluation's full one."""
        count, total = self.position or (0, None)
        if count != total or total == self.total or following == self.position:
            return
        if following[1] == self.total:
            lines[-1].bar = following
        elif self.total is None:
            is_theirs = following[0] >= len(lines) and following[1] != total
            self.position = lines[-1].bar = following if is_theirs else None

    def restart(self) -> None:
        """The training is over, and the next has a bar of its own."""
        self._closing, self._last, self.total, self.is_over = self.total, None, None, True
        self._logged, self._streams, self._stale = 0, False, True

    def take(self, epoch: float, *, evaluates: bool) -> int | None:
        """Return the step of a line, or None if its mark has not come."""
        if self._last and epoch < self._last[1]:
            self._last = self.total = None  # The job was launched again.
        last_step, last_epoch = self._last or (0, 0.0)
        if evaluates and self._last and epoch == last_epoch:
            return last_step
        if self.total is None and (self.awaited or self._several):
            return None
        total = self.total or (self.position and self.position[1])
        # Other output leaves marks too. The epoch grows with the step, so it gives the least step that this line can
        # have.
        least = last_step * (epoch * 0.999 - ROUNDING) / (last_epoch * 1.001 + ROUNDING)
        while self._marks:
            count, of = self._marks.popleft()
            is_at_start = evaluates and not (count or epoch or self._last)  # This is `eval_on_start`.
            self._stale &= (count, of) != (0, total)
            if self._stale or of != total or (count <= last_step and not is_at_start):
                continue
            self._streams |= count < least and self._has_leapt(count, total, epoch)
            if count >= least or self._streams:
                if not evaluates:
                    self._logged, self._interval = count, count - self._logged
                return self._paired(count, total, epoch)
        return None

    def _has_leapt(self, count: int, total: int | None, epoch: float) -> bool:
        """Whether the epoch has jumped because a streamed dataset ran out.

        With no length, the Trainer takes an epoch to be the whole training, and jumps to the next when the data ends.
        """
        last_step, last_epoch = self._last or (0, 0.0)
        spans_all = last_epoch < 1 < epoch and abs(last_step / (total or math.inf) - last_epoch) <= ROUNDING
        return spans_all or (int(epoch) > int(last_epoch) and count == self._logged + self._interval)

    def spread(self, epochs: Sequence[float], position: tuple[int, int | None]) -> list[int]:
        """Return the steps of lines that have no marks. The last was printed when the bar was at `position`."""
        count, total = position if self.total in (None, position[1]) else (self.step or 0, self.total)
        last_step, last_epoch = self._last if self._last and self._last[0] <= count else (0, 0.0)
        span = epochs[-1] - last_epoch
        shares = [
            (each - last_epoch) / span if span > 0 else (index + 1) / len(epochs)
            for index, each in enumerate(epochs)
        ]
        self._paired(count, total, epochs[-1])
        return [last_step + round(min(1, max(0, share)) * (count - last_step)) for share in shares]

    def _paired(self, count: int, total: int | None, epoch: float) -> int:
        reached = max(count, self.step or 0) if total == self.total else count
        self.total, self._last, self._closing, self.is_over = total, (count, epoch), None, False
        self._stale = False
        self.step = self.position[0] if self.position and self.position[1] == total else reached
        return count


def paired(waiting: list[Record], bar: BarMarks, *, force: bool) -> Iterator[tuple[Record, int | None]]:
    """Take lines from `waiting`, each with its step. With `force`, those with no mark get theirs from the bar's place.

    The last line of a training, and an evaluation outside any, have no step of their own.
    """
    while waiting:
        record = waiting[0]
        layout = record.reader.layout
        if layout.finished or (layout.loss is None and bar.is_over):
            yield waiting.pop(0), None
        elif (step := bar.take(_epoch_of(record), evaluates=layout.loss is None)) is not None:
            yield waiting.pop(0), step
        elif force:
            count = next((i for i, each in enumerate(waiting) if each.reader.layout.finished), len(waiting))
            unmarked, waiting[:] = waiting[:count], waiting[count:]
            steps = bar.spread([*map(_epoch_of, unmarked)], unmarked[-1].bar or bar.position or (0, None))
            yield from zip(unmarked, steps, strict=True)
        else:
            return


def with_hidden_nan(tags: tuple[str, ...], values: tuple[float, ...]) -> tuple[float, ...]:
    """The Trainer leaves NaN out of its mean, so it prints 0 once every loss is NaN. In RL, 0 is a real loss."""
    if 0 not in values:
        return values
    named = dict(zip(tags, values, strict=True))
    is_hidden = named.get("train/loss") == 0 and math.isnan(named.get("train/grad_norm", 0))
    if is_hidden and not any(map(is_reward, tags)):
        named["train/loss"] = math.nan
    return tuple(named.values())


def _epoch_of(record: Record) -> float:
    reader = record.reader
    if "train/epoch" not in reader.tags:
        return 0.0
    epoch = float(reader.training(record.line)[reader.tags.index("train/epoch")].replace(",", ""))
    return epoch if math.isfinite(epoch) else 0.0
