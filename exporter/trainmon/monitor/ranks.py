"""The processes that push to one run."""

from dataclasses import replace

from trainmon.model.point import Series, SeriesBuilder
from trainmon.model.push import End, Entry, Push
from trainmon.monitor.options import Options
from trainmon.monitor.track import UNITS, Track


class Rank:
    """One rank of one attempt."""

    def __init__(self, push: Push, options: Options, earlier: "Rank | None") -> None:
        self.client = push.client
        self.track = Track(options)
        self.details = replace(push, entries=[])
        self.end: End | None = None
        self.taken = 0
        self.last_progress: float | None = None
        self._counted: set[str] = set()
        for unit in UNITS if earlier else ():
            assert earlier
            self.track.tallies[unit].total = earlier.track.tallies[unit].total

    def unseen(self, push: Push) -> list[Entry]:
        """The entries that an earlier copy of the push did not bring."""
        entries = push.entries[max(0, self.taken - push.first) :]
        self.taken = max(self.taken, push.first + len(push.entries))
        self.details = replace(push, entries=[])
        return entries

    def add(self, entries: list[Entry]) -> tuple[dict[str, Series], int]:
        """Returns the entries by tag, and how many points were over the tag cap."""
        builder = SeriesBuilder()
        for entry in entries:
            for tag, value in entry.values.items():
                builder.add(tag, entry.step, entry.time, value)
        batch = {series.tag: series for series in builder.build()}
        dropped = sum(map(self.track.scalars.add, batch.values()))
        self.track.advance([entry.time for entry in entries], [entry.step for entry in entries])
        for unit in UNITS:
            if marks := [
                (each.time, count) for each in entries if (count := getattr(each, unit)) is not None
            ]:
                self._counted.add(unit)
                self.track.count(unit, [time for time, _ in marks], [count for _, count in marks])
        self.track.follow_roles(batch, counted=tuple(self._counted))
        return batch, dropped
