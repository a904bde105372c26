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


@pytest.mark.parametrize("line", ["epoch {}/8 loss {}", "step {} loss {}", "iter {}/8 loss {}"])
@pytest.mark.parametrize("seed", range(10))
def test_each_report_ends_one_trial_however_little_it_has_printed(seed, line):
    rng, metrics, trials = random.Random(seed), PrintedMetrics(ordered=False), [{}]

    def take():
        for part in metrics.take(0).trainings():
            trials.extend([{}] if part.restart else [])
            trials[-1] |= part.plan.saved if part.plan else {}
            losses = (loss for each in part.series if each.tag == "loss" for loss in each.values)
            trials[-1]["printed"] = trials[-1].get("printed", set()) | {*map(int, losses)}

    for trial in range(12):
        lines = [line.format(step, trial + 1 / (1 + step)) for step in range(1, rng.choice([1, 2, 2, 9]))]
        for each in (*lines, f"[I 2026] Trial {trial} pruned. "):
            metrics.feed(f"{each}\n".encode())
            if rng.random() < 0.3:
                take()
    take()
    assert [(each["trial"], each["pruned"]) for each in trials] == [(trial, True) for trial in range(12)]
    assert all(each["printed"] <= {each["trial"]} for each in trials)
