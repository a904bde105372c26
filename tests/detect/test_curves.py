"""Made-up curves of each healthy and troubled shape, over many seeds, and the labelled public ones."""

import json
import math
import os
import random
import time
from pathlib import Path
from statistics import fmean

import pytest

from support.curves import Fed, findings_of, read_curve
from support.events import EventFile
from support.watch import Watch
from trainmon.detect.curves.curves import Curves
from trainmon.model.point import Media, Series, Spread

NAN = math.nan
SEEDS = range(12)
ALARMS = {"spike", "divergence", "non_finite", "collapse", "overfitting"}


def curve(
    seed, shape=lambda step: 1, noise=0.04, steps=1500, base=lambda step: 1 + 4 / (1 + step / 40) ** 0.6
):
    rng = random.Random(seed)
    return [base(step) * shape(step) * rng.lognormvariate(0, noise) for step in range(1, steps + 1)]


def wandering(seed):
    """Unshuffled data: runs of easier and harder batches."""
    rng, level, found = random.Random(seed), 0, []
    for loss in curve(seed, noise=0.01, steps=4000):
        level = 0.95 * level + rng.gauss(0, 0.012)
        found.append(loss * math.exp(level))
    return found


def rare_mistakes(seed):
    """A classifier that is nearly always right, with batches of 8."""
    rng = random.Random(seed)
    return [
        0.002 + 2 / (1 + step / 5) + sum(rng.expovariate(2) for _ in range(8) if rng.random() < 0.01)
        for step in range(2000)
    ]


def moving_average(losses, points=20):
    return [fmean(losses[max(0, end - points) : end]) for end in range(1, len(losses) + 1)]


def cosine(step):
    return 0.505 + 0.495 * math.cos(math.pi * (step % 300) / 300)


HEALTHY = {
    "plain": lambda seed: {"loss": curve(seed)},
    "small batches": lambda seed: {"loss": curve(seed, noise=0.6)},
    "short": lambda seed: {"loss": curve(seed, noise=0.3, steps=40)},
    "wandering": lambda seed: {"loss": wandering(seed)},
    "rare mistakes": lambda seed: {"loss": rare_mistakes(seed)},
    "hard batches": lambda seed: {"loss": curve(seed, lambda step: 3 if step % 173 == 0 else 1)},
    "hard batches in a moving average": lambda seed: {
        "loss": moving_average(curve(seed, lambda step: 8 if step % 373 == 0 else 1))
    },
    "staircase": lambda seed: {
        "loss": curve(seed, lambda step: 0.55 ** (step // 500) * (1 + step % 500 / 3000))
    },
    "warm-up hump": lambda seed: {
        "loss": curve(seed, base=lambda step: 1 + min(step, 200) / 1000 - max(0, step - 200) / 3000),
        "learning_rate": [min(step, 200) for step in range(1, 1501)],
    },
    "warm restarts": lambda seed: {
        "loss": curve(seed, lambda step: 1 + cosine(step), 0.02),
        "learning_rate": [cosine(step) for step in range(1, 1501)],
    },
    "fp16 overflows": lambda seed: {
        "loss": curve(seed),
        "grad_norm": [math.inf if step < 17 or step % 400 == 0 else 1.0 for step in range(1500)],
    },
    "rounded to zero": lambda seed: {
        "loss": [round(loss, 4) for loss in curve(seed, noise=0.3, base=lambda step: 0.99**step)]
    },
    "hinge": lambda seed: {"loss": [max(0, loss - 1.6) for loss in curve(seed, noise=0.3, steps=1000)]},
    "policy": lambda seed: {"loss": [loss - 1.7 for loss in curve(seed, noise=0.5)]},
    "value loss": lambda seed: {"loss": curve(seed, lambda step: step), "tags": ["rollout/ep_rew_mean"]},
    "harder data, with easy batches among it": lambda seed: {
        "loss": curve(seed, lambda step: (1.25, 1.25, 1.25, 0.8)[step % 4] if 700 <= step < 740 else 1, 0.01)
    },
    "stirring after it has converged": lambda seed: {
        "loss": curve(seed, base=lambda step: 2 * 0.6**step + 1e-4 * (1 + max(0, step - 70) / 20), steps=100)
    },
    "evaluation wandering while training stands still": lambda seed: {
        "loss": curve(seed, base=lambda step: 1 + 0.5**step, noise=0.01),
        "eval_loss": {step: 1.2 + 0.1 * math.sin(step / 200 + seed) for step in range(50, 1500, 50)},
    },
    "evaluation wandering while training falls": lambda seed: {
        "loss": curve(seed),
        "eval_loss": {
            step: 1.3 + 0.05 * math.sin(step / 60 + seed) - step / 40_000 for step in range(30, 1500, 30)
        },
    },
    "a first loss that was divided by the interval": lambda seed: {
        "loss": {50 * index: loss / (1 if index else 50) for index, loss in enumerate(curve(seed, steps=60))}
    },
    "a mean of norms with an overflow in each": lambda seed: {"loss": curve(seed), "grad_norm": [NAN] * 1500},
    "noisy evaluation": lambda seed: {
        "loss": curve(seed),
        "eval_loss": dict(list(enumerate(curve(seed + 99, noise=0.05), 1))[24::25]),
    },
}

# The curve, the kind, and the steps between which its onset must lie.
TROUBLED = {
    "burst": (
        lambda seed: {"loss": curve(seed, lambda step: 1.8 if 700 <= step < 708 else 1)},
        "spike",
        700,
        700,
    ),
    "burst over small batches": (
        lambda seed: {"loss": curve(seed, lambda step: 6 if 700 <= step < 712 else 1, 0.3)},
        *("spike", 695, 705),
    ),
    "early burst": (
        lambda seed: {"loss": curve(seed, lambda step: 2 if 60 <= step < 66 else 1)},
        "spike",
        60,
        60,
    ),
    "one huge step": (
        lambda seed: {"loss": curve(seed, lambda step: 9 if step == 700 else 1)},
        "spike",
        700,
        700,
    ),
    "stuck high": (
        lambda seed: {"loss": curve(seed, lambda step: 3 if step >= 700 else 1)},
        "divergence",
        700,
        700,
    ),
    "runaway": (
        lambda seed: {"loss": curve(seed, lambda step: 1.5 ** max(0, step - 100), steps=120)},
        *("divergence", 100, 104),
    ),
    "from the start": (
        lambda seed: {"loss": curve(seed, base=lambda step: 1.2**step, steps=100)},
        *("divergence", 1, 40),
    ),
    "creep inside the noise": (
        lambda seed: {"loss": curve(seed, lambda step: 1 + max(0, step - 2000) / 6000, 0.2, 4000)},
        *("divergence", 2000, 4000),
    ),
    "a slow rise that stays": (
        lambda seed: {"loss": curve(seed, lambda step: 1 + min(1, max(0, step - 600) / 400), 0.2, 3000)},
        *("divergence", 600, 1100),
    ),
    "a slow tripling of a small loss": (
        lambda seed: {
            "loss": curve(
                seed, lambda step: 1 + min(2, max(0, step - 300) / 50), 0.3, 600, lambda step: 0.02 + 2 / step
            )
        },
        *("divergence", 300, 450),
    ),
    "a blow-up at once": (
        lambda seed: {"loss": curve(seed, base=lambda step: 0.7 if step == 1 else 2.2 + 8 / step, steps=200)},
        *("divergence", 2, 2),
    ),
    "swinging": (
        lambda seed: {"loss": curve(seed, lambda step: 1 + (step > 600) * 0.3 * math.sin(step / 3 + seed))},
        *("divergence", 560, 800),
    ),
    "swinging from the start": (
        lambda seed: {"loss": curve(seed, base=lambda step: 2 + step % 2, noise=0.02, steps=300)},
        *("divergence", 1, 1),
    ),
    "one nan": (lambda seed: {"loss": curve(seed, lambda step: NAN if step == 9 else 1)}, "non_finite", 9, 9),
    "zero": (lambda seed: {"loss": curve(seed, lambda step: step < 300)}, "collapse", 300, 300),
    "zero from the start": (lambda _: {"loss": [0.0] * 9, "grad_norm": [NAN] * 9}, "collapse", 1, 1),
    "flat": (
        lambda seed: {"loss": curve(seed, base=lambda step: max(2, 4 - step / 50))},
        "plateau",
        100,
        1000,
    ),
    "never learns": (lambda seed: {"loss": curve(seed, base=lambda _: 2.3, noise=0.01)}, "plateau", 1, 1000),
    "five evaluations": (
        lambda seed: {"loss": curve(seed), "eval_loss": {300: 2, 600: 1.8, 900: 1.9, 1200: 2, 1500: 2.2}},
        *("overfitting", 900, 900),
    ),
    "a slight rise over a training loss that dives": (
        lambda seed: {
            "loss": curve(seed, base=lambda step: 0.996**step),
            "eval_loss": dict(
                zip(range(200, 1600, 200), (1.1, 1, 1.06, 1.03, 1.11, 1.09, 1.14), strict=True)
            ),
        },
        *("overfitting", 600, 600),
    ),
    "a rise inside the noise of many evaluations": (
        lambda seed: {
            "loss": curve(seed, base=lambda step: 0.998**step),
            "eval_loss": curve(seed + 99, noise=0.3, base=lambda step: 0.99**step + 0.5 + step / 1000),
        },
        *("overfitting", 1, 1000),
    ),
    "exploding": (
        lambda seed: {"grad_norm": curve(seed, lambda step: 50 if step >= 700 else 1, 0.3)},
        *("gradient_explosion", 700, 700),
    ),
    "growing": (
        lambda seed: {"grad_norm": curve(seed, lambda step: 1.01**step, 0.3)},
        *("gradient_explosion", 300, 800),
    ),
    "vanishing": (
        lambda seed: {"grad_norm": curve(seed, lambda step: 1e-9 if step >= 700 else 1)},
        *("gradient_vanishing", 700, 700),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_shapes_raise_nothing(name):
    found = {seed: findings_of(**HEALTHY[name](seed)) for seed in SEEDS}
    assert [(seed, each.message.en) for seed in SEEDS for each in found[seed] if each.kind != "plateau"] == []


@pytest.mark.parametrize("name", TROUBLED)
def test_one_episode_is_one_finding_at_its_onset(name):
    make, kind, earliest, latest = TROUBLED[name]
    for seed in SEEDS:
        steps = [finding.step for finding in findings_of(**make(seed)) if finding.kind == kind]
        assert len(steps) == 1 and earliest <= steps[0] <= latest, (seed, steps)


def test_a_spike_that_recovers_is_only_a_warning():
    def shape(step):
        return 1 + 3 * math.exp((700 - step) / 25) if step >= 700 else 1

    assert {
        (each.kind, each.severity) for seed in SEEDS for each in findings_of(loss=curve(seed, shape))
    } == {("spike", "warning")}


def test_a_finding_gives_the_numbers_and_what_to_try():
    (finding,) = findings_of(loss=[2.5, NAN, NAN], learning_rate=[3e-3] * 3)
    assert finding.message.en == "The loss is nan at step 2; it was 2.5."
    assert "it was 0.003, try 0.001" in finding.advice[1].en
    (finding,) = findings_of(**TROUBLED["five evaluations"][0](0))
    assert "The best so far is 1.8, at step 600" in finding.message.en


def test_a_layers_histograms_show_what_the_norm_would():
    def kinds(tag, sizes):
        fed = Fed()
        spreads = enumerate(Spread(-size, size, 0, size, None) for size in sizes)
        fed.detectors.add_histograms(
            (Media("histogram", tag, step, step, 0, each) for step, each in spreads), float
        )
        return [episode.finding.kind for episode in fed.findings.episodes]

    assert kinds("fc1.weight/grad", [1e-9] * 4) == ["gradient_vanishing"]
    assert kinds("gradients/fc1", [0.1] * 4 + [500] * 4) == ["gradient_explosion"]
    assert (
        kinds("fc1.bias/grad", [1e-9] * 4) == kinds("fc1.weight", [1e-9] * 4) == kinds("grad", [0] * 9) == []
    )


@pytest.mark.parametrize("counts", ["the training step", "its own batches", "from zero each time"])
@pytest.mark.parametrize("sides", [("", ""), ("train", "validation")], ids=["one file", "two files"])
@pytest.mark.parametrize("overfits", [False, True])
def test_an_evaluation_logged_batch_by_batch_is_judged_by_its_mean(tmp_path, counts, sides, overfits):
    rng, start = random.Random(1), time.time() - 10_000
    training, evaluation = (EventFile(tmp_path / side, start) for side in sides)
    for step, loss in enumerate(curve(0, steps=600), 1):
        training.log(step, start + step, {"train/loss": loss})
        epoch, rest = divmod(step, 50)
        for batch in range(0 if rest else 20):
            level = 1 + 1 / epoch + overfits * 0.1 * epoch
            harder = 0.5 + batch / 20  # the set is sorted by length
            at = {"the training step": step, "its own batches": epoch * 20 + batch}.get(counts, batch)
            values = {"val/loss": level * harder * rng.lognormvariate(0, 0.3 if batch == 19 else 0.02)}
            evaluation.log(at, start + step + (1 + batch) / 100, values)
    assert [each["kind"] for each in Watch(tmp_path).run["findings"]] == ["overfitting"] * overfits


def test_evaluations_that_are_read_before_the_training_loss_still_count():
    fed, steps = Fed(), [300, 600, 900, 1200, 1500]
    assert not fed.add(Series("eval_loss", steps, steps, [2, 1.8, 1.9, 2, 2.2]))
    (finding,) = fed.add(Series("loss", range(1500), range(1500), curve(0)))
    assert (finding.kind, finding.step) == ("overfitting", 900)


def test_a_mean_that_begins_anew_with_each_epochs_steps_is_no_divergence():
    for seed in SEEDS:
        losses, fed = curve(seed, noise=0.5, steps=1200), Fed()
        for start in range(0, 1200, 100):
            means = moving_average(losses[start : start + 100], 100)
            before = fed.add()
            found = fed.add(Series("loss", range(100), range(start, start + 100), means))
            assert start == 0 or found == before, (seed, start)  # In the first epoch nothing shows it yet.


def test_points_of_one_time_are_taken_by_step():
    roles = HEALTHY["warm restarts"](0)
    assert not Fed().add(*(Series(role, range(1500), [0.0] * 1500, values) for role, values in roles.items()))


def test_no_value_breaks_a_detector():
    rng = random.Random(0)
    odd = [0.0, -1.0, NAN, math.inf, -math.inf, 1e308, 5e-324]
    for _ in range(100):
        rate, kinds = rng.choice([0.02, 0.5]), rng.sample(odd, 2)
        roles = {
            role: [rng.choice(kinds) if rng.random() < rate else 1 + rng.random() for _ in range(150)]
            for role in ("loss", "eval_loss", "grad_norm", "learning_rate")
        }
        assert all(1 <= finding.step <= 150 for finding in findings_of(**roles))


def test_the_labelled_public_curves():
    if not os.environ.get("TRAINMON_CURVES"):
        pytest.skip("set TRAINMON_CURVES to a directory of CSV curves with their labels.json")
    directory = Path(os.environ["TRAINMON_CURVES"])
    for name, label in json.loads((directory / "labels.json").read_text()).items():
        found = findings_of(**read_curve(directory / name))
        if not label["events"]:
            assert [each for each in found if each.kind in ALARMS] == [], name
        for event in label["events"]:
            span = range(event["from_step"], event["to_step"] + 1)
            assert any(each.kind == event["kind"] and each.step in span for each in found), name


def test_a_noisy_floor_never_looks_like_a_creep():
    """The test for it is repeated at every block, so a rare fluke in one run is common over many."""
    for seed in range(150):
        losses = curve(
            seed, noise=(0.15, 0.3, 0.6)[seed % 3], steps=700, base=lambda step: 0.5 + math.exp(-step / 30)
        )
        assert ALARMS.isdisjoint(finding.kind for finding in findings_of(loss=losses)), seed


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("shape", "noise", "diverges"),
    [
        (lambda step: -5 - step / 100 + max(0, step - 300) * 2, 0.3, True),
        (lambda step: 3 - step / 30 + max(0, step - 400) ** 1.5 / 20, 0.3, True),
        (lambda step: -5 - step / 100, 0.3, False),
        (lambda step: -5 - step / 100 + 2 * (step > 400), 0.3, False),
        (lambda step: step / 1e4, 0.05, False),
    ],
    ids=["rises far", "passes zero and comes back", "falls", "gives back a little", "wanders around zero"],
)
def test_a_loss_below_zero_diverges_only_if_it_ends_far_above_its_start(seed, shape, noise, diverges):
    rng, curves = random.Random(seed), Curves()
    steps = range(1, 601)
    list(
        curves.add(
            {"loss": Series("loss", steps, steps, [shape(step) + rng.gauss(0, noise) for step in steps])}, {}
        )
    )
    found = [each.finding.kind for detectors in curves.by_kind for each in detectors if each.finding]
    assert found == ["divergence"] * diverges
