"""The processes that push to one run."""

import math
from dataclasses import dataclass, replace

from trainmon.model.loss_parts import LossParts
from trainmon.model.point import Series, SeriesBuilder
from trainmon.model.push_protocol import End, Entry, Push
from trainmon.model.tags import is_evaluation
from trainmon.monitor.run.step_timing import Mark, RecentSteps
from trainmon.monitor.run.writer import UNITS, WriterMetrics

HEARTBEAT_TIMEOUT = 15.0  # A client that lives pushes more often than this.


@dataclass(eq=False)
class Pusher:
    """One client in one attempt: a rank, or the `trainmon run` around the ranks. The history stores its fields."""

    details: Push
    end: End | None = None
    taken: int = 0  # It has sent this many entries.
    has_moved: bool = False  # A launcher has left an earlier client's run for this one.

    def __post_init__(self) -> None:
        self.seconds_since_heartbeat = 0.0
        self.seconds_since_entry = math.inf  # A launcher sends one when the job prints something new.
        self.heard_since_restart = False
        # A launcher is told of its command's clients that it does not serve.
        self.other_clients: list[int] = []

    @property
    def reporting(self) -> bool:
        return self.seconds_since_heartbeat < HEARTBEAT_TIMEOUT

    @property
    def is_later(self) -> bool:
        """Whether a launcher's command has trained before, and so would begin with another run if it is restarted."""
        return self.has_moved or bool(self.details.first_launcher)

    def new_entries(self, push: Push) -> list[Entry]:
        """Take the push's details, and return the entries that no earlier copy of it has brought."""
        entries = push.entries[max(0, self.taken - push.first) :]
        self.taken = max(self.taken, push.first + len(push.entries))
        dropped = max(push.dropped, self.details.dropped)
        about, lineage = push.about or self.details.about, push.lineage or self.details.lineage
        self.details = replace(push, entries=[], about=about, lineage=lineage, dropped=dropped)
        self.seconds_since_heartbeat, self.heard_since_restart = 0.0, True
        if entries:
            self.seconds_since_entry = 0.0
        return entries


@dataclass(eq=False, kw_only=True)
class Rank(Pusher):
    writer: WriterMetrics
    last_progress: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.last_entry: Entry | None = None
        self.recent = RecentSteps(self.writer.options.stall_after)
        self._trained, self._parts = 0.0, LossParts()
        self._losses: dict[str, float] = {}

    def progress_in(self, entries: list[Entry]) -> list[Entry]:
        """Return the entries that show work done. A thread that logs at a standing step is only a heartbeat."""
        found = []
        tags = [tag for role in ("loss", "eval_loss") for tag in self.writer.scalars.contenders(role)]
        for entry in entries:
            last, self.last_entry = self.last_entry, entry
            if last and last.step is not None and not last.phase:
                self._trained += entry.time - last.time
            losses = {tag: entry.values[tag] for tag in tags if tag in entry.values}
            # Some trainers give the epoch as the step, so a new loss counts too.
            new_loss = any(loss != self._losses.get(tag) for tag, loss in losses.items())
            self._losses |= losses
            if last is None or new_loss or entry.phase or _position(entry) != _position(last):
                found.append(entry)
        if found and (step := found[-1].step) is not None:
            self.recent.add(Mark(self._trained, step, self.details.data_wait, self.details.looks))
        return found

    def add(self, entries: list[Entry]) -> tuple[dict[str, Series], int]:
        """Return the entries by tag, and how many points the cap on tags cost."""
        builder = SeriesBuilder()
        for entry in entries:
            for tag, value in entry.values.items():
                builder.add(tag, entry.step or 0, entry.time, value)
        built = builder.build()
        batch = {series.tag: series for series in (*built, *self._parts.sum_of(built))}
        dropped = sum(map(self.writer.scalars.add, batch.values()))
        if steps := [
            (entry.time, entry.step)
            for entry in entries
            if entry.step is not None and not _only_evaluates(entry)
        ]:
            self.writer.advance(*zip(*steps, strict=True))
        for unit in UNITS:
            if marks := [
                (each.time, count) for each in entries if (count := getattr(each, unit)) is not None
            ]:
                self.writer.count_from_zero(unit, *zip(*marks, strict=True))
        self.writer.follow_roles(batch)
        return batch, dropped


def _only_evaluates(entry: Entry) -> bool:
    """Such an entry's step may count epochs or evaluation batches, so it is not the run's."""
    return bool(entry.values) and all(map(is_evaluation, entry.values))


def _position(entry: Entry) -> tuple[object, ...]:
    return entry.step, entry.phase, entry.samples, entry.tokens
