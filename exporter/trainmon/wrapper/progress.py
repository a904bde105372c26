"""Tells the exporter what a job has printed: that there is something new, and any metrics in it."""

from collections import defaultdict

from trainmon.client.buffer import Call
from trainmon.client.clock import steady_time
from trainmon.client.sender import Sender
from trainmon.client.warn import never_raise
from trainmon.wrapper.console import Console


class Progress:
    def __init__(self, console: Console, sender: Sender) -> None:
        self._console, self._sender = console, sender
        self._news: float | None = None
        self._step: int | None = None

    @property
    def has_curve(self) -> bool:
        return self._step is not None

    @never_raise
    def report(self, *, last: bool = False) -> None:
        console, details, now = self._console, self._sender.details, steady_time()
        if console.last_news and console.last_news != self._news:
            self._news = console.last_news
            self._send(None, self._news, {})
        batch = console.take_metrics(last=last)
        if batch.step is None or not (batch.series or batch.finished or batch.step != self._step):
            return
        trained = batch.finished or (
            details.get("trained") and not batch.series and batch.step >= (self._step or 0)
        )
        details.update(
            total_steps=batch.plan and batch.plan.total_steps, unit=batch.unit, trained=bool(trained)
        )
        for training in batch.trainings or [batch]:
            by_step: dict[int, dict[str, float]] = defaultdict(dict)
            for series in training.series:
                for step, value in zip(series.steps, series.values, strict=True):
                    by_step[step][series.tag] = float(value)
            for step in sorted(by_step):
                self._send(step, now, by_step[step])
        self._step = batch.step
        self._send(batch.step, now, {})

    def _send(self, step: int | None, time: float, values: dict[str, float]) -> None:
        self._sender.add(Call(step, time, values, "", (None, None)))
