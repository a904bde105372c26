"""Reinforcement learning, on made-up curves in the shapes of public runs."""

import math
import random
from pathlib import Path

import pytest

from support.curves import Fed
from support.watch import Watch
from trainmon.model.point import Series

FAILING = Path(__file__).parents[1] / "data/failing"
SEEDS = range(12)


def kinds(stride=1, **by_tag):
    steps = [stride * (index + 1) for index in range(len(next(iter(by_tag.values()))))]
    series = (Series(tag.replace("__", "/"), steps, steps, values) for tag, values in by_tag.items())
    return [(each.kind, each.severity) for each in Fed().add(*series)]


def grpo(seed, success, steps=400, prompts=8, answers=8):
    """Prompts differ in difficulty, and each answer is right or wrong."""
    rng, found = random.Random(seed), {"reward": [], "frac_reward_zero_std": [], "grad_norm": []}
    for step in range(steps):
        level = min(0.999, max(1e-4, success(step)))
        chances = [rng.betavariate(level, 1 - level) for _ in range(prompts)]
        right = [sum(rng.random() < chance for _ in range(answers)) for chance in chances]
        equal = sum(count in (0, answers) for count in right) / prompts
        for values, value in zip(
            found.values(), (sum(right) / prompts / answers, equal, 1 - equal), strict=True
        ):
            values.append(value)
    return found


def rising(step):
    return 0.8 - 0.6 * math.exp(-step / 80)


HEALTHY = {
    "rising": lambda seed: grpo(seed, rising),
    "one prompt a step, with no gradient in most": lambda seed: grpo(
        seed, rising, 1500, prompts=1, answers=4
    ),
    "hard prompts": lambda seed: grpo(seed, lambda _: 0.12, 1000, prompts=2),
    "a short dip": lambda seed: grpo(seed, lambda step: 0.2 if 200 < step < 205 else rising(step)),
    "rewards of 1 and -1": lambda seed: {
        "critic__score__mean": [2 * each - 1 for each in grpo(seed, lambda _: 0.5)["reward"]]
    },
    "entropy falls and KL grows": lambda seed: (
        grpo(seed, rising)
        | {
            "entropy": [0.99**step for step in range(400)],
            "kl": [9 if step % 50 == 0 else step / 1100 for step in range(400)],
        }
    ),
}
TROUBLED = {
    "from a rise": (lambda seed: grpo(seed, lambda step: rising(step) * (step < 250)), "reward_collapse"),
    "from a flat start": (lambda seed: grpo(seed, lambda step: 0.4 * (step < 15), 40), "reward_collapse"),
    "in its first steps": (lambda seed: grpo(seed, lambda step: 0.6 * (step < 3), 60, 32), "reward_collapse"),
    "slowly": (
        lambda seed: grpo(seed, lambda step: rising(step) * min(1, 2 - step / 200)),
        "reward_collapse",
    ),
    "with one prompt a step": (
        lambda seed: grpo(seed, lambda step: 0.6 * (step < 200), prompts=1),
        "reward_collapse",
    ),
    "to -1": (
        lambda seed: {
            "critic__score__mean": [
                2 * each - 1 for each in grpo(seed, lambda step: 0.5 * (step < 99), prompts=64)["reward"]
            ],
            "response_length__mean": [900] * 99 + [3] * 301,
        },
        "reward_collapse",
    ),
    "a constant reward": (lambda _: {"reward": [1.0] * 25, "reward_std": [0.0] * 25}, "no_learning"),
    "no gradient": (lambda seed: grpo(seed, rising, 60) | {"grad_norm": [0.0] * 60}, "no_learning"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_nothing(name):
    assert [found for seed in SEEDS if (found := kinds(**HEALTHY[name](seed)))] == []


@pytest.mark.parametrize("name", TROUBLED)
def test_a_troubled_run_gives_one_critical_finding(name):
    make, kind = TROUBLED[name]
    assert [kinds(**make(seed)) for seed in SEEDS] == [[(kind, "critical")]] * len(SEEDS)


def test_points_that_are_far_apart_weigh_more():
    assert kinds(10, reward=[0.0] * 6, frac_reward_zero_std=[1.0] * 6) == [("no_learning", "critical")]


def test_cut_off_answers_and_a_growing_kl_warn_and_clipped_updates_do_not():
    calm = {"reward": [0.5] * 40}
    assert kinds(**calm, completions__clipped_ratio=[0.9] * 40) == [("truncation", "warning")]
    assert kinds(**calm, kl=[0.01 * 1.2**step for step in range(40)]) == [("kl_explosion", "warning")]
    assert kinds(**calm, clip_ratio=[0.9] * 40, actor__pg_clipfrac=[0.9] * 40) == []


def test_in_a_game_a_fall_only_warns():
    assert kinds(rollout__ep_rew_mean=[200.0 + step % 7 for step in range(50)] + [9.0] * 20) == [
        ("reward_collapse", "warning")
    ]


@pytest.mark.parametrize(
    ("name", "found", "words"),
    [
        ("grpo-no-gradient", [("no_learning", 1)], "not being updated"),
        ("grpo-identical-rewards", [("no_learning", 21)], "the same reward"),
        ("grpo-reward-collapse", [("reward_collapse", 80)], "to 0 since"),
        ("verl-policy-collapse", [("reward_collapse", 16)], "tokens to 1."),
        ("early-blow-up", [("divergence", 2)], "from 0.6896 to 7.178"),
        ("mmengine-always-nan-norm-healthy", [], ""),
    ],
)
def test_the_reported_runs(name, found, words):
    run = Watch(FAILING / name).run
    assert [(each["kind"], each["step"]) for each in run["findings"]] == found
    assert words in "".join(each["message"] for each in run["findings"])
    assert ("reward" in run["metrics"]) == name.startswith(("grpo", "verl"))
