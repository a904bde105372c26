"""Turning the counters that a job prints into one step."""

import math
from collections import deque
from collections.abc import Sequence

ROUNDING = 0.006  # Older Trainers print the epoch to two places.
MAX_MARKS = 4096


class StepCounter:
    """A counter may begin again with each epoch. The step then goes on from where the last epoch ended."""

    def __init__(self) -> None:
        self.count: int | None = None  # These three are as last printed.
        self.epoch: int | None = None
        self.length: int | None = None
        self.restarts: bool | None = (
            None  # Whether it begins again with each epoch is known from the second on.
        )
        self._offset = self._stride = 0
        self._before: tuple[int | None, int | None] = (None, None)
        self._first_epoch, self._first_count = 0, 0
        self._first_loss = self._last_loss = math.nan

    def place(self, epoch: int | None, count: int, length: int | None, loss: float) -> int | None:
        """Return the step, or None for another rank's copy of a line, which may come a little late."""
        last = self.count
        if last is not None and epoch == self.epoch and count > last:
            self._stride = count - last
        elif last is None:
            self._first_epoch, self._first_count, self._first_loss = epoch or 0, count, loss
        elif (epoch, count) in ((self.epoch, last), self._before):
            return None
        else:
            self._turn(epoch, count, last, loss)
        self._before = self.epoch, last
        self.epoch, self.count, self.length, self._last_loss = epoch, count, length, loss
        return self._offset + count

    def next_round(self) -> None:
        """The same counter comes again, and is known to be no copy."""
        self._offset += self.length or self.count or 0
        self.restarts, self.count, self._before = True, -1, (None, None)

    def _turn(self, epoch: int | None, count: int, last: int, loss: float) -> None:
        # A counter that begins at 0 has made one step more than it says.
        length = max(
            self.length or 0, last + (self._first_count == 0 and not self.length) * max(1, self._stride)
        )
        if epoch is None or self.epoch is None or epoch == self.epoch:
            was_through = last >= 0.9 * (self.length or 0)
            from_the_start = count <= max(self._first_count + self._stride, (self.length or 0) / 10)
            # A new launch has its first loss again, where a new epoch has its last.
            afresh = abs(loss - self._first_loss) < abs(loss - self._last_loss) / 2
            if count < last and was_through and from_the_start and not afresh and self.restarts is not False:
                self.restarts, self._offset = True, self._offset + length
            elif count < last and afresh:
                self._offset = 0
        elif epoch < self.epoch:
            self._offset = max(0, epoch - self._first_epoch) * length if self.restarts else 0
        elif (count <= last and self.restarts is None) or self.restarts:
            self.restarts, self._offset = (
                True,
                self._offset + length * (epoch - self.epoch if self.length else 1),
            )
        else:
            self.restarts = False

    def total(self, epochs: int | None, *, epoch_first: bool) -> int | None:
        """With `epoch_first`, the epoch stands before the counter, which is then likely to count within it."""
        if self.restarts and self.length and epochs:
            return self.length * (epochs - max(0, self._first_epoch - 1))
        whole_run = self.restarts is False or (self.restarts is None and (not epoch_first or epochs == 1))
        return self.length if whole_run else None


class BarMarks:
    """The steps of Hugging Face's dictionaries, which only its progress bar has.

    tqdm wipes the bar before it writes a line, and then draws it at the exact step. That is a mark. Marks and
    lines come in the same order, even where buffering holds the lines back.
    """

    def __init__(self) -> None:
        self.position: tuple[int, int | None] | None = None  # This is the bar that was drawn last.
        self.total: int | None = None  # It is known once a line has been paired with the bar.
        self.step: int | None = None  # That bar stands here.
        self.awaited = False  # The bar has been wiped, and not drawn again.
        self.is_wiped = False  # This log keeps the wipes, which a copy from a terminal does not.
        self._marks: deque[tuple[int, int | None]] = deque(maxlen=MAX_MARKS)
        self._last: tuple[int, float] | None = None  # This is the last line's step and epoch.

    def draw(self, count: int, total: int | None) -> None:
        self.position = count, total
        if self.awaited and self.position not in (self._marks[-1] if self._marks else None, (0, total)):
            self._marks.append(self.position)
        self.is_wiped |= self.awaited
        self.awaited = False
        if total == self.total:
            self.step = count

    def restart(self) -> None:
        """The training is over, and the next has a bar of its own."""
        self._marks.clear()
        self._last = self.total = self.step = None

    def take(self, epoch: float, *, evaluates: bool) -> int | None:
        """Return the step of a line, or None if its mark has not come."""
        if self._last and epoch < self._last[1]:
            self._last = self.total = None  # The job was launched again.
        last_step, last_epoch = self._last or (0, 0.0)
        if evaluates and self._last and epoch == last_epoch:
            return last_step
        total = self.total or (self.position and self.position[1])
        # Other lines leave marks too, and the epoch shows which are too early.
        least = max(last_step + 1, last_step * (epoch * 0.999 - ROUNDING) / (last_epoch * 1.001 + ROUNDING))
        while self._marks:
            count, of = self._marks.popleft()
            if of == total and count >= least:
                return self._paired(count, total, epoch)
        return None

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
        self.total, self._last = total, (count, epoch)
        self.step = (
            self.position[0] if self.position and self.position[1] == total else max(count, self.step or 0)
        )
        return count
