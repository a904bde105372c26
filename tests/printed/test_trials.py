"""Each trial gets its own report, however the two streams of a study interleave."""

import random

import pytest

from trainmon.model.logs import Points
from trainmon.sources.printed.metrics import PrintedMetrics


@pytest.mark.parametrize("seed", range(40))
def test_no_trial_gets_anothers_settings(seed):
    rng, metrics, waiting, found = random.Random(seed), PrintedMetrics(ordered=False), ["", ""], []

    def read():
        for stream in (0, 1):
            metrics.feed(waiting[stream].encode(), stream=stream)
            waiting[stream] = ""
            if rng.random() < 0.2:
                found.extend(metrics.take(0).events)

    for trial in range(8):
        for epoch in range(1, rng.randrange(4, 9)):
            waiting[0] += f"epoch {epoch}/8 loss {trial + 1 / (1 + epoch):.4f}\n"
            if rng.random() < 0.2:
                read()
        waiting[1] += f"[I 2026] Trial {trial} finished with value: 1.0 and parameters: {{'n': {trial}}}.\n"
    read()
    named = [each for each in (*found, *metrics.take(0).events) if isinstance(each, Points) and each.trial]
    losses = [
        (each.trial["n"], int(loss))
        for each in named
        for series in each.series
        if series.tag == "loss"
        for loss in series.values
    ]
    assert named and all(own == printed for own, printed in losses)
