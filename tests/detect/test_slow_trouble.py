import itertools
import random

import pytest

from support.cluster import Job
from support.curves import Fed
from trainmon.detect.growth import DISK, HOST_MEMORY, Growth, Sample
from trainmon.model.push_protocol import Allocator

GIB = 2**30
BUSY = {"utilization_percent": 97, "power_watts": 620}


@pytest.mark.parametrize(
    ("reading", "words"),
    [
        (BUSY, "takes 2 s, where it took 1 s."),
        (BUSY | {"clock_event_reasons": 0x20, "temperature_celsius": 88}, "throttling (88 °C)"),
        (BUSY | {"utilization_percent": 45}, "idle more than before (45% busy, from 97%)"),
    ],
)
def test_a_slowdown_names_what_the_gpus_show_and_clears(reading, words):
    job = Job()
    job.gpus = {0: BUSY}
    job.train(300)
    job.gpus = {0: reading}
    job.train(90, seconds=2)
    slowdown = job.finding("slowdown")
    assert (words in slowdown["message"], slowdown["severity"]) == (True, "warning"), slowdown
    assert slowdown["step"] == pytest.approx(300, abs=12)
    job.train(100)
    assert not job.finding("slowdown")["active"]


@pytest.mark.parametrize("seed", range(5))
def test_uneven_steps_and_saves_are_no_slowdown(seed):
    rng, job = random.Random(seed), Job()
    for step in range(1500):
        job.train(1, seconds=rng.lognormvariate(0, 0.4) + (40 if step % 100 == 99 else 0))
    assert job.findings == []


def growth_findings(subject, used, size, hours=6, run_left=None):
    growth = Growth(subject, 120)
    for second in range(0, hours * 3600, 10):
        if used(second) >= size:
            return
        growth.add(Sample(second, used(second), second), size - used(second), run_left)
        if growth.finding:
            yield second, growth.finding


def test_a_leak_warns_early_and_is_critical_near_the_end():
    found = list(growth_findings(HOST_MEMORY, lambda second: 16 * GIB + second / 3600 * 12 * GIB, 64 * GIB))
    (first_time, first), (_, last) = found[0], found[-1]
    assert (first.severity, last.severity, first_time < 600) == ("warning", "critical", True)
    assert "12.0 GiB an hour" in first.message.en
    assert "about 3.9 h" in first.message.en


def test_checkpoints_that_pile_up_fill_the_disk():
    found = list(growth_findings(DISK, lambda second: 100 * GIB + second // 1800 * 30 * GIB, 500 * GIB))
    assert {finding.kind for _, finding in found} == {"disk_filling"}


@pytest.mark.parametrize(
    ("used", "run_left"),
    [
        (lambda second: 20 * GIB + random.Random(second).random() * 4 * GIB, None),
        (lambda second: (20 if second < 5000 else 50) * GIB, None),
        (lambda second: 20 * GIB + min(second, 60) * GIB / 4, None),
        (lambda second: 20 * GIB + second / 3600 * GIB, 3 * 3600),
    ],
    ids=["noise", "one checkpoint", "a cache that fills", "the run ends first"],
)
def test_harmless_growth(used, run_left):
    assert list(growth_findings(HOST_MEMORY, used, 64 * GIB, run_left=run_left)) == []


def test_the_allocators_figures_show_a_gpu_leak():
    job = Job()
    for step in range(400):
        peak = 20 * GIB + step * 2**24
        job.details[0]["memory"] = Allocator(peak, peak, 70 * GIB, 78 * GIB)
        job.train(1)
    assert job.finding("memory_growth")["message"].startswith("GPU memory is filling")


def test_a_slowdown_is_found_in_a_long_stretch_of_quick_steps():
    times = list(itertools.accumulate(0.01 if step < 30_000 else 0.02 for step in range(50_000)))
    fed = Fed()
    fed.detectors.add_steps(range(50_000), times, float)
    (found,) = fed.add()
    assert (found.kind, found.step) == ("slowdown", pytest.approx(30_000, abs=1500))
