"""Turning the counters that a job prints into one step."""

import math
from collections import deque

RECENT_LOSSES = 8
JUMP = 3  # A loss this many times the recent ones begins a new training, not a new epoch.
THROUGH = 0.9  # The last line of an epoch may come at this share of its length.
SAME_LENGTH = 0.8  # The epochs of one training differ in length by no more than this ratio.

Place = tuple[int, int]  # This is an epoch and a count.


class StepCounter:
    """A counter may begin again with each epoch. The step then goes on from where the last epoch ended."""

    def __init__(self, *, sparse: bool = False) -> None:
        """A `sparse` log keeps only some drawings of each bar, as W&B's does."""
        self._sparse = sparse
        self._unnamed = 0  # This many epochs have begun since a line last numbered one.
        self.count: int | None = None  # These three are as last printed.
        self.epoch: int | None = None
        self.length: int | None = None
        # Whether it begins again with each epoch is known from the second on.
        self.restarts: bool | None = None
        self.step = self.stride = self.first_count = 0
        self._offset = self._first_epoch = 0
        self._before: tuple[int | None, int | None] = (None, None)
        self._first_loss = math.nan
        self._losses: deque[float] = deque(maxlen=RECENT_LOSSES)
        # The epoch and the length of an evaluation's batch counter, once one has been recognised.
        self.evaluation: tuple[int | None, int | None] | None = None

    def place(self, epoch: int | None, count: int, length: int | None, loss: float) -> int | None:
        """Return the step, or None for another rank's copy of a line, which may come a little late."""
        last = self.count
        if last is not None and epoch == self.epoch and count > last:
            self.stride = count - last
        elif last is None:
            self._first_epoch, self.first_count, self._first_loss = epoch or 0, count, loss
        elif self.is_repeat(epoch, count):
            return None
        else:
            self._roll_over(epoch, count, last, loss)
        self._before = self.epoch, last
        self.epoch, self.count, self.length, self.step = epoch, count, length, self._offset + count
        self._losses.append(loss)
        return self.step

    def next_round(self) -> None:
        """The same counter comes again, and is known to be no copy."""
        self._offset += self.length or self.count or 0
        self.restarts, self.count, self._before = True, -1, (None, None)

    @property
    def front(self) -> Place:
        return self.epoch or 0, self.count or 0

    @property
    def is_at_length(self) -> bool:
        """Whether a counter with no epoch has come to the end of its length."""
        return self.epoch is None and (self.count or 0) + self.stride >= (self.length or math.inf)

    def is_repeat(self, epoch: int | None, count: int) -> bool:
        return (epoch, count) in ((self.epoch, self.count), self._before)

    def is_start(self, place: Place) -> bool:
        return place <= (self._first_epoch, self.first_count + self.stride)

    def is_early(self, count: int) -> bool:
        return count <= max(self.first_count + self.stride, (self.length or 0) / 10)

    def is_continued(self, before: Place, place: Place) -> bool:
        """Whether the lines have leapt from an earlier place to the one after this counter's last."""
        epoch, count = self.front
        return before < self.front and place == (epoch, count + self.stride)

    def is_evaluation(
        self, epoch: int | None, count: int, length: int | None, *, is_bar: bool, labelled: bool
    ) -> bool:
        """Whether a line like the training's counts the batches of an evaluation. A `labelled` one names its epoch."""
        if (epoch, length) == self.evaluation:
            return True
        if not (length and self.length and epoch in (None, self.epoch) and count < (self.count or 0)):
            return False
        if length == self.length:  # One epoch has one pass over the training set.
            is_evaluation = is_bar and labelled and (self.count or 0) >= THROUGH * length
        else:
            is_evaluation = (
                length < self.length if epoch is not None else is_bar and length < SAME_LENGTH * self.length
            )
        if is_evaluation:
            self.evaluation = epoch, length
        return is_evaluation

    def is_new_training(self, epoch: int | None, length: int | None) -> bool:
        """Whether a counter that goes back is of another training, by its length."""
        if not (length and self.length) or length == self.length:
            return False
        return epoch is not None or min(length, self.length) < SAME_LENGTH * max(length, self.length)

    def _roll_over(self, epoch: int | None, count: int, last: int, loss: float) -> None:
        # A counter that begins at 0 has made one step more than it says.
        length = max(
            self.length or 0, last + (self.first_count == 0 and not self.length) * max(1, self.stride)
        )
        if epoch is None or self.epoch is None or epoch == self.epoch:
            was_through = last + self.stride >= THROUGH * (self.length or 0)
            from_the_start = self.is_early(count) or (self._sparse and last == self.length)
            starts_over = self._loss_starts_over(loss)
            if (
                count < last
                and was_through
                and from_the_start
                and not starts_over
                and self.restarts is not False
            ):
                self.restarts, self._offset = True, self._offset + length
                self._unnamed += 1
            elif count < last and starts_over:
                self._offset = 0
        elif epoch < self.epoch:
            self._offset = max(0, epoch - self._first_epoch) * length if self.restarts else 0
        elif (count <= last and self.restarts is None) or self.restarts:
            self.restarts = True
            self._offset += length * (max(1, epoch - self.epoch - self._unnamed) if self.length else 1)
            self._unnamed = 0
        else:
            self.restarts = False

    def _loss_starts_over(self, loss: float) -> bool:
        """Whether the loss shows a new training, by returning to the first loss or jumping. A new epoch continues the last."""
        last, highest = self._losses[-1], max(self._losses)
        if not math.isfinite(last):
            return math.isfinite(loss)
        is_first = abs(loss - self._first_loss) < abs(loss - last) / 2
        return (is_first and not min(self._losses) < loss < highest) or math.inf > loss > JUMP * highest > 0

    def total(self, epochs: int | None, *, epoch_first: bool) -> int | None:
        """With `epoch_first`, the epoch stands before the counter, which is then likely to count within it."""
        if self.restarts and self.length and epochs:
            return self.length * (epochs - max(0, self._first_epoch - 1))
        whole_run = self.restarts is False or (self.restarts is None and (not epoch_first or epochs == 1))
        return self.length if whole_run else None
