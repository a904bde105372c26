"""Six lines of one shape, and what the parser reads from a text."""

from trainmon.monitor.options import Options
from trainmon.monitor.run.scalars import Scalars
from trainmon.sources.printed.metrics import PrintedMetrics

LOSSES = [2.5, 2.25, 1.75, 1.5, 1.25, 1.125]
TENS, ONES = [10, 20, 30, 40, 50, 60], [1, 2, 3, 4, 5, 6]


class Read:
    def __init__(self, text, cuts=()):
        data, parser = text.encode(), PrintedMetrics()
        self.points, self.scalars, self.finished = {}, Scalars(Options()), False
        for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
            parser.feed(data[start:end], last=end == len(data))
            batch = parser.take(0.0, patient=end < len(data))
            self.finished |= batch.end == "said"
            for series in batch.series:
                self.points.setdefault(series.tag, []).extend(zip(series.steps, series.values, strict=True))
                self.scalars.add(series)
        self.step, self.unit, self.total = batch.step, batch.unit, batch.plan and batch.plan.total_steps

    def role(self, role):
        return self.points.get(self.scalars.tag_of(role), [])


def log_of(line):
    """A line is given `n` (1 to 6), `s` (10 n), `e` (1, 1, 1, 2, 2, 2) and `i` (10, 20, 30, 10, ...)."""
    fields = ({"n": n, "s": 10 * n, "e": (n + 2) // 3, "i": (n - 1) % 3 * 10 + 10} for n in ONES)
    return "".join(line.format(x=x, h=x / 2, **each) + "\n" for x, each in zip(LOSSES, fields, strict=True))
